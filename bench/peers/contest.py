"""Runs one kernel on one workload. The rows have the fields of `warpdecode bench --json`."""

import dataclasses
import functools
import math
import traceback
from collections.abc import Iterator

import torch

from report.results import Row

from .cases import Case
from .isolation import summary
from .method import MAX_RELATIVE_ERROR, MIN_COSINE, read_floor
from .problem import Workload
from .registry import LIBRARY, PEERS
from .sweep import PEER_ERROR_LIMIT, Effort, sweep
from .timing import Entry, time_calls


def _measured(peer: str, entry: Entry, workload: Workload) -> Row:
    microseconds, outputs = time_calls(entry.call, workload.calls)
    row: Row = {"kernel": entry.kernel, "tuning": entry.tuning, "microseconds": microseconds}
    if entry.bytes:
        row["bytes"] = entry.bytes
    if entry.finalists:
        row["finalists"] = entry.finalists
    if not entry.complete:
        return row
    error, cosine = workload.errors(outputs)
    passed = error <= MAX_RELATIVE_ERROR and cosine > MIN_COSINE if peer == LIBRARY else error <= PEER_ERROR_LIMIT
    figures = {"relative_l2": error, "cosine": cosine}
    return row | {name: value if math.isfinite(value) else None for name, value in figures.items()} | {"passed": passed}


def _entries(name: str, case: Case, workload: Workload, effort: Effort) -> Iterator[Entry]:
    peer = PEERS[name]
    if not peer.pipeline:
        yield from peer.module().entries(workload)
        return
    pipeline = peer.pipeline_of(workload)
    lineups = effort.lineups(name, case, workload.routing, workload.tokens)
    best = sweep(workload, lineups, pipeline.run, effort.quick)
    tuning = f"gate/up {best.first}; down {best.second}"
    finalists = None if effort.quick else best.finalists
    yield Entry(name, functools.partial(pipeline.run, best.first, best.second), tuning, finalists)
    if hasattr(pipeline, "gemms_alone") and not effort.quick:
        gemms = functools.partial(pipeline.gemms_alone, best.first, best.second)
        yield Entry(f"{name}-gemms-alone", gemms, tuning, complete=False)


def refusal(peer: str, reason: str) -> Row:
    return {"kernel": peer, "refused": reason, "passed": False}


def rows_of(peer: str, case: Case, workload: Workload, effort: Effort) -> Iterator[Row]:
    """Raises only if the peer has left the GPU unusable."""
    try:
        for entry in _entries(peer, case, workload, effort):
            yield _measured(peer, entry, workload)
    except Exception as error:  # the other kernels' results are still wanted
        traceback.print_exc(limit=-4)
        yield refusal(peer, summary(error))
    torch.randn(1, device=workload.layers.device).item()  # a broken capture disables the generator too


def common_fields(workload: Workload) -> Row:
    size = workload.distinct_bytes()
    return {
        **dataclasses.asdict(workload.layers.shape),
        "bytes": size,
        "floor_microseconds": read_floor(int(size), workload.copies, workload.calls),
        "calls": workload.calls,
        "layers": workload.copies,
    }


def succeeded(rows: list[Row]) -> bool:
    """An optional peer may fail."""
    needed = tuple(name for name, peer in PEERS.items() if not peer.optional)
    return all(row.get("passed", True) for row in rows if row["kernel"].startswith(needed))
