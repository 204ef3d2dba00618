"""Whether a reference can be judged by comparing outputs: they must follow its inputs, and nothing else."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from sampling import numbers, raw_bytes

Outputs = Sequence[torch.Tensor]
_FEW_ELEMENTS = 64


def _draws(outputs: Outputs) -> int:
    """A few values may come out the same by chance."""
    return 24 if sum(output.numel() for output in outputs) < _FEW_ELEMENTS else 2


def generator_states() -> list[Any]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    _, key, position, *_ = numpy.random.get_state()
    return [*(state.tolist() for state in states), random.getstate(), list(key), position]


def is_random(run: Callable[[], Outputs], first: Outputs) -> bool:
    """For a reference that has drawn random numbers: whether they reach its outputs."""
    pairs = (pair for _ in range(_draws(first)) for pair in zip(first, run(), strict=True))
    return any(not torch.equal(raw_bytes(one), raw_bytes(other)) for one, other in pairs)


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    first, second = numbers(first), numbers(second)
    if not first.is_floating_point():
        return float((first != second).sum())
    wide = torch.float64 if first.dtype == torch.float64 else torch.float32
    return float((first.to(wide) - second.to(wide)).abs_().nan_to_num_(0, 1, 1).sum())


def rounding_noise(wanted: Outputs, precise: Outputs) -> list[float]:
    """`precise` is the same in float64. An integer that flips is no noise."""
    pairs = zip(wanted, precise, strict=True)
    return [_distance(one, other) if one.is_floating_point() else 0.0 for one, other in pairs]


def responds(run_on_draw: Callable[[int], Outputs], first: Outputs, noise: Sequence[float]) -> bool:
    """Whether other inputs move an output by more than its own rounding does."""
    for number in range(1, _draws(first) + 1):
        outputs = zip(first, run_on_draw(number), noise, strict=True)
        if any(one.shape != other.shape or _distance(one, other) > 4 * floor for one, other, floor in outputs):
            return True
    return False
