"""How far one result is from another."""

import math

import torch


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """In the L2 norm. It is infinite if a shape, a type, an integer, an infinity or a NaN differs."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return math.inf
    if not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else math.inf
    got, want = got.double(), want.double()
    same = (got == want) | (got.isnan() & want.isnan())
    if same.all():
        return 0.0
    error = float((got - want).masked_fill(same, 0).norm() / want.nan_to_num(0, 0, 0).norm())
    return math.inf if math.isnan(error) else error
