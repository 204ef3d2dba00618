"""The C headers in ctypes, name for name. Nothing here needs torch."""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

DType = IntEnum("DType", "DEFAULT BF16 F16 F32 I32 I64 E8M0 E4M3", start=0)
Activation = IntEnum("Activation", "SWIGLU GEGLU_TANH RELU2", start=0)
Scoring = IntEnum("Scoring", "SOFTMAX TOPK_SOFTMAX SIGMOID SQRT_SOFTPLUS", start=0)
GroupScore = IntEnum("GroupScore", "MAX TOP2_SUM", start=0)
Device = IntEnum("Device", "CPU CUDA", start=0)
Kernel = IntEnum("Kernel", "AUTO SCALAR TILE", start=0)

MAX_EXPERTS = 1024
MAX_TOP_K = 32
PACKED_STEP = 32
MAX_PACKED_COLUMNS = 65535


class Error(RuntimeError):
    """Any failure that the library reports."""


class InvalidArgumentError(Error, ValueError):
    """An argument has the wrong dtype, shape, device or value."""


class UnsupportedError(Error):
    """The request is well formed, but the library cannot serve it."""


class BadFileError(Error):
    """A checkpoint is missing, incomplete or malformed."""


class _Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return [("size", c_size_t), *types.items()]


class Projection(_Sized):
    _fields_ = _fields(
        weights=c_void_p,
        expert_stride=c_int64,
        row_stride=c_int64,
        scales=c_void_p,
        scale_expert_stride=c_int64,
        scale_row_stride=c_int64,
        scale_dtype=c_int32,
        shard_offset=c_int32,
        zero_points=c_void_p,
        zero_expert_stride=c_int64,
        zero_row_stride=c_int64,
        global_scales=c_void_p,
        global_scale_stride=c_int64,
        bias=c_void_p,
        bias_expert_stride=c_int64,
        bias_stride=c_int64,
        bias_dtype=c_int32,
        reserved=c_int32,
        exceptions=c_void_p,
        exception_expert_stride=c_int64,
        exception_row_stride=c_int64,
        exception_list=c_void_p,
        exception_list_bytes=c_int64,
    )


class Experts(_Sized):
    _fields_ = _fields(
        num_experts=c_int32,
        hidden=c_int32,
        intermediate=c_int32,
        format=c_int32,
        group_size=c_int32,
        activation=c_int32,
        alpha=c_float,
        beta=c_float,
        limit=c_float,
        weight_on_input=c_int32,
        gate=POINTER(Projection),
        up=POINTER(Projection),
        down=POINTER(Projection),
        expert_map=c_void_p,
        expert_map_size=c_int64,
    )


class Router(_Sized):
    _fields_ = _fields(
        num_experts=c_int32,
        hidden=c_int32,
        weights=c_void_p,
        row_stride=c_int64,
        dtype=c_int32,
        logit_dtype=c_int32,
        logit_bias=c_void_p,
        selection_bias=c_void_p,
        scoring=c_int32,
        renormalize=c_int32,
        scale=c_float,
        num_groups=c_int32,
        kept_groups=c_int32,
        group_score=c_int32,
    )


class Block(_Sized):
    _fields_ = _fields(
        router=POINTER(Router),
        experts=POINTER(Experts),
        shared=POINTER(Experts),
        shared_gate=c_void_p,
        shared_gate_dtype=c_int32,
        reserved=c_int32,
    )


class Batch(_Sized):
    _fields_ = _fields(
        tokens=c_int64,
        top_k=c_int32,
        x_dtype=c_int32,
        x=c_void_p,
        x_stride=c_int64,
        ids=c_void_p,
        ids_stride=c_int64,
        routing_weights=c_void_p,
        routing_weights_stride=c_int64,
        ids_dtype=c_int32,
        routing_weights_dtype=c_int32,
        y=c_void_p,
        y_stride=c_int64,
        y_dtype=c_int32,
        logits_dtype=c_int32,
        logits=c_void_p,
        logits_stride=c_int64,
    )


class Context(_Sized):
    _fields_ = _fields(
        device=c_int32,
        kernel=c_int32,
        stream=c_void_p,
        workspace=c_void_p,
        workspace_bytes=c_size_t,
        threads=c_int32,
        overlap_launch=c_int32,
        tuning=c_char_p,
        batch_invariant=c_int64,
    )


class Matrices(_Sized):
    _fields_ = _fields(
        num_experts=c_int32, rows=c_int32, columns=c_int32, format=c_int32, group_size=c_int32, is_down=c_int32
    )


class Dense(_Sized):
    _fields_ = _fields(data=c_void_p, expert_stride=c_int64, row_stride=c_int64)


class Layout(_Sized):
    _fields_ = _fields(
        weight_bytes=c_int64,
        weight_row_bytes=c_int64,
        scale_bytes=c_int64,
        scale_rows=c_int64,
        scale_columns=c_int64,
        zero_point_bytes=c_int64,
        zero_point_rows=c_int64,
        global_scale_bytes=c_int64,
        scale_dtype=c_int32,
        whole_blocks=c_int32,
        exception_bytes=c_int64,
    )


class Packing(_Sized):
    _fields_ = _fields(
        exceptions=c_int64,
        exception_list_bytes=c_int64,
        packed_bytes=c_int64,
        most_row_exceptions=c_int32,
        gains=c_int32,
    )


