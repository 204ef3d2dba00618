"""The runner library (runner.h), and tensors over its memory."""

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from warpforge._abi import DTYPE_NAMES, Call, Tensor, as_outputs, name_of, torch_dtype

__all__ = [
    "DTYPE_NAMES",
    "PrepareFunction",
    "Runner",
    "Tensor",
    "TimedFunction",
    "as_outputs",
    "name_of",
    "torch_dtype",
]

PrepareFunction = ctypes.CFUNCTYPE(None, ctypes.POINTER(Call))
TimedFunction = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))


class Runner:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.host_seconds: dict[Callable[..., Any], float] = {}  # that each function last took to return
        self.library = library = ctypes.CDLL(str(Path(__file__).with_name("libwarpforge_runner.so")))
        library.wf_error.restype = ctypes.c_char_p
        library.wf_create_arena.argtypes = (ctypes.c_size_t, ctypes.POINTER(ctypes.c_int))
        library.wf_create_arena.restype = ctypes.c_void_p
        library.wf_evict.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
        library.wf_time.argtypes = (TimedFunction, ctypes.c_double)
        library.wf_time.restype = ctypes.c_double
        library.wf_probe_card.restype = ctypes.c_double
        self.check(library.wf_open(device == "cuda") == 0)
        if device == "cuda":
            torch.cuda.init()

    def check(self, succeeded: bool) -> None:
        if not succeeded:
            raise RuntimeError(self.library.wf_error().decode(errors="replace"))

    def tensor_at(self, address: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if self.device.type == "cuda":
            interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
            raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)
        else:
            raw = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
        return raw.view(dtype).view(tuple(shape))

    def create_arena(self, size: int) -> tuple[torch.Tensor, int]:
        """Its bytes, and a descriptor through which another process can map them. The last arena becomes invalid."""
        fd = ctypes.c_int(-1)
        address = self.library.wf_create_arena(size, ctypes.byref(fd))
        self.check(address is not None)
        return self.tensor_at(address, torch.uint8, [size]), fd.value

    def evict(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.library.wf_evict(storage.data_ptr(), storage.nbytes())

    def time(self, function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, float]:
        """The function's result and seconds, by the timer that times candidates."""
        results: list[Any] = []

        def timed(_: object) -> None:
            start = time.perf_counter()
            try:
                results.append(function(*arguments))
            except Exception as error:  # ctypes would swallow it
                results.append(error)
            self.host_seconds[function] = time.perf_counter() - start

        seconds = self.library.wf_time(TimedFunction(timed), self.host_seconds.get(function, 0.0))
        result = results.pop() if results else None
        if isinstance(result, Exception):
            raise result
        self.check(seconds >= 0)
        return result, seconds
