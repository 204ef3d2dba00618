"""transformers' `grouped_mm` experts. Its sort is part of the function, and so of the time."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch
import transformers
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

from .problem import Workload
from .timing import Entry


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
            _apply_gate=lambda fused: layers.activation(*layers.gate_and_up(fused)),
        )
        for layer in layers.copies
    ]

    def call(index: int) -> Tensor:
        module = modules[workload.copy_of(index)]
        y: torch.Tensor = grouped_mm_experts_forward(
            module, workload.x[index], workload.ids[index], workload.weights[index]
        )
        return y

    yield Entry("transformers", call, f"grouped_mm, transformers {transformers.__version__}")