class ModelInfo(_Sized):
    _fields_ = _fields(
        family=c_char_p,
        block_name=c_char_p,
        moe_layers=POINTER(c_int32),
        num_moe_layers=c_int32,
        num_layers=c_int32,
        top_k=c_int32,
        has_logit_bias=c_int32,
        has_selection_bias=c_int32,
        has_expert_bias=c_int32,
        has_shared_gate=c_int32,
        reserved=c_int32,
    )


class Buffer(_Sized):
    _fields_ = _fields(name=c_char_p, data=c_void_p, bytes=c_size_t, dtype=c_int32, rank=c_int32, shape=c_int64 * 3)


_STATUS = object()
_HANDLE = c_void_p  # a wd_model or a wd_layer
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "wd_version": (c_char_p,),
    "wd_last_error": (c_char_p,),
    "wd_cuda_device_count": (c_int32,),
    "wd_format_name": (c_char_p, c_int32),
    "wd_load_tuning_table": (_STATUS, c_char_p),
    "wd_format_from_name": (_STATUS, c_char_p, POINTER(c_int32)),
    "wd_workspace_bytes": (_STATUS, POINTER(Block), c_int64, c_int32, POINTER(c_size_t)),
    "wd_experts_forward": (_STATUS, POINTER(Context), POINTER(Experts), POINTER(Batch)),
    "wd_route": (_STATUS, POINTER(Context), POINTER(Router), POINTER(Batch)),
    "wd_block_forward": (_STATUS, POINTER(Context), POINTER(Block), POINTER(Batch)),
    "wd_quantized_layout": (_STATUS, POINTER(Matrices), c_int32, POINTER(Layout)),
    "wd_quantize": (_STATUS, POINTER(Context), POINTER(Matrices), POINTER(Dense), POINTER(Projection)),
    "wd_dequantize": (
        _STATUS,
        POINTER(Context),
        POINTER(Matrices),
        POINTER(Projection),
        c_int32,
        c_int32,
        POINTER(Dense),
    ),
    "wd_measure_packing": (_STATUS, POINTER(Context), POINTER(Matrices), POINTER(Dense), POINTER(Packing)),
    "wd_pack": (_STATUS, POINTER(Context), POINTER(Matrices), POINTER(Dense), POINTER(Projection)),
    "wd_model_open": (_STATUS, c_char_p, POINTER(_HANDLE)),
    "wd_model_from_config": (_STATUS, c_char_p, POINTER(_HANDLE)),
    "wd_model_free": (None, _HANDLE),
    "wd_model_describe": (_STATUS, _HANDLE, POINTER(ModelInfo)),
    "wd_model_block": (_STATUS, _HANDLE, c_int32, POINTER(POINTER(Block))),
    "wd_model_tensor_names": (_STATUS, _HANDLE, c_int32, POINTER(POINTER(c_char_p)), POINTER(c_size_t)),
    "wd_layer_load": (_STATUS, _HANDLE, c_int32, POINTER(_HANDLE)),
    "wd_matrix_load": (_STATUS, _HANDLE, c_char_p, POINTER(_HANDLE)),
    "wd_layer_free": (None, _HANDLE),
    "wd_layer_block": (POINTER(Block), _HANDLE),
    "wd_layer_buffer_count": (c_size_t, _HANDLE),
    "wd_layer_buffer": (_STATUS, _HANDLE, c_size_t, POINTER(Buffer)),
}
_ERRORS: dict[int, type[Exception]] = {1: InvalidArgumentError, 2: UnsupportedError, 3: BadFileError, 5: MemoryError}


def library_path() -> Path:
    """The wheel's own library, or in a checkout the one under WD_BUILD_DIR (default: build/)."""
    package = Path(__file__).resolve().parent
    bundled = package / "libwarpdecode.so"
    if bundled.exists():
        return bundled
    build = Path(os.environ.get("WD_BUILD_DIR") or package.parents[1] / "build")
    for folder in (build, build / "lib", build / "src" / "api"):
        if (folder / bundled.name).exists():
            return (folder / bundled.name).resolve()
    raise Error(f"{bundled.name} is not in {build}; run `make`, or set WD_BUILD_DIR to the build folder")


def _raise_on_failure(status: int, *_: Any) -> int:
    if status != 0:
        raise _ERRORS.get(status, Error)(lib.wd_last_error().decode(errors="replace"))
    return status


class _Library:
    """The C functions, bound on first use. Those that return a status raise on failure."""

    @functools.cached_property
    def _handle(self) -> ctypes.CDLL:
        return ctypes.CDLL(str(library_path()))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _PROTOTYPES:
            raise AttributeError(name)
        result, *arguments = _PROTOTYPES[name]
        function: Any = getattr(self._handle, name)
        function.argtypes = arguments
        function.restype = c_int32 if result is _STATUS else result
        if result is _STATUS:
            function.errcheck = _raise_on_failure
        setattr(self, name, function)
        return function


lib = _Library()


@functools.cache
def format_names() -> tuple[str, ...]:
    """Every weight format, indexed by wd_format."""
    names: list[str] = []
    while (name := lib.wd_format_name(len(names))) is not None:
        names.append(name.decode())
    return tuple(names)


def format_id(name: str) -> int:
    found = c_int32()
    lib.wd_format_from_name(name.encode(), found)
    return found.value


def layout(matrices: Matrices) -> Layout:
    found = Layout()
    lib.wd_quantized_layout(matrices, 0, found)
    return found


def workspace_bytes(block: Block, tokens: int, top_k: int) -> int:
    found = c_size_t()
    lib.wd_workspace_bytes(block, tokens, top_k, found)
    return found.value
