"""How a kernel is called: warpforge.h, for the judge's processes and for a loaded winner."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

# In the order of wf_dtype.
DTYPE_NAMES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e2m1fn_x2"),
    *("int64", "int32", "int16", "int8", "bool", "uint8"),
)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("scalar", ctypes.c_double),
        ("elements", ctypes.c_int64),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 12),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("inputs", ctypes.POINTER(Tensor)),
        ("outputs", ctypes.POINTER(Tensor)),
        ("input_count", ctypes.c_int32),
        ("output_count", ctypes.c_int32),
        ("stream", ctypes.c_void_p),
    )


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, "float4_e2m1fn_x2" if name == "float4_e2m1" else name)
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_outputs(returned: Any, names: Sequence[str]) -> list[Any]:
    """What a function returned, in the order of the definition's outputs."""
    if isinstance(returned, dict):
        return [returned[name] for name in names if name in returned]
    return list(returned) if isinstance(returned, tuple | list) else [returned]
