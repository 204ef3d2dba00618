"""Finds a peer's best launch parameters, for each of its two GEMMs.

Every variant runs in the heats, on a few calls. The finalists are then timed on all of them.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from report.results import Row

from .cases import Case
from .problem import Workload
from .timing import time_calls

# Far above what FP8 activations cost, and far below what a wrong kernel gives.
PEER_ERROR_LIMIT = 0.1
FINALISTS = 4
_REPLAYS = 2

Variant = Any  # hashable, and named by its str()
Lineup = tuple[Sequence[Variant], Sequence[Variant]]  # for gate/up and for down


@dataclass(frozen=True)
class Outcome:
    first: Variant
    second: Variant
    finalists: list[list[str]]


class EarlierSweeps:
    """The finalists in the rows of earlier runs. They stand in for the heats."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        fields = ("kernel", "model", "format", "routing", "tokens")
        self._finalists = {tuple(row[name] for name in fields): row["finalists"] for row in rows if "finalists" in row}

    def lineup(self, peer: str, case: Case, routing: str, tokens: int, variants: Sequence[Variant]) -> Lineup:
        known = self._finalists.get((peer, case.model, case.format, routing, tokens), [[], []])
        by_name = {str(variant): variant for variant in variants}
        first, second = ([by_name[name] for name in names if name in by_name] or variants for names in known)
        return first, second


def best_pair(lineup: Lineup, time_of: Callable[[Variant, Variant, bool], float]) -> Outcome:
    """`time_of(first, second, final)` is infinite for a pair that fails. The first of each list is its default."""
    time_of = functools.cache(time_of)

    def ranked(variants: Sequence[Variant], time: Callable[[Variant, bool], float]) -> list[Variant]:
        if len(variants) > FINALISTS:
            variants = sorted(variants, key=lambda variant: time(variant, False))[:FINALISTS]
        return sorted(variants, key=lambda variant: time(variant, True))

    firsts = ranked(lineup[0], lambda variant, final: time_of(variant, lineup[1][0], final))
    seconds = ranked(lineup[1], lambda variant, final: time_of(firsts[0], variant, final))
    return Outcome(firsts[0], seconds[0], [[str(variant) for variant in each] for each in (firsts, seconds)])


def sweep(workload: Workload, lineup: Lineup, run: Callable[[Variant, Variant, int], Tensor]) -> Outcome:
    """Whole calls are timed, so that each GEMM meets the cache and the neighbours that it will in the end."""

    def time_of(first: Variant, second: Variant, final: bool) -> float:
        calls = workload.calls if final else workload.fewest_calls
        try:
            microseconds, outputs = time_calls(functools.partial(run, first, second), calls, _REPLAYS)
            if workload.errors(outputs)[0] <= PEER_ERROR_LIMIT:
                return microseconds
            reason = "wrong output"
        except Exception as error:  # each peer has its own ways to refuse a variant
            reason = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
        print(f"left out of the sweep: {first}; {second}: {reason}", file=sys.stderr)
        return math.inf

    return best_pair(lineup, time_of)
