"""The shapes, routing, limits and read floor of `warpdecode bench`, from the module that it exports."""

import ctypes
import json
from dataclasses import dataclass

import torch
from torch import Tensor

from warpdecode import abi


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    experts: int
    top_k: int


_module = ctypes.CDLL(str(abi.library_path().parent / "libwd_bench_method.so"))
_module.wd_bench_description.restype = ctypes.c_char_p
_module.wd_bench_routing.argtypes = [*[ctypes.c_int] * 2, ctypes.c_bool, *[ctypes.c_int] * 2, *[ctypes.c_void_p] * 2]
_module.wd_bench_floor.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
_module.wd_bench_floor.restype = ctypes.c_double
_description = json.loads(_module.wd_bench_description())

SHAPES = {name: Shape(*sizes) for name, sizes in _description["shapes"].items()}
REPLAYS: int = _description["replays"]
COLD_CACHE_MULTIPLE: int = _description["cold_cache_multiple"]
MAX_TOKENS: int = _description["max_tokens"]
MAX_RELATIVE_ERROR: float = _description["max_relative_error"]
MIN_COSINE: float = _description["min_cosine"]


def least_calls(tokens: int) -> int:
    return int(_module.wd_bench_least_calls(tokens))


def draw_routing(shape: Shape, routing: str, tokens: int, call: int) -> tuple[Tensor, Tensor]:
    """One call's [T,k] ids and weights, on the host."""
    ids, weights = (torch.empty(tokens, shape.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    pointers = (ids.data_ptr(), weights.data_ptr())
    _module.wd_bench_routing(shape.experts, shape.top_k, routing == "skewed", call, tokens, *pointers)
    return ids, weights


def read_floor(size: int, copies: int, calls: int) -> float:
    """Microseconds for a launch that only reads `size` bytes, taking that many copies in turn."""
    pool = torch.randn(copies * (size // 4 + 64), device="cuda")
    torch.cuda.synchronize()
    microseconds = float(_module.wd_bench_floor(pool.data_ptr(), pool.nbytes, size, calls))
    if microseconds < 0:
        raise RuntimeError("the floor could not be measured")
    return microseconds
