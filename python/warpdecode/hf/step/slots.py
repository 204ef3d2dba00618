"""Between a layer of transformers' cache and the fixed slots that decode attention reads and writes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from ... import abi

_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer)


class Slots(NamedTuple):
    """Each [batch, kv_heads, slots, D]. Token p lies in slot p, or in a ring in slot p % slots."""

    keys: Tensor
    values: Tensor
    ring: bool


def obstacle(layer: Any, window: int | None, most_tokens: int) -> str | None:
    if type(layer) not in _LAYERS or getattr(layer, "record_past", False):
        return f"the cache has a {type(layer).__name__}"
    if layer.is_initialized and layer.keys.dtype != torch.bfloat16:
        return "the cache is not BF16"
    held = layer.get_max_length()
    if layer.is_sliding and held == window and held > 1:
        return None
    return None if held < 0 or held >= most_tokens else "the cache is too short, or its window is not the model's"


def _rolled(tensor: Tensor, shift: int) -> Tensor:
    return tensor.roll(shift, 2) if shift % tensor.shape[2] else tensor


def borrow(layer: Any, length: int, room: int) -> Slots:
    """A static layer is used in place. A dynamic one's tensors are freed, so the cache is never held twice."""
    most = layer.get_max_length()
    ring = 0 <= most < length + room
    if ring and not layer.is_sliding:
        raise abi.InvalidArgumentError(f"the cache is full: it has room for {most} tokens")
    tensors = []
    for held in (layer.keys, layer.values):
        if isinstance(layer, StaticLayer):
            tensors.append(held.copy_(_rolled(held, length)) if length > most else held)
            continue
        batch, heads, count, size = held.shape
        slots = held.new_empty(batch, heads, most if ring else length + room, size)
        slots[:, :, :count] = held
        tensors.append(_rolled(slots, length - count))
    if not isinstance(layer, StaticLayer):
        layer.keys = layer.values = None
    return Slots(tensors[0], tensors[1], ring)


def give_back(layer: Any, slots: Slots, length: int) -> None:
    most = layer.get_max_length()
    if isinstance(layer, StaticLayer):
        if length > most:
            for tensor in (slots.keys, slots.values):
                tensor.copy_(_rolled(tensor, -length))
        layer.cumulative_length.fill_(min(length, most))
        if layer.is_sliding:
            layer.cumulative_length_int = length
        return
    count = min(length, most - 1) if layer.is_sliding else length
    layer.keys, layer.values = (_rolled(tensor, count - length)[:, :, :count].contiguous() for tensor in slots[:2])
    if layer.is_sliding:
        layer.cumulative_length = length
