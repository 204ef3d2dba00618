"""Replays a decode step from a CUDA graph, and lets the host look at one step's tokens while the next one runs."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

log = logging.getLogger("warpdecode")

# torch's random generator cannot be used while any thread captures, so sampling takes this lock too.
CAPTURE = threading.RLock()

# torch aborts if a pool is destroyed before its graph, and a capture that the driver has refused never lets go.
_in_use: list[Any] = []


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _stream(device: torch.device, _purpose: str) -> torch.cuda.Stream:
    """Kept, since the allocator and cuBLAS hold memory for every stream that they have seen."""
    return torch.cuda.Stream(device)


def branch(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Work inside the context follows what has been queued by now, and nothing that is queued later."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    side = _stream(device, "stopping")
    side.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(side)


class HostWatch(TorchDispatchMode):
    """Notes the first operation that needs the host, which a graph cannot record."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.found: str | None = None

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__.startswith(("index.", "index_put")):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = torch.Tag.data_dependent_output in function.tags or torch.Tag.dynamic_output_shape in function.tags
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        # A scalar on the host is passed by value, unless it is copied.
        copies = function.__name__.startswith(("_to_copy.", "copy_."))
        elsewhere = any(tensor.device != self.device and (tensor.dim() or copies) for tensor in tensors)
        uploads = function is torch.ops.aten.lift_fresh.default and result.is_cuda
        if waits or elsewhere or uploads:
            self.found = self.found or str(function)
        return result


class _Graph:
    """One step, captured with a pool of its own, which goes back to the device with it.

    Not by `torch.cuda.graph`, which would wait for the prefill and empty the allocator's cache.
    """

    def __init__(self, step: Callable[[Tensor], Tensor], tokens: Tensor, uses_blas: bool) -> None:
        self.tokens, self.graph = torch.empty_like(tokens), torch.cuda.CUDAGraph()
        self.pool: Any = torch.cuda.MemPool() if torch.cuda.get_allocator_backend() == "native" else None
        self.result: Any = None
        with CAPTURE, torch.cuda.stream(_stream(tokens.device, "capture")):
            if uses_blas:
                torch.cuda.current_blas_handle()  # or its workspace would pin the pool
            _in_use.append(self.pool)
            with torch.inference_mode(False):  # this makes tensors for the generator, which later captures write to
                self.graph.capture_begin(getattr(self.pool, "id", None), capture_error_mode="thread_local")
            try:
                self.result = step(self.tokens)
            finally:
                self.graph.capture_end()
                if self.result is None:
                    self.free()

    def free(self) -> None:
        with CAPTURE:
            self.graph.reset()
            _in_use.remove(self.pool)
            self.result = self.pool = None


class Replay:
    """Calls `step(tokens)`, on a GPU from a graph. Its result is overwritten by the next call.

    A step that `runs_torch` is first run as it is: that sets up the libraries it uses, and shows whether it can be
    captured.
    """

    def __init__(self, step: Callable[[Tensor], Tensor], device: torch.device, runs_torch: bool) -> None:
        self._step, self._device, self._runs_torch, self._untried = step, device, runs_torch, runs_torch
        self._captures = device.type == "cuda"
        self._graph: _Graph | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        tokens = tokens.to(self._device)
        if self._untried:
            return self._try(tokens)
        if not self._captures:
            return self._step(tokens)
        with torch.cuda.device(self._device):
            self._graph = self._graph or self._capture(tokens)
            self._graph.tokens.copy_(tokens)
            self._graph.graph.replay()
        result: Tensor = self._graph.result
        return result

    def _try(self, tokens: Tensor) -> Tensor:
        self._untried = False
        with HostWatch(self._device) as watch:
            result = self._step(tokens)
        if watch.found:
            log.info("generate() runs the modules without a graph: %s needs the host", watch.found)
            self._captures = False
        return result

    def _capture(self, tokens: Tensor) -> _Graph:
        with contextlib.suppress(torch.OutOfMemoryError):
            return _Graph(self._step, tokens, self._runs_torch)
        torch.cuda.empty_cache()  # which the allocator cannot do during a capture
        return _Graph(self._step, tokens, self._runs_torch)

    def close(self) -> None:
        if self._graph is not None:
            torch.cuda.current_stream(self._device).synchronize()
            self._graph.free()
