"""Tokens sorted by expert, as vLLM hands them to a grouped GEMM. This is done on the host, and never timed."""

import math

import torch
from torch import Tensor

from .problem import Workload

Assignment = tuple[Tensor | None, Tensor, Tensor]  # sorted pairs, each block's expert, the padded count


def aligned(ids: list[int], block: int) -> tuple[list[int], list[int]]:
    """The (token, slot) pairs in order of expert, each expert's padded to whole blocks; and each block's expert."""
    by_expert: dict[int, list[int]] = {}
    for pair, expert in enumerate(ids):
        by_expert.setdefault(expert, []).append(pair)
    pairs, experts = [], []
    for expert, own in sorted(by_expert.items()):
        pairs += own + [len(ids)] * (-len(own) % block)
        experts += [expert] * math.ceil(len(own) / block)
    return pairs, experts


def assignments(workload: Workload, block: int, unsorted: bool = False) -> list[Assignment]:
    """One for each call. The lists, and so vLLM's grid, are trimmed to the blocks that the busiest call needs."""

    def upload(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(workload.layers.device)

    if unsorted:
        return [(None, ids.view(-1), upload([ids.numel() * block])) for ids in workload.ids]
    calls = [aligned(ids.flatten().tolist(), block) for ids in workload.host_ids]
    length = 16 * math.ceil(max(len(pairs) for pairs, _ in calls) / 16)
    return [
        (upload(pairs + [0] * (length - len(pairs))), upload(experts), upload([len(pairs)])) for pairs, experts in calls
    ]
