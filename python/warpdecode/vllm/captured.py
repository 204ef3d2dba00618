"""Work that is the same in every step of one batch, replayed from a CUDA graph once that batch has lasted."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_PLAIN_CALLS = 2  # they compile the kernels, and a batch that changes at once pays for no capture


class _Recorder:
    """One stream and one pool for every capture, since cuBLAS and the allocator keep memory for each."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._first: torch.cuda.CUDAGraph | None = None  # a pool dies with its last graph

    def capture(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        """Not by `torch.cuda.graph`, which would wait for the GPU and empty the allocator's cache."""
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        return graph, result


_recorder = functools.cache(_Recorder)


class Captured:
    """Calls `work`, whose result the next call may overwrite."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work, self._calls = work, 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result: Any = None

    def __call__(self) -> Any:
        self._calls += 1
        if self._calls <= _PLAIN_CALLS:
            return self._work()
        if self._graph is None:
            self._graph, self._result = _recorder().capture(self._work)
        self._graph.replay()
        return self._result
