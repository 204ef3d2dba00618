"""A Mixture-of-Experts layer for decode and prefill: torch operators, and the way into transformers and vLLM."""

from typing import TYPE_CHECKING

from . import abi, ops
from ._forward import Plan
from ._pack import Packing, measure_packing
from .abi import BadFileError, Error, InvalidArgumentError, UnsupportedError, format_names
from .checkpoint import Checkpoint, load_block
from .modules import Block, Experts, Projection, Router, dequantize, quantize
from .options import Activation, ExpertsOptions, RoutingRule, is_batch_invariant, set_batch_invariant
from .step import Attention, Linear

__all__ = [
    "Activation",
    "Attention",
    "BadFileError",
    "Block",
    "Checkpoint",
    "Error",
    "Experts",
    "ExpertsOptions",
    "InvalidArgumentError",
    "Linear",
    "Packing",
    "Plan",
    "Projection",
    "Router",
    "RoutingRule",
    "UnsupportedError",
    "abi",
    "dequantize",
    "format_names",
    "is_batch_invariant",
    "load_block",
    "measure_packing",
    "ops",
    "quantize",
    "set_batch_invariant",
]

try:
    from .hf import Report, accelerate, from_pretrained, restore

    __all__ += ["Report", "accelerate", "from_pretrained", "restore"]
except ImportError as error:  # transformers is optional
    _transformers_error = error

if not TYPE_CHECKING:

    def __getattr__(name: str) -> str:
        if name == "__version__":
            return abi.lib.wd_version().decode()
        if name in ("Report", "accelerate", "from_pretrained", "restore"):
            raise ImportError(f"warpdecode.{name} needs transformers 5.17 or later") from _transformers_error
        raise AttributeError(f"module 'warpdecode' has no attribute {name!r}")
