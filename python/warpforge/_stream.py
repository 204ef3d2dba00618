"""Finds what a call leaves on the current CUDA stream. The judge calls on the default one, so it cannot tell."""

import ctypes
import functools
import threading
from collections.abc import Callable

import torch

from . import Error

_NON_BLOCKING, _RELAXED = 1, 2  # cuda.h
_lock = threading.Lock()


def _driver(name: str, *arguments: object) -> int:
    """torch's own graphs cannot be captured while torch.compile warms up one of its own."""
    result: int = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    return result


def _check(name: str, *arguments: object) -> None:
    if result := _driver(name, *arguments):
        raise Error(f"{name} gave CUDA error {result}")


@functools.cache
def _own_stream(device: torch.device) -> ctypes.c_void_p:
    """torch's streams are shared, and a capture would take in the work of their other users."""
    stream = ctypes.c_void_p()
    _check("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    return stream


def replay(call: Callable[[], None], before: Callable[[], None], device: torch.device) -> bool:
    """Captures the call in a graph, runs `before`, and then the graph. False if the call cannot be captured."""
    graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
    with _lock, torch.cuda.device(device):
        torch.cuda.synchronize()
        stream = _own_stream(device)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value or 0)):
            _check("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                call()
            except Exception:  # it waits for the device, for one
                return False
            finally:
                broken = _driver("cuStreamEndCapture", stream, ctypes.byref(graph))
        if broken:
            return False
        torch.cuda.synchronize()  # what went to another stream has run
        before()
        torch.cuda.synchronize()
        _check("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_ulonglong(0))
        _check("cuGraphLaunch", executable, stream)
        torch.cuda.synchronize()
        _check("cuGraphExecDestroy", executable)
        _check("cuGraphDestroy", graph)
    return True
