"""The least that must happen around a peer's two GEMMs. They work in FP32, and fuse what can be fused."""

import triton
import triton.language as tl
from torch import Tensor

from .problem import FP8_BLOCK

_FP8_LARGEST = tl.constexpr(448.0)
_MANY_RUNS = 4096  # about as many warps as an H100 holds at once
_LARGE_PROGRAM = 1024  # values


@triton.jit
def _places(RUNS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The numbers of this program's runs of WIDTH values, as a column; and the places within a run, as a row."""
    return tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None], tl.arange(0, WIDTH)[None, :]


@triton.jit
def _store(
    values: tl.tensor, out: tl.tensor, scales: tl.tensor | None, RUNS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Stores this program's runs: as they are, or as FP8 under one scale each."""
    runs, places = _places(RUNS, WIDTH)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-10) / _FP8_LARGEST
        tl.store(scales + runs, scale)
        values = tl.clamp(values / scale, -_FP8_LARGEST, _FP8_LARGEST)
    tl.store(out + runs * WIDTH + places, values.to(out.dtype.element_ty))


@triton.jit
def _quantize(x: tl.tensor, out: tl.tensor, scales: tl.tensor, RUNS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    runs, places = _places(RUNS, WIDTH)
    _store(tl.load(x + runs * WIDTH + places).to(tl.float32), out, scales, RUNS, WIDTH)


@triton.jit
def _swiglu(
    gate_up: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    NEURONS: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    runs, places = _places(RUNS, WIDTH)
    gates = gate_up + runs * WIDTH + runs // (NEURONS // WIDTH) * NEURONS + places
    gate, up = tl.load(gates).to(tl.float32), tl.load(gates + NEURONS).to(tl.float32)
    _store(gate * tl.sigmoid(gate) * up, out, scales, RUNS, WIDTH)


@triton.jit
def _sum_slots(
    slots: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor | None,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    runs, places = _places(RUNS, WIDTH)
    tokens = runs // (HIDDEN // WIDTH)
    terms = slots + runs * WIDTH + tokens * ((TOP_K - 1) * HIDDEN) + places
    total = tl.zeros([RUNS, WIDTH], tl.float32)
    for slot in tl.static_range(TOP_K):
        term = tl.load(terms + slot * HIDDEN).to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + tokens * TOP_K + slot)
        total += term
    _store(total, out, None, RUNS, WIDTH)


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


def _launch(kernel: triton.JITFunction, out: Tensor, width: int, *arguments: Tensor | int | None) -> None:
    """A warp for each run is quickest in a small batch. In a large one, starting the programs would set the pace."""
    runs = out.numel() // width
    each = _LARGE_PROGRAM // width
    if runs < _MANY_RUNS or runs % each:
        kernel[(runs,)](*arguments, 1, width, num_warps=1)
    else:
        kernel[(runs // each,)](*arguments, each, width, num_warps=4)


def quantize(x: Tensor, out: Tensor, scales: Tensor) -> None:
    _launch(_quantize, out, FP8_BLOCK, x, out, scales)


def swiglu(gate_up: Tensor, out: Tensor, scales: Tensor | None) -> None:
    width = _run_width(out.shape[1]) if scales is None else FP8_BLOCK
    _launch(_swiglu, out, width, gate_up, out, scales, out.shape[1])


def top_k(logits: Tensor, ids: Tensor, weights: Tensor) -> None:
    """With the softmax of the chosen logits."""
    tokens, experts = logits.shape
    _top_k[(tokens,)](logits, ids, weights, experts, ids.shape[1], triton.next_power_of_2(experts), num_warps=1)


def sum_slots(slots: Tensor, out: Tensor, weights: Tensor | None = None) -> None:
    _, slot_count, hidden = slots.shape
    _launch(_sum_slots, out, _run_width(hidden), slots, out, weights, hidden, slot_count)
