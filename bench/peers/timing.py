"""The method of `warpdecode bench`, for kernels launched from Python."""

import ctypes
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from warpdecode import abi

from .problem import Workload

REPLAYS = 7
_SETTLING_SECONDS = 0.3

# Enqueues one call of a workload on the current stream, and returns its output.
Call = Callable[[int], Tensor]


@dataclass(frozen=True)
class Entry:
    kernel: str
    call: Call
    tuning: str = ""
    finalists: list[list[str]] | None = None  # of the sweep that chose the tuning
    bytes: float | None = None  # that it reads, if not the workload's
    complete: bool = True  # False for a part of the work, whose output is not the layer's


def time_calls(call: Call, calls: int, replays: int = REPLAYS) -> tuple[float, list[Tensor]]:
    """Microseconds a call, and the outputs that the timed replays wrote. The current stream is not the default one."""
    call(0)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        outputs = [call(index) for index in range(calls)]
    finally:
        graph.capture_end()
    for output in outputs:
        output.fill_(torch.nan)
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    # The first replay warms up, and keeps the GPU busy while the others are queued behind it.
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(ends))
    return 1e3 * milliseconds / calls, outputs


def settle() -> None:
    """Times taken just after gigabytes were freed and allocated have come out a fifth too long."""
    torch.cuda.synchronize()
    time.sleep(_SETTLING_SECONDS)


def read_floor(workload: Workload) -> float:
    """Microseconds, from the same code as `warpdecode bench` uses."""
    floor = ctypes.CDLL(str(abi.library_path().parent / "libwd_floor.so")).wd_read_floor
    floor.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int]
    floor.restype = ctypes.c_double
    size = int(workload.distinct_bytes())
    pool = torch.empty(len(workload.layers.copies) * (size // 4 + 64), device=workload.layers.device).normal_()
    torch.cuda.synchronize()
    microseconds = float(floor(pool.data_ptr(), pool.nbytes, size, workload.calls, REPLAYS))
    if microseconds < 0:
        raise RuntimeError("the floor could not be measured")
    return microseconds
