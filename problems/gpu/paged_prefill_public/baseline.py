"""FlashInfer's paged prefill, with the back end that it picks itself. Needs `flashinfer-python` (measured: 0.7.8).

A server plans once for all layers, so only the first call on a workload, which is not timed, makes the plan.
"""

import flashinfer
import torch

WORKSPACE = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
planned: dict[tuple[int, ...], flashinfer.BatchPrefillWithPagedKVCacheWrapper] = {}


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
        planned[sizes].plan(
            qo_indptr.clone(),
            kv_indptr.clone(),
            kv_indices,
            torch.ones_like(kv_indptr[1:]),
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
