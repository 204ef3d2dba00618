"""A decode step in the library, on vLLM's own paged cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce

from ..step.attention import attention
from ..step.layers import run_layers
from ..step.linear import norm
from .block import hide_padding
from .plan import Plan

# Beyond it, the dense projections are no longer bound by their weights.
_MOST_TOKENS = 64


def is_decode(context: Any, tokens: int) -> bool:
    """Whether each row is the newest token of a sequence of its own. In a graph, that holds for every replay."""

    def fits(batch: Any) -> bool:
        is_plain = getattr(batch, "causal", True) is True and getattr(batch, "rswa_window", None) is None
        return is_plain and getattr(batch, "max_query_len", 0) == 1 and len(batch.seq_lens) == tokens

    batches = context.attn_metadata
    return tokens <= _MOST_TOKENS and isinstance(batches, dict) and bool(batches) and all(map(fits, batches.values()))


def _angles(rope: Any) -> Sequence[Tensor | None]:
    """Cos and sin, as they were before vLLM rounded them to BF16. A warm-up makes them, so no graph does."""
    if rope is None:
        return None, None
    if not hasattr(rope, "unrounded_angles"):
        table = rope.cos_sin_cache
        with table.device:
            unrounded = rope._compute_cos_sin_cache()
        is_better = unrounded.dtype != table.dtype and torch.equal(unrounded.to(table.dtype), table)
        rope.unrounded_angles = (unrounded if is_better else table).chunk(2, -1)
    angles: Sequence[Tensor] = rope.unrounded_angles
    return angles


def run(plan: Plan, context: Any, embeddings: Tensor, positions: Tensor, ranks: int) -> Tensor:
    """Returns the hidden states that the head takes."""
    names = [cache.layer_name for cache in plan.caches]
    batches = [context.attn_metadata[name] for name in names]
    # Padding has no slot, and a length of 0 keeps it from the cache. Layers of one kind share their batch.
    kinds = {id(batch): (batch, context.slot_mapping[name]) for name, batch in zip(names, batches, strict=True)}
    lengths = {key: batch.seq_lens * (slots[: len(positions)] >= 0) for key, (batch, slots) in kinds.items()}

    def attend(index: int, qkv: Sequence[Tensor]) -> Tensor:
        layer, batch = plan.layers[index], batches[index]
        keys, values = plan.caches[index].kv_cache.chunk(2, -1)
        cos, sin = _angles(plan.rotaries[index])
        rest = None, cos, sin, positions, *layer.attention_weights, batch.block_table
        return attention(qkv[0], qkv[1], qkv[2], keys, values, lengths[id(batch)], layer.attention, *rest)

    x = embeddings if plan.embedding_scale == 1 else embeddings * plan.embedding_scale
    x, stream = run_layers(
        plan.layers, x, attend, tensor_model_parallel_all_reduce if ranks > 1 else None, hide_padding
    )
    return norm(x, *plan.norm, stream, plan.last_scale)
