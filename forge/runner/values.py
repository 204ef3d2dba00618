"""Tensors as expressions over a few primitive steps. campaign/search/read_formula.cpp gives each step its code."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

Shape = tuple[int, ...]
REDUCTIONS = ("sum", "mean", "max")
SPREADS = ("spread_all", "spread_rows", "spread_columns")
_ROUNDINGS = {torch.float16: "to_float16", torch.bfloat16: "to_bfloat16"}


class Misfit(Exception):
    """Why a reference is beyond the templates, as a clause about it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    op: str
    args: tuple[Value, ...] = ()
    shape: Shape = ()
    dtype: torch.dtype = torch.float32  # as the reference holds it; kernels compute in float32
    detail: Any = None  # an input's position, a constant's value, a row's length, or a transposed matrix's shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __radd__(self, other: float) -> Value:
        return apply("add", other, self)

    def __rsub__(self, other: float) -> Value:
        return apply("sub", other, self)

    def __rmul__(self, other: float) -> Value:
        return apply("mul", other, self)

    def __rtruediv__(self, other: float) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", other, self)


Operand = Value | float


def lift(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else Value("constant", detail=float(operand))


def view(value: Value, shape: Sequence[int], dtype: torch.dtype | None = None) -> Value:
    """The same elements in the same order."""
    return Value("view", (bare(value),), tuple(shape), dtype or value.dtype)


def bare(value: Value) -> Value:
    return value.args[0] if value.op == "view" else value


def spread(value: Value, shape: Shape) -> Value:
    """Broadcasts one value over everything, one for each row along it, or one row over all of them."""
    size = math.prod(shape)
    if value.size == size:
        return view(value, shape)
    if value.size == 1:
        return Value("spread_all", (value,), shape, value.dtype)
    padded = (1,) * (len(shape) - len(value.shape)) + value.shape
    kept = [own != 1 for own, wanted in zip(padded, shape, strict=True) if wanted != 1]
    if kept == sorted(kept):
        return Value("spread_rows", (value,), shape, value.dtype, value.size)
    if kept == sorted(kept, reverse=True):
        return Value("spread_columns", (value,), shape, value.dtype, size // value.size)
    raise Misfit("it broadcasts along a middle axis, or around one")


def apply(op: str, *operands: Operand) -> Value:
    values = [lift(operand) for operand in operands]
    shape = tuple(torch.broadcast_shapes(*(value.shape for value in values)))
    return Value(op, tuple(spread(value, shape) for value in values), shape)


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """To a 16-bit type, unless it fits that already."""
    source = value
    while source.op in ("view", "transpose", *SPREADS):
        source = source.args[0]
    fits = source.op == _ROUNDINGS.get(dtype) or (source.op == "input" and source.dtype in (dtype, torch.bool))
    return value if fits or dtype not in _ROUNDINGS else apply(_ROUNDINGS[dtype], value)


def unrounded(value: Value, dtype: torch.dtype) -> Value:
    """Without a last rounding that storing it as this type does anyway."""
    return bare(value).args[0] if bare(value).op == _ROUNDINGS.get(dtype) else value


def reduce(op: str, value: Value, axes: int | Sequence[int] | None) -> Value:
    """Keeps the axes, with one element each. None stands for all."""
    rank = len(value.shape)
    listed = [axes] if isinstance(axes, int) else axes or range(rank)
    chosen = {axis % max(rank, 1) for axis in listed}
    order = [axis in chosen for axis in range(rank) if value.shape[axis] != 1]
    if order != sorted(order):
        raise Misfit("it reduces along an axis other than the last")
    shape = tuple(1 if axis in chosen else extent for axis, extent in enumerate(value.shape))
    columns = value.size // math.prod(shape)
    return Value(op, (value,), shape, detail=columns) if columns > 1 else value


def permute(value: Value, axes: Sequence[int]) -> Value:
    shape = tuple(value.shape[axis] for axis in axes)
    moved = [axis % len(axes) for axis in axes if value.shape[axis] != 1]
    if moved == sorted(moved):
        return view(value, shape)
    if len(moved) > 2:
        raise Misfit("it reorders a tensor's axes")
    matrix = tuple(extent for extent in value.shape if extent != 1)
    if bare(value).op == "transpose" and bare(value).detail == matrix[::-1]:
        return view(bare(value).args[0], shape)
    return Value("transpose", (value,), shape, value.dtype, matrix)


def product(left: Value, right: Value) -> Value:
    if math.prod(right.shape[:-2]) != 1:
        raise Misfit("its matrix product is batched")
    return Value("product", (left, right), (*left.shape[:-1], right.shape[-1]), detail=right.shape[-1])
