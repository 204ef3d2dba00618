"""Quantising and dequantising, on the tensors' own device."""

import functools
from collections.abc import Sequence

import torch

from . import _structs, abi
from ._context import call
from ._views import require_form, storage_dtype, views_of
from .options import PACKED_BF16, ExpertsOptions


def empty_planes(dense: torch.Tensor, options: ExpertsOptions) -> list[torch.Tensor]:
    """Weights, scales, zero points and global scales for `dense`. Those that the format lacks have no elements."""
    require_form(dense, "weights", "ENK", (torch.bfloat16,), dense.device)
    experts, rows, columns = map(int, dense.shape)
    layout = abi.layout(_structs.matrices_of(options, experts, rows, columns))
    codes = torch.bfloat16 if _structs.code_bits(options) == 16 else torch.uint8
    planes = (
        (layout.weight_bytes, (experts, rows, layout.weight_row_bytes // codes.itemsize), codes),
        (layout.scale_bytes, (experts, layout.scale_rows, layout.scale_columns), storage_dtype(layout.scale_dtype)),
        (layout.zero_point_bytes, (experts, layout.zero_point_rows, layout.scale_columns), torch.int32),
        (layout.global_scale_bytes, (experts,), torch.float32),
    )
    return [dense.new_empty(shape if size else (0,), dtype=dtype) for size, shape, dtype in planes]


def quantize(dense: torch.Tensor, options: ExpertsOptions) -> list[torch.Tensor]:
    if options.format == PACKED_BF16:
        raise abi.InvalidArgumentError(f"no operator makes {PACKED_BF16}, whose size varies: call warpdecode.quantize")
    planes = empty_planes(dense, options)
    dense = dense.contiguous()
    matrices = _structs.matrices_of(options, dense.shape[0], dense.shape[1], dense.shape[2])
    views = views_of([*(plane if plane.numel() else None for plane in planes), None])
    target = _structs.projection_struct(views, "result", matrices, options, dense.device)
    call(abi.lib.wd_quantize, dense.device, matrices, abi.Dense(data=dense.data_ptr()), target)
    return planes


def empty_dense(weights: torch.Tensor | None, options: ExpertsOptions) -> torch.Tensor:
    if weights is None or weights.dim() != 3:
        raise abi.InvalidArgumentError("projection.weights must have shape [E, N, K]")
    columns = weights.shape[2] * weights.itemsize * 8 // _structs.code_bits(options)
    return weights.new_empty((*weights.shape[:2], columns), dtype=torch.bfloat16)


@functools.lru_cache(_structs.CACHED_LAYERS)
def _source(
    views: _structs.Views, options: ExpertsOptions, shape: tuple[int, int, int], is_down: bool, on: torch.device
) -> tuple[abi.Matrices, abi.Projection]:
    matrices = _structs.matrices_of(options, *shape, is_down)
    return matrices, _structs.projection_struct(views, "projection", matrices, options, on)


def dequantize(planes: Sequence[torch.Tensor | None], options: ExpertsOptions, is_down: bool) -> torch.Tensor:
    dense = empty_dense(planes[0], options)
    source = _source(views_of(planes), options, dense.shape, is_down, dense.device)
    call(abi.lib.wd_dequantize, dense.device, *source, 0, dense.shape[0], abi.Dense(data=dense.data_ptr()))
    return dense
