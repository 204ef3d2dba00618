"""Prefill: tokens sorted by expert go through torch's grouped GEMM, a bounded chunk of experts at a time."""

from collections.abc import Sequence

import torch

from . import _convert, abi
from ._structs import DOWN, EXPERT_MAP, GATE, UP, expert_slice, planes_of
from .options import ExpertsOptions

CHUNK_BYTES = 256 << 20  # of one projection, in BF16
_ALIGNMENT = 16

Tensors = Sequence[torch.Tensor | None]


def _local_ids(ids: torch.Tensor, expert_map: torch.Tensor | None, count: int) -> torch.Tensor:
    """Skipped slots get the id `count`, which sorts them last."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known].long(), -1)
    return torch.where((ids >= 0) & (ids < count), ids, count)


def _dense(planes: Tensors, options: ExpertsOptions, is_down: bool) -> torch.Tensor:
    weights = planes[0]
    if weights is not None and weights.dtype == torch.bfloat16 and planes[3] is None:
        offsets = (weights.data_ptr(), *(stride * weights.itemsize for stride in weights.stride()[:2]))
        if all(offset % _ALIGNMENT == 0 for offset in offsets):
            return weights
    return _convert.dequantize(planes, options, is_down)


def _chunk_forward(
    rows: torch.Tensor,
    owners: torch.Tensor,
    ends: torch.Tensor,
    tensors: Tensors,
    chunk: slice,
    options: ExpertsOptions,
) -> torch.Tensor:
    def project(inputs: torch.Tensor, part: slice) -> torch.Tensor:
        planes = expert_slice(planes_of(tensors, part), chunk)
        outputs = torch.nn.functional.grouped_mm(inputs, _dense(planes, options, part == DOWN).mT, offs=ends)
        return outputs if planes[4] is None else outputs.add_(planes[4][owners])

    gate = project(rows, GATE) if options.activation.gated else None
    return project(options.activation(gate, project(rows, UP)), DOWN)


def forward(
    x: torch.Tensor,
    ids: torch.Tensor,
    routing_weights: torch.Tensor,
    tensors: Tensors,
    options: ExpertsOptions,
    shape: abi.Experts,
) -> torch.Tensor:
    """The experts' weighted sum, in FP32. It synchronises once, to learn where each chunk's tokens start."""
    tokens, top_k = ids.shape
    count = shape.num_experts
    owners, order = _local_ids(ids, tensors[EXPERT_MAP], count).flatten().sort(stable=True)
    starts = torch.searchsorted(owners, torch.arange(count + 1, device=x.device), out_int32=True)
    bounds = starts.tolist()
    x, slot_weights = x.bfloat16(), routing_weights.reshape(-1, 1)
    slot_outputs = x.new_zeros(tokens * top_k, shape.hidden)

    step = max(1, CHUNK_BYTES // (2 * shape.hidden * shape.intermediate))
    for first in range(0, count, step):
        last = min(first + step, count)
        low, high = bounds[first], bounds[last]
        if low == high:
            continue
        slots = order[low:high]
        rows = x[slots // top_k]
        if options.weight_on_input:
            rows *= slot_weights[slots]
        ends = starts[first + 1 : last + 1] - low
        outputs = _chunk_forward(rows, owners[low:high] - first, ends, tensors, slice(first, last), options)
        slot_outputs[slots] = outputs if options.weight_on_input else outputs.mul_(slot_weights[slots])
    return slot_outputs.view(tokens, top_k, shape.hidden).sum(1, dtype=torch.float32)
