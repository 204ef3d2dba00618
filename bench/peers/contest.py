"""Runs every kernel on one workload. The rows have the fields of `warpdecode bench --json`."""

import dataclasses
import functools
import math
import traceback
from collections.abc import Iterator

from report.results import Row

from .cases import Case
from .problem import Workload
from .registry import LIBRARY, PEERS
from .sweep import PEER_ERROR_LIMIT, EarlierSweeps, sweep
from .timing import Entry, read_floor, time_calls

MAX_RELATIVE_ERROR = 3e-3
MIN_COSINE = 0.999996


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


def _entries(name: str, case: Case, workload: Workload, earlier: EarlierSweeps) -> Iterator[Entry]:
    peer = PEERS[name]
    if not peer.pipeline:
        yield from peer.module().entries(workload)
        return
    pipeline, variants = peer.pipeline_of(workload), peer.module().variants(case.shape, case.format, workload.tokens)
    best = sweep(workload, earlier.lineup(name, case, workload.routing, workload.tokens, variants), pipeline.run)
    tuning = f"gate/up {best.first}; down {best.second}"
    yield Entry(name, functools.partial(pipeline.run, best.first, best.second), tuning, best.finalists)
    if hasattr(pipeline, "gemms_alone"):
        gemms = functools.partial(pipeline.gemms_alone, best.first, best.second)
        yield Entry(f"{name}-gemms-alone", gemms, tuning, complete=False)


def _rows_of(peer: str, entries: Iterator[Entry], workload: Workload) -> Iterator[Row]:
    try:
        for entry in entries:
            yield _measured(peer, entry, workload)
    except Exception as error:  # the other kernels' results are still wanted
        traceback.print_exc(limit=-4)
        yield {"kernel": peer, "refused": f"{type(error).__name__}: {error}".splitlines()[0], "passed": False}


def contest(peers: list[str], case: Case, workload: Workload, earlier: EarlierSweeps) -> list[Row]:
    layers = workload.layers
    common = {
        "model": case.model,
        "routing": workload.routing,
        **({case.scope.value: True} if case.scope.value else {}),
        **dataclasses.asdict(layers.shape),
        "format": layers.format,
        "tokens": workload.tokens,
        "bytes": workload.distinct_bytes(),
        "floor_microseconds": read_floor(workload),
        "calls": workload.calls,
        "layers": len(layers.copies),
    }
    return [common | row for peer in peers for row in _rows_of(peer, _entries(peer, case, workload, earlier), workload)]


def succeeded(rows: list[Row]) -> bool:
    """An optional peer may fail."""
    needed = tuple(name for name, peer in PEERS.items() if not peer.optional)
    return all(row.get("passed", True) for row in rows if row["kernel"].startswith(needed))
