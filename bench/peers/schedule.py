"""Times every batch of every case, all kernels in one process. If one of them ends it, another goes on without it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from report.results import Row, grouped

from .cases import Case
from .contest import common_fields, refusal, rows_of
from .isolation import DiedError, forked
from .problem import Layers, Workload
from .registry import LIBRARY
from .sweep import Effort
from .timing import free_memory, gpu

PATIENCE_SECONDS = 300.0  # for one peer on one batch, which may have to compile

Contest = tuple[str, Case]  # a peer, and a case that it takes


@dataclass(frozen=True)
class _Attempt:
    case: Case
    routing: str
    tokens: int
    peers: tuple[str, ...]  # those to blame if the process dies now


class _Progress:
    def __init__(self) -> None:
        self.done: set[tuple[Case, str, int]] = set()
        self._deaths: list[tuple[_Attempt, str]] = []

    def blame(self, attempt: _Attempt, reason: str) -> None:
        self._deaths.append((attempt, reason))

    def ban_of(self, peer: str, case: Case, tokens: int) -> str | None:
        """A kernel that ended the process is not given that layer again at that size or a larger one."""
        for attempt, reason in self._deaths:
            same_layer = (attempt.case.model, attempt.case.format) == (case.model, case.format)
            if same_layer and peer in attempt.peers and tokens >= attempt.tokens:
                return f"at {attempt.tokens} tokens, {reason}"
        return None


def _time_layer(
    cases: list[Case], contests: Sequence[Contest], effort: Effort, progress: _Progress
) -> Iterator[_Attempt | list[Row]]:
    layers = None
    for case in cases:
        peers = (LIBRARY, *(peer for peer, its_case in contests if its_case is case))
        for routing, tokens in case.batches():
            if (case, routing, tokens) in progress.done:
                continue
            attempt = _Attempt(case, routing, tokens, peers)
            yield attempt
            bans = {peer: progress.ban_of(peer, case, tokens) for peer in peers}
            rows = [refusal(peer, ban) for peer, ban in bans.items() if ban]
            common = {"model": case.model, "format": case.format, "routing": routing, "tokens": tokens}
            if not all(bans.values()):
                if layers is None:
                    device = gpu()
                    free_memory()
                    layers = Layers(case.shape, case.format, device, torch.cuda.get_device_properties(0).L2_cache_size)
                free_memory(if_over=0.75)
                workload = Workload(layers, tokens, routing, scope=case.scope)
                common |= common_fields(workload)
                for peer in (peer for peer in peers if not bans[peer]):
                    yield dataclasses.replace(attempt, peers=(peer,))
                    rows += rows_of(peer, case, workload, effort)
            yield [common | ({case.scope.value: True} if case.scope.value else {}) | row for row in rows]


def time_all(cases: Sequence[Case], contests: Sequence[Contest], effort: Effort) -> Iterator[list[Row]]:
    """Yields each batch's rows as soon as they are measured."""
    progress = _Progress()
    by_layer = grouped(cases, lambda case: (case.model, case.format)).values()
    time_layer = functools.partial(_time_layer, contests=contests, effort=effort, progress=progress)
    while True:
        attempt = None
        try:
            for event in forked(lambda: (each for own in by_layer for each in time_layer(own)), PATIENCE_SECONDS):
                if isinstance(event, _Attempt):
                    attempt = event
                elif attempt:
                    progress.done.add((attempt.case, attempt.routing, attempt.tokens))
                    yield event
            return
        except DiedError as error:
            if attempt is None:
                raise
            progress.blame(attempt, str(error))
