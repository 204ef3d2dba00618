"""What step.h calls vectors: BF16 rows that start at multiples of 16 bytes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._views import require_form

BF16 = (torch.bfloat16,)
_ALIGNMENT = 16


def is_aligned(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    step = _ALIGNMENT // tensor.itemsize
    return inner == 1 and tensor.data_ptr() % _ALIGNMENT == 0 and all(s > 0 and s % step == 0 for s in outer)


def vectors(tensor: Tensor, name: str, shape: Sequence[int | str], device: torch.device) -> Tensor:
    """These are small, so one that lies awkwardly is copied, not refused."""
    require_form(tensor, name, shape, BF16, device)
    readable = is_aligned(tensor) and tensor.stride(0) >= tensor.shape[-1] ** (tensor.dim() - 1)
    return tensor if readable else tensor.clone(memory_format=torch.contiguous_format)
