"""The model's own modules as the step, over a cache with fixed addresses so that they can be captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, LinearAttentionLayer, StaticLayer

from .decoder import CACHE, Decoder, Request


def cache_obstacle(cache: Any) -> str | None:
    """The other kinds of layer count their tokens on the host."""
    if type(cache) is not DynamicCache:
        return f"the cache is a {type(cache).__name__}"
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, LinearAttentionLayer) or getattr(layer, "record_past", False):
            return f"the cache has a {type(layer).__name__}"
    return None


class ModulesDecoder(Decoder):
    runs_torch = True

    def __init__(self, model: Any, request: Request) -> None:
        super().__init__(model, request)
        self.can_take_back = not any(type(layer) is LinearAttentionLayer for layer in request.cache.layers)
        self._borrowed: list[tuple[Any, Any]] = []

    def _fixed(self, layer: Any, capacity: int) -> Any:
        if type(layer) is not DynamicLayer:
            return layer  # a recurrent state is updated in place as it is
        static = StaticLayer(capacity)
        if layer.is_initialized:
            static.update(layer.keys, layer.values)
            layer.keys = layer.values = None
            self._borrowed.append((layer, static))
        return static

    def _borrow(self, room: int, positions: Tensor) -> Callable[[Tensor], Tensor]:
        capacity, given = self.length + room, self.request.mask
        cache = Cache(layers=[self._fixed(layer, capacity) for layer in self.request.cache.layers])
        mask = torch.nn.functional.pad(given.to(self.device, torch.bool), (0, capacity - given.shape[1]), value=True)
        model, positions = self.model, positions[:, None].to(self.device, non_blocking=True)

        def step(tokens: Tensor) -> Tensor:
            inputs = {"attention_mask": mask, "position_ids": positions.add_(1), CACHE: cache}
            logits: Tensor = model(input_ids=tokens[:, None], **inputs, use_cache=True, return_dict=True).logits
            return logits[:, -1]

        return step

    def _give_back(self) -> None:
        while self._borrowed:
            layer, static = self._borrowed.pop()
            layer.keys, layer.values = (held[:, :, : self.length].contiguous() for held in (static.keys, static.values))
            static.keys = static.values = None
