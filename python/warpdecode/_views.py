"""Tensors as the C ABI sees them. The library gets only pointers, so shapes, dtypes and devices are checked here."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from . import abi

DTYPES = {
    torch.bfloat16: abi.DType.BF16,
    torch.float16: abi.DType.F16,
    torch.float32: abi.DType.F32,
    torch.int32: abi.DType.I32,
    torch.int64: abi.DType.I64,
    torch.float8_e8m0fnu: abi.DType.E8M0,
    torch.float8_e4m3fn: abi.DType.E4M3,
}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)


def storage_dtype(dtype: int) -> torch.dtype:
    """Codes and one-byte scales are held as bytes, since torch supports few operations on its 8-bit floats."""
    return next((held for held in (*FLOATS, *INTEGERS) if DTYPES[held] == dtype), torch.uint8)


class View(NamedTuple):
    """All of a tensor but its values. It is hashable and keeps no memory alive, so structs can be cached by it."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def byte_stride(self, axis: int) -> int:
        """0, the ABI's default, for an axis that is never stepped along."""
        return self.strides[axis] * self.dtype.itemsize if self.shape[axis] > 1 else 0


def view_of(tensor: torch.Tensor) -> View:
    return View(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def views_of(tensors: Sequence[torch.Tensor | None]) -> tuple[View | None, ...]:
    return tuple([None if tensor is None else view_of(tensor) for tensor in tensors])


@functools.lru_cache(1024)
def _fits(sizes: tuple[int, ...], shape: tuple[int | str, ...]) -> bool:
    """Cached, since every layer of a step asks the same."""
    return len(sizes) == len(shape) and all(
        size == wanted or isinstance(wanted, str) for size, wanted in zip(sizes, shape, strict=True)
    )


def require_form(
    given: View | torch.Tensor,
    name: str,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device,
) -> None:
    """A letter in `shape` stands for any size. If `shape` is a string, the sizes may be symbolic."""
    if given.device != device:
        raise abi.InvalidArgumentError(f"{name} is on {given.device}; it must be on {device}, like the input")
    if given.dtype not in dtypes:
        raise abi.InvalidArgumentError(f"{name} is {given.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if not (len(given.shape) == len(shape) if isinstance(shape, str) else _fits(given.shape, tuple(shape))):
        raise abi.InvalidArgumentError(
            f"{name} has shape {list(given.shape)}; it must be [{', '.join(map(str, shape))}]"
        )


def checked(
    view: View | None,
    name: str,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device,
    dense_rows: bool = True,
) -> View:
    """A tensor that is read in place, so its strides must be ones that the ABI can express."""
    if view is None:
        raise abi.InvalidArgumentError(f"{name} is missing")
    require_form(view, name, shape, dtypes, device)
    expanded = any(size > 1 and stride == 0 for size, stride in zip(view.shape, view.strides, strict=True))
    if expanded or (dense_rows and view.shape[-1] > 1 and view.strides[-1] != 1):
        raise abi.InvalidArgumentError(f"{name} has strides {list(view.strides)}; call .contiguous() on it")
    return view


def with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A batch's tensors are small, so one with awkward strides is copied, not refused."""
    return tensor if tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1] else tensor.contiguous()


def row_stride(tensor: torch.Tensor) -> int:
    return tensor.stride(0) * tensor.itemsize if tensor.shape[0] > 1 else 0
