"""The method of `warpdecode bench`, for kernels launched from Python."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .method import REPLAYS

_SETTLING_SECONDS = 0.2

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


def gpu() -> torch.device:
    """Leaves the default stream, which cannot be captured."""
    if torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.set_stream(torch.cuda.Stream())
    return torch.device("cuda")


def free_memory(if_over: float = 0) -> None:
    """What finished graphs and layers hold, if torch has reserved more than that share of the card."""
    if torch.cuda.memory_reserved() > if_over * torch.cuda.get_device_properties(0).total_memory:
        gc.collect()
        torch.cuda.empty_cache()
        time.sleep(_SETTLING_SECONDS)  # times taken just after gigabytes were freed come out a fifth too long
