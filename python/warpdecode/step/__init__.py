"""The rest of a decode step, as torch operators and modules: dense projections and attention."""

from .attention import Attention, AttentionOptions
from .linear import Linear, LinearOptions

__all__ = ["Attention", "AttentionOptions", "Linear", "LinearOptions"]
