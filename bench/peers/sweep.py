"""Finds a peer's best launch parameters, for each of its two GEMMs."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor
from triton.errors import TritonError

from .problem import Workload
from .timing import time_calls

# Far above what FP8 activations cost, and far below what a wrong kernel gives.
PEER_ERROR_LIMIT = 0.1
_REPLAYS = 2

Variant = TypeVar("Variant")


def best_pair(
    workload: Workload, variants: Sequence[Variant], run: Callable[[Variant, Variant, int], Tensor]
) -> tuple[Variant, Variant]:
    """Whole calls are timed, so that each GEMM meets the cache and the neighbours that it will in the end."""

    def time_of(first: Variant, second: Variant) -> float:
        try:
            microseconds, outputs = time_calls(functools.partial(run, first, second), workload.calls, _REPLAYS)
            if workload.errors(outputs)[0] <= PEER_ERROR_LIMIT:
                return microseconds
            reason = "wrong output"
        except TritonError as error:
            reason = str(error).strip().splitlines()[-1]
        print(f"left out of the sweep: {first}; {second}: {reason}", file=sys.stderr)
        return math.inf

    first = min(variants, key=lambda variant: time_of(variant, variants[0]))
    return first, min(variants, key=lambda variant: time_of(first, variant))
