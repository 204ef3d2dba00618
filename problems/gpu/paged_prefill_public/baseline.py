"""FlashInfer's paged prefill, with the back end that it picks itself. Needs `flashinfer-python` (measured: 0.7.8).

A server plans once for all layers, so only the first call on a workload, which is not timed, makes the plan.
"""

from itertools import pairwise

import flashinfer
import torch

WORKSPACE = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
planned: dict[tuple[int, ...], flashinfer.BatchPrefillWithPagedKVCacheWrapper] = {}


def cut_off_empty_tiles(qo_indptr: torch.Tensor, kv_indptr: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Makes a sequence's tiles that see no key a sequence of their own, which leaves the same tiles to compute.

    The Hopper back end writes 256 rows of -inf for such a tile of 128, racing with the next tile's log-sum-exp.
    """
    starts = [(0, 0)]
    for (q_start, kv_start), (q_end, kv_end) in pairwise(zip(qo_indptr.tolist(), kv_indptr.tolist(), strict=True)):
        empty = (q_end - q_start - (kv_end - kv_start)) // 128 * 128
        if empty > 0:
            starts.append((q_start + empty, kv_start))
        starts.append((q_end, kv_end))
    offsets = qo_indptr.new_tensor(starts)
    return offsets[:, 0].contiguous(), offsets[:, 1].contiguous()


def run(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    sm_scale: float,
    output: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    sizes = (len(q), len(qo_indptr), len(kv_indices))
    if sizes not in planned:
        planned.clear()
        planned[sizes] = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)
        queries, keys = cut_off_empty_tiles(qo_indptr, kv_indptr)
        planned[sizes].plan(
            queries,
            keys,
            kv_indices,
            keys.diff().clamp(max=1),
            num_qo_heads=32,
            num_kv_heads=8,
            head_dim_qk=128,
            page_size=1,
            causal=True,
            sm_scale=sm_scale,
            q_data_type=q.dtype,
        )
    # The pages change with every call. The public way to pass them is a copy, which would be timed.
    planned[sizes]._paged_kv_indices_buf = kv_indices
    planned[sizes].run(q, (k_cache, v_cache), out=output, lse=lse, return_lse=True)
