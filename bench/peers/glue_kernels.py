"""The least that must happen around a peer's two GEMMs. They work in FP32, and fuse what can be fused."""

import triton
import triton.language as tl
from torch import Tensor

from .problem import FP8_BLOCK

_FP8_LARGEST = tl.constexpr(448.0)


@triton.jit
def _store_group(values: tl.tensor, out: tl.tensor, scales: tl.tensor | None, WIDTH: tl.constexpr) -> None:
    """Stores this program's run of WIDTH values: as they are, or as FP8 under one scale."""
    group = tl.program_id(0)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-10) / _FP8_LARGEST
        tl.store(scales + group, scale)
        values = tl.clamp(values / scale, -_FP8_LARGEST, _FP8_LARGEST)
    tl.store(out + group * WIDTH + tl.arange(0, WIDTH), values.to(out.dtype.element_ty))


@triton.jit
def _quantize(x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr) -> None:
    _store_group(tl.load(x + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)).to(tl.float32), out, scales, WIDTH)


@triton.jit
def _swiglu(
    gate_up: tl.tensor, out: tl.tensor, scales: tl.tensor | None, NEURONS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    first = tl.program_id(0) * WIDTH
    gates = gate_up + first + first // NEURONS * NEURONS + tl.arange(0, WIDTH)
    gate, up = tl.load(gates).to(tl.float32), tl.load(gates + NEURONS).to(tl.float32)
    _store_group(gate * tl.sigmoid(gate) * up, out, scales, WIDTH)


@triton.jit
def _sum_slots(
    slots: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor | None,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    first = tl.program_id(0) * WIDTH
    terms = slots + first // HIDDEN * TOP_K * HIDDEN + first % HIDDEN + tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for slot in tl.static_range(TOP_K):
        term = tl.load(terms + slot * HIDDEN).to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + first // HIDDEN * TOP_K + slot)
        total += term
    _store_group(total, out, None, WIDTH)


@triton.jit
def _top_k(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, experts = tl.program_id(0), tl.arange(0, WIDTH)
    left = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    scores = tl.exp(left - tl.max(left))
    slots = tl.full([WIDTH], TOP_K, tl.int32)
    for slot in tl.static_range(TOP_K):
        is_best = experts == tl.argmax(left, 0)
        slots, left = tl.where(is_best, slot, slots), tl.where(is_best, -float("inf"), left)
    chosen = slots < TOP_K
    tl.store(ids + token * TOP_K + slots, experts, chosen)
    tl.store(weights + token * TOP_K + slots, scores / tl.sum(tl.where(chosen, scores, 0.0)), chosen)


def _run_width(columns: int) -> int:
    return min(columns & -columns, 256)


def quantize(x: Tensor, out: Tensor, scales: Tensor) -> None:
    _quantize[(scales.numel(),)](x, out, scales, FP8_BLOCK, num_warps=1)


def swiglu(gate_up: Tensor, out: Tensor, scales: Tensor | None) -> None:
    width = _run_width(out.shape[1]) if scales is None else FP8_BLOCK
    _swiglu[(out.numel() // width,)](gate_up, out, scales, out.shape[1], width, num_warps=1)


def top_k(logits: Tensor, ids: Tensor, weights: Tensor) -> None:
    """With the softmax of the chosen logits."""
    tokens, experts = logits.shape
    _top_k[(tokens,)](logits, ids, weights, experts, ids.shape[1], triton.next_power_of_2(experts), num_warps=1)


def sum_slots(slots: Tensor, out: Tensor, weights: Tensor | None = None) -> None:
    _, slot_count, hidden = slots.shape
    width = _run_width(hidden)
    _sum_slots[(out.numel() // width,)](slots, out, weights, hidden, slot_count, width, num_warps=1)
