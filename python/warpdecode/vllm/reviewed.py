"""The library stands in only for code of vLLM's that has been read: reviewed.json lists the digests of its sources.

So a new release, a subclass or another plugin's patch keeps vLLM's own code wherever it differs.
"""

import functools
import hashlib
import inspect
import json
from importlib import resources
from typing import Any

from .._unfit import UnfitError, require

DIGESTS: dict[str, list[str]] = json.loads(resources.files(__package__).joinpath("reviewed.json").read_text())


def reason_of(error: UnfitError | AttributeError) -> str:
    """A field that is missing while vLLM's objects are read means that this release has renamed it."""
    return str(error) if isinstance(error, UnfitError) else f"this release of vLLM differs: {error}"


@functools.cache
def digest_of(function: Any) -> str:
    """Of its own code, so that a wrapper does not pass for what it wraps."""
    try:
        return hashlib.sha256(inspect.getsource(function.__code__).encode()).hexdigest()[:12]
    except (AttributeError, OSError):
        return "no source"


def require_reviewed(owner: Any, *methods: str) -> None:
    for method in methods:
        found = getattr(owner, method, None)
        function = getattr(found, "__func__", found)
        kind = type(getattr(found, "__self__", owner))
        is_known = inspect.isfunction(function) and digest_of(function) in DIGESTS.get(function.__qualname__, ())
        require(is_known, f"{kind.__name__}.{method} is not code that the plugin knows")


def require_plain(module: Any, *methods: str) -> None:
    """The module's own code never runs, so nothing may be waiting for it to."""
    require(not (module._forward_hooks or module._forward_pre_hooks), f"a {type(module).__name__} has hooks")
    require_reviewed(module, *methods)
