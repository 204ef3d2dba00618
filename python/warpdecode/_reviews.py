"""A plugin stands in only for code of its host's that has been read: its reviewed.json lists the sources' digests.

So a new release, a subclass or another plugin's patch keeps the host's own code wherever it differs.
"""

import functools
import hashlib
import inspect
import json
from importlib import resources
from typing import Any

import torch

from ._unfit import UnfitError, require

_WITHOUT_GRADIENTS = torch.inference_mode()(lambda: None).__code__


@functools.cache
def digest_of(function: Any) -> str:
    """Of its own code, so that no wrapper but torch's for gradients passes for what it wraps."""
    try:
        function = inspect.unwrap(function, stop=lambda wrapper: wrapper.__code__ is not _WITHOUT_GRADIENTS)
        return hashlib.sha256(inspect.getsource(function.__code__).encode()).hexdigest()[:12]
    except (AttributeError, OSError):
        return "no source"


class Reviews:
    def __init__(self, package: str, host: str) -> None:
        self.digests: dict[str, list[str]] = json.loads(resources.files(package).joinpath("reviewed.json").read_text())
        self.host = host

    def reason_of(self, error: Exception) -> str:
        """A field that is missing while the host's objects are read means that this release has renamed it."""
        return str(error) if isinstance(error, UnfitError) else f"this release of {self.host} differs: {error}"

    def require_reviewed(self, owner: Any, *methods: str) -> None:
        for method in methods:
            found = getattr(owner, method, None)
            function = getattr(found, "__func__", found)
            kind = owner if inspect.ismodule(owner) else type(getattr(found, "__self__", owner))
            known = self.digests.get(function.__qualname__, ()) if inspect.isfunction(function) else ()
            require(
                known and digest_of(function) in known, f"{kind.__name__}.{method} is not code that the plugin knows"
            )

    def require_plain(self, module: Any, *methods: str) -> None:
        """The module's own code never runs, so nothing may be waiting for it to."""
        require(not (module._forward_hooks or module._forward_pre_hooks), f"a {type(module).__name__} has hooks")
        self.require_reviewed(module, *methods)
