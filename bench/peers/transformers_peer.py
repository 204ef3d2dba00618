"""transformers' experts: `grouped_mm`, whose sort is part of the function and so of the time, and `batched_mm`."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import transformers
from torch import Tensor
from torch.nn.functional import silu
from transformers.integrations.moe import batched_mm_experts_forward, grouped_mm_experts_forward

from .problem import Workload
from .timing import Entry

# batched_mm copies an expert for each token that chose it, so it has no chance in a larger batch.
_MOST_BATCHED_TOKENS = 4


def _swiglu(fused: Tensor) -> Tensor:
    """Two launches, as in transformers' own modules."""
    gate, up = fused.chunk(2, dim=-1)
    return silu(gate) * up


def entries(workload: Workload) -> Iterator[Entry]:
    layers = workload.layers
    modules = [
        SimpleNamespace(
            num_experts=layers.shape.experts,
            has_gate=True,
            has_bias=False,
            is_transposed=False,
            gate_up_proj=layer.gate_up.weights,
            down_proj=layer.down.weights,
            _apply_gate=_swiglu,
        )
        for layer in layers.copies
    ]

    def call(forward: Callable[..., Tensor], index: int) -> Tensor:
        module = modules[workload.copy_of(index)]
        return forward(module, workload.x[index], workload.ids[index], workload.weights[index])

    version = f"transformers {transformers.__version__}"
    yield Entry("grouped_mm", functools.partial(call, grouped_mm_experts_forward), version)
    if workload.tokens <= _MOST_BATCHED_TOKENS:
        yield Entry("batched_mm", functools.partial(call, batched_mm_experts_forward), version)
