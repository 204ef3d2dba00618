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
from .registry import PEERS
from .timing import time_calls

# Far above what FP8 activations cost, and far below what a wrong kernel gives.
PEER_ERROR_LIMIT = 0.1
FINALISTS = 4
_REPLAYS = 2

Variant = Any  # hashable, and named by its str()
Lineup = tuple[Sequence[Variant], Sequence[Variant]]  # for gate/up and for down; any two of them go together


@dataclass(frozen=True)
class Outcome:
    first: Variant
    second: Variant
    finalists: list[list[str]]


class Effort:
    """Which variants a sweep tries. The finalists in the rows of an earlier run stand in for the heats.

    A quick sweep has no finals, and tries only the peer's own choices and the earlier winners.
    """

    def __init__(self, earlier: Iterable[Row] = (), quick: bool = False) -> None:
        fields = ("kernel", "model", "format", "routing", "tokens")
        self._finalists = {tuple(row[key] for key in fields): row["finalists"] for row in earlier if "finalists" in row}
        self.quick = quick

    def lineups(self, peer: str, case: Case, routing: str, tokens: int) -> list[Lineup]:
        module, call = PEERS[peer].module(), (case.shape, case.format, tokens)
        if hasattr(module, "lineups"):
            return list(module.lineups(*call))
        variants = module.variants(*call)
        by_name = {str(variant): variant for variant in variants}
        known = self._finalists.get((peer, case.model, case.format, routing, tokens), [[], []])
        finalists = [[by_name[name] for name in names if name in by_name] for names in known]
        if self.quick:
            first, second = (list(dict.fromkeys([*module.defaults(*call), *own[:1]])) for own in finalists)
        else:
            first, second = (own or variants for own in finalists)
        return [(first, second)]


def best_pair(lineups: Sequence[Lineup], time_of: Callable[[Variant, Variant, bool], float]) -> Outcome:
    """`time_of(first, second, final)` is infinite for a pair that fails. The first of each list is its default."""

    def ranked(variants: Sequence[Variant], time: Callable[[Variant, bool], float]) -> list[Variant]:
        if len(variants) > FINALISTS:
            variants = sorted(variants, key=lambda variant: time(variant, False))[:FINALISTS]
        return sorted(variants, key=lambda variant: time(variant, True)) if len(variants) > 1 else list(variants)

    def outcome_of(lineup: Lineup) -> Outcome:
        firsts = ranked(lineup[0], lambda variant, final: time_of(variant, lineup[1][0], final))
        seconds = ranked(lineup[1], lambda variant, final: time_of(firsts[0], variant, final))
        return Outcome(firsts[0], seconds[0], [[str(variant) for variant in each] for each in (firsts, seconds)])

    outcomes = [outcome_of(lineup) for lineup in lineups]
    best: Outcome = ranked(outcomes, lambda outcome, _: time_of(outcome.first, outcome.second, True))[0]
    return best


def sweep(
    workload: Workload, lineups: Sequence[Lineup], run: Callable[[Variant, Variant, int], Tensor], quick: bool
) -> Outcome:
    """Whole calls are timed, so that each GEMM meets the cache and the neighbours that it will in the end."""

    @functools.cache
    def time_of(first: Variant, second: Variant, calls: int) -> float:
        try:
            microseconds, outputs = time_calls(functools.partial(run, first, second), calls, _REPLAYS)
            if workload.errors(outputs)[0] <= PEER_ERROR_LIMIT:
                return microseconds
            reason = "wrong output"
        except Exception as error:  # each peer has its own ways to refuse a variant
            reason = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
        print(f"left out of the sweep: {first}; {second}: {reason}", file=sys.stderr)
        return math.inf

    calls = {False: workload.fewest_calls, True: workload.fewest_calls if quick else workload.calls}
    return best_pair(lineups, lambda first, second, final: time_of(first, second, calls[final]))
