"""Tokens sorted by expert, as vLLM hands them to a grouped GEMM. This is done on the host, and never timed."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .problem import Workload

Indices = NDArray[np.int64]
Assignment = tuple[Tensor | None, Tensor, Tensor]  # sorted pairs, each block's expert, the padded count


def aligned(host_ids: Tensor, block: int) -> tuple[Indices, Indices]:
    """The (token, slot) pairs in order of expert, and each block's expert.

    Each expert's pairs are padded to whole blocks, with the number of pairs.
    """
    ids = host_ids.flatten().numpy()
    counts = np.bincount(ids)
    padding = -counts % block
    experts = np.arange(len(counts))
    keys = np.concatenate([ids, experts.repeat(padding)]).astype(np.int16)  # 16 bits take a radix sort
    return np.minimum(keys.argsort(kind="stable"), len(ids)), experts.repeat((counts + padding) // block)


def upload(workload: Workload, values: Indices | list[int]) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.int32)).to(workload.layers.device)


def assignments(workload: Workload, block: int, unsorted: bool = False) -> list[Assignment]:
    """One for each call. The lists, and so vLLM's grid, are trimmed to the blocks that the busiest call needs."""
    if unsorted:
        return [(None, ids.view(-1), upload(workload, [ids.numel() * block])) for ids in workload.ids]
    calls = [aligned(ids, block) for ids in workload.host_ids]
    longest = max(len(pairs) for pairs, _ in calls)
    length = longest + -longest % 16
    return [
        (
            upload(workload, np.pad(pairs, (0, length - len(pairs)))),
            upload(workload, experts),
            upload(workload, [len(pairs)]),
        )
        for pairs, experts in calls
    ]
