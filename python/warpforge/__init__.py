"""Takes problems from a PyTorch model, and puts warpforge's winners back into it. See docs/forge-model.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._apply import Applied, Swap, apply
    from ._export import export
    from ._extract import Extraction, extract
    from ._load import Operator, load

__all__ = ["Applied", "Error", "Extraction", "Operator", "Swap", "apply", "export", "extract", "load"]

_HOMES = {"Applied": "apply", "Swap": "apply", "Extraction": "extract", "Operator": "load"}


class Error(RuntimeError):
    """A problem, a run or a model that cannot be used as asked."""


def __getattr__(name: str) -> Any:
    """On first use, so that the command starts without importing torch."""
    if name not in __all__:
        raise AttributeError(f"module 'warpforge' has no attribute '{name}'")
    return getattr(importlib.import_module(f"._{_HOMES.get(name, name)}", __name__), name)
