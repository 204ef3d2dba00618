"""The benchmarks' own SGLang plugin: weights of a trained model's scale, and a winner as prefill attention."""

import functools
import json
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

import warpforge
from trained_scale import fill

logger = logging.getLogger(__name__)


def _fill_model(model: torch.nn.Module) -> None:
    for name, weights in model.named_parameters():
        fill(name, weights.data)


class Prefill:
    """Around FlashAttention-3, which keeps the calls that the winner was not verified on."""

    def __init__(self, run: str, lengths: list[int]) -> None:
        self.run, self.lengths = run, lengths
        self.unreported = set(lengths)

    @functools.cached_property
    def winner(self) -> warpforge.Operator:
        return warpforge.load(self.run, "paged_prefill")

    def __call__(self, stock: Callable[..., Any], **call: Any) -> Any:
        q, pages = call["q"], call["page_table"]
        is_plain = call["causal"] and call["window_size"] == (-1, -1) and not call["softcap"]
        if not (is_plain and len(q) in self.lengths and pages.shape == (1, len(q))):
            return stock(**call)
        offsets, before = (call["cu_seqlens_q"], call["cu_seqlens_k_new"]), self.winner.kernel_calls
        output, _ = self.winner(q, call["k_cache"], call["v_cache"], *offsets, pages[0], call["softmax_scale"])
        if self.winner.kernel_calls == before:
            raise RuntimeError(f"the reference answered a prompt of {len(q)} tokens, not the winner")
        if len(q) in self.unreported:
            self.unreported.remove(len(q))
            logger.info("the winner serves prompts of %d tokens", len(q))
        return output


def register() -> None:
    HookRegistry.register(
        "sglang.srt.model_loader.weight_utils.initialize_dummy_weights", _fill_model, HookType.REPLACE
    )
    if winner := os.getenv("BENCH_PREFILL_WINNER"):
        target = "sglang.srt.layers.attention.flashattention_backend.flash_attn_with_kvcache"
        HookRegistry.register(target, Prefill(**json.loads(winner)), HookType.AROUND)
