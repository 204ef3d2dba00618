"""Runs every kernel on one workload. The rows have the fields of `warpdecode bench --json`."""

import dataclasses
import math
import traceback
from collections.abc import Iterator
from typing import Any

from .problem import Workload
from .registry import LIBRARY, PEERS
from .sweep import PEER_ERROR_LIMIT
from .timing import Entry, read_floor, time_calls

MAX_RELATIVE_ERROR = 3e-3
MIN_COSINE = 0.999996

Row = dict[str, Any]


def _measured(peer: str, entry: Entry, workload: Workload) -> Row:
    microseconds, outputs = time_calls(entry.call, workload.calls)
    row: Row = {"kernel": entry.kernel, "tuning": entry.tuning, "microseconds": microseconds}
    if not entry.complete:
        return row
    error, cosine = workload.errors(outputs)
    passed = error <= MAX_RELATIVE_ERROR and cosine > MIN_COSINE if peer == LIBRARY else error <= PEER_ERROR_LIMIT
    figures = {"relative_l2": error, "cosine": cosine}
    return row | {name: value if math.isfinite(value) else None for name, value in figures.items()} | {"passed": passed}


def _rows_of(peer: str, workload: Workload) -> Iterator[Row]:
    try:
        for entry in PEERS[peer].module().entries(workload):
            yield _measured(peer, entry, workload)
    except Exception as error:  # the other kernels' results are still wanted
        traceback.print_exc(limit=-4)
        yield {"kernel": peer, "refused": f"{type(error).__name__}: {error}".splitlines()[0], "passed": False}


def contest(peers: list[str], workload: Workload) -> list[Row]:
    layers = workload.layers
    common = {
        **dataclasses.asdict(layers.shape),
        "format": layers.format,
        "tokens": workload.tokens,
        "bytes": workload.distinct_bytes(),
        "floor_microseconds": read_floor(workload),
        "calls": workload.calls,
        "layers": len(layers.copies),
    }
    return [common | row for peer in peers for row in _rows_of(peer, workload)]


def succeeded(rows: list[Row]) -> bool:
    return all(row.get("passed", True) or (row["kernel"] in PEERS and PEERS[row["kernel"]].optional) for row in rows)
