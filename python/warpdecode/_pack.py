"""Packed BF16. Its size depends on the weights, so packing is a plain call and not an operator."""

from dataclasses import dataclass
from typing import Any

import torch

from . import _structs, abi
from ._context import call
from ._convert import empty_planes
from ._views import require_form, views_of
from .options import PACKED_BF16, ExpertsOptions

_ROWS_A_SPARE_ENTRY = 16
_LEAST_FREE_BYTES = 1 << 30


@dataclass(frozen=True)
class Packing:
    """What packing some BF16 weights comes to. The fields are those of wd_packing."""

    exceptions: int
    exception_list_bytes: int
    packed_bytes: int
    most_row_exceptions: int
    gains: bool


def takes_columns(columns: int) -> bool:
    return columns % abi.PACKED_STEP == 0 and columns <= abi.MAX_PACKED_COLUMNS


def _readable(dense: torch.Tensor) -> torch.Tensor:
    """Halves of a fused tensor are read in place, to keep the peak of memory low."""
    require_form(dense, "weights", "ENK", (torch.bfloat16,), dense.device)
    return dense if dense.stride(2) == 1 and min(dense.stride()[:2]) >= dense.shape[2] else dense.contiguous()


def _source(dense: torch.Tensor) -> tuple[abi.Matrices, abi.Dense]:
    experts, rows, columns = dense.shape
    expert_stride, row_stride = (stride * dense.itemsize for stride in dense.stride()[:2])
    return (
        _structs.matrices_of(ExpertsOptions(PACKED_BF16), experts, rows, columns),
        abi.Dense(data=dense.data_ptr(), expert_stride=expert_stride, row_stride=row_stride),
    )


def _call_packer(function: Any, device: torch.device, *arguments: Any) -> None:
    """It allocates its own scratch memory, and torch's cache of freed weights may fill the card."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < _LEAST_FREE_BYTES:
        torch.cuda.empty_cache()
    call(function, device, *arguments)


def measure_packing(weights: torch.Tensor) -> Packing:
    """The size of BF16 [E,N,K] weights in `bf16-packed`, and whether they gain by it. Nothing is packed."""
    dense, found = _readable(weights), abi.Packing()
    _call_packer(abi.lib.wd_measure_packing, dense.device, *_source(dense), found)
    return Packing(
        found.exceptions, found.exception_list_bytes, found.packed_bytes, found.most_row_exceptions, bool(found.gains)
    )


def _list_length(packing: Packing, rows: int) -> int:
    """Rounded up, so that a model's layers have the same shapes and share a compiled graph. The rest is never read."""
    entries = max(packing.exception_list_bytes // torch.int32.itemsize, rows // _ROWS_A_SPARE_ENTRY, 1)
    return 1 << (entries - 1).bit_length()


def pack(weights: torch.Tensor, packing: Packing) -> list[torch.Tensor | None]:
    """The planes of a projection, and then its exception planes."""
    dense, options = _readable(weights), ExpertsOptions(PACKED_BF16)
    codes, scales, *_ = empty_planes(dense, options)
    records = dense.new_empty(dense.shape[:2], dtype=torch.int64)
    listed = records.new_zeros(_list_length(packing, records.numel()), dtype=torch.int32)
    planes = [codes, scales, None, None, None, records, listed]
    matrices, source = _source(dense)
    target = _structs.projection_struct(views_of(planes), "result", matrices, options, dense.device)
    _call_packer(abi.lib.wd_pack, dense.device, matrices, source, target)
    return planes
