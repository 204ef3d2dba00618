"""The whole step in the library: in each layer the projections, attention and the MoE block, and then the head."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...step.attention import attention
from ...step.layers import Attend, run_layers
from ...step.linear import linear
from ..experts import TORCH_IS_LIMITED_TO_AVX2
from . import slots
from .decoder import Decoder, Request
from .plan import Plan

# Up to this many tokens in all, a prompt costs the host more in transformers' modules than it costs the device here.
# With only AVX2, torch's BF16 projections are so slow that it pays to attend a token at a time for far longer.
_SHORT_PROMPT = {"cuda": 512, "cpu": 1024 if TORCH_IS_LIMITED_TO_AVX2 else 64}

_replaced = functools.lru_cache(dataclasses.replace)  # most layers have the same options


def _logits(plan: Plan, tokens: Tensor, attend: Attend) -> Tensor:
    """`tokens` is [batch, count], and the logits are those of each row's last."""
    x = torch.embedding(plan.embedding, tokens.flatten())
    if plan.embedding_scale != 1:
        x *= plan.embedding_scale
    x, stream = run_layers(plan.layers, x, attend)
    last, head = slice(tokens.shape[1] - 1, None, tokens.shape[1]), plan.head
    return linear(x[last], head.matrices, head.options, stream[last], head.gain, out_dtype=torch.float32)[0]


class WholeDecoder(Decoder):
    runs_torch = False

    def __init__(self, model: torch.nn.Module, request: Request, plan: Plan, starts: Tensor) -> None:
        super().__init__(model, request)
        self._plan, self._starts = plan, starts.to(self.device, torch.int32)
        self._slots: list[slots.Slots] = []

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own cos and sin, unrounded, with a row for each position."""
        cos, sin = self._plan.rotary(torch.empty(0, dtype=torch.float32, device=self.device), positions.reshape(1, -1))
        pairs = self._plan.rotary.inv_freq.numel()
        return cos[0, :, :pairs].contiguous(), sin[0, :, :pairs].contiguous()

    def prefill(self) -> Tensor:
        request = self.request
        positions = request.keywords["position_ids"]
        is_whole_prompt = request.input_ids.shape == request.mask.shape and positions.shape[1] == self.length
        is_short = request.mask.numel() <= _SHORT_PROMPT[self.device.type] and not request.config.prefill_chunk_size
        is_fresh = request.keywords.get("inputs_embeds") is None and request.cache.get_seq_length() == 0
        if not (is_whole_prompt and is_short and is_fresh):
            return super().prefill()
        return self._short_prefill(request.input_ids.to(self.device), positions.to(self.device))

    def _short_prefill(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Every token is a sequence of its own, whose one page is that of its row."""
        batch, count = tokens.shape
        numbers = torch.arange(batch * count, dtype=torch.int32, device=self.device)
        lengths, pages = numbers % count + 1, numbers[:, None] // count
        starts, angles = self._starts[:, None].repeat(1, count).flatten(), self._angles(positions.expand(batch, count))

        def attend(index: int, qkv: Sequence[Tensor]) -> Tensor:
            layer = self._plan.layers[index]
            keys, values = qkv[0].new_zeros(2, batch, layer.kv_heads, count, layer.head_size).unbind()
            rest = starts, *angles, None, *layer.attention_weights, pages
            # The first call stores every token, so that the second finds them all there.
            for window in (1, layer.attention.window):
                options = _replaced(layer.attention, window=window)
                y = attention(qkv[0], qkv[1], qkv[2], keys, values, lengths, options, *rest)
            self.request.cache.update(keys, values, index)
            return y

        return _logits(self._plan, tokens, attend)

    def _borrow(self, room: int, positions: Tensor) -> Callable[[Tensor], Tensor]:
        for layer in self.request.cache.layers:
            self._slots.append(slots.borrow(layer, self.length, room))
        # One table serves all rows. A row's positions follow each other in it, since it is sorted.
        table = (positions[:, None] + torch.arange(room + 1, device="cpu")).unique()
        counters = torch.stack([torch.full_like(positions, self.length), torch.searchsorted(table, positions)])
        counters, table = (tensor.to(self.device, non_blocking=True) for tensor in (counters.int(), table))
        return functools.partial(self._step, counters, self._angles(table))

    def _step(self, counters: Tensor, angles: tuple[Tensor, Tensor], tokens: Tensor) -> Tensor:
        lengths, rows = counters.add_(1)

        def attend(index: int, qkv: Sequence[Tensor]) -> Tensor:
            layer, (keys, values, ring) = self._plan.layers[index], self._slots[index]
            options = _replaced(layer.attention, ring=ring, read_early=True)
            rest = self._starts, *angles, rows, *layer.attention_weights
            return attention(qkv[0], qkv[1], qkv[2], keys, values, lengths, options, *rest)

        return _logits(self._plan, tokens[:, None], attend)

    def _give_back(self) -> None:
        while self._slots:
            slots.give_back(self.request.cache.layers[len(self._slots) - 1], self._slots.pop(), self.length)
