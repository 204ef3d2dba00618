"""Lets vLLM's CUDA wheel run whole engines on a CPU. It is a plugin of its own, so that worker processes load it too.

The scheduler, the GPU model runner, the models, the loaders and the attention back ends are vLLM's. Triton's
interpreter runs the runner's kernels, torch stands in for the compiled ones, and a graph is a call that is made again.
"""

import functools
import importlib
import types

import torch


def store_in_cache(key, value, keys, values, slots, *_):
    live = (slots >= 0).nonzero()[:, 0]
    pages, offsets = slots[live] // keys.shape[1], slots[live] % keys.shape[1]
    keys[pages, offsets], values[pages, offsets] = key[live], value[live]


def attend(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, window_size, s_aux, **_):
    out.zero_()
    for row, length in enumerate(seqused_k.tolist()):
        first, last = cu_seqlens_q[row : row + 2].tolist()
        pages = block_table[row, : -(-length // k.shape[1])]
        keys, values = (cache[pages].flatten(0, 1)[:length].float() for cache in (k, v))
        keys, values = (cache.repeat_interleave(q.shape[1] // k.shape[2], 1) for cache in (keys, values))
        behind = torch.arange(length - (last - first), length)[:, None] - torch.arange(length)
        visible = (behind >= 0) & (behind <= (window_size[0] if window_size[0] >= 0 else length))
        scores = torch.einsum("qhd,khd->hqk", q[first:last].float(), keys) * softmax_scale
        sinks = torch.full(q.shape[1:2], -torch.inf) if s_aux is None else s_aux.float()
        scores = torch.cat([scores.where(visible, -torch.inf), sinks[:, None, None].expand(-1, last - first, 1)], 2)
        out[first:last] = torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1], values)


def attend_as_triton(*, sinks, **call):
    attend(s_aux=sinks, **call)


def multiply_fp8_blocks(_, layer, x, bias=None):
    scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(layer.weight), : x.shape[1]]
    return torch.nn.functional.linear(x, (layer.weight.float() * scales).to(x.dtype), bias)


def softmax_top_k(hidden_states, gating_output, topk, renormalize, **_):
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights / weights.sum(-1, True) if renormalize else weights, ids.int()


def run_experts(output, x, gate_up, down, _gate_up_bias, _down_bias, weights, ids, *_):
    gate, up = torch.einsum("tknh,th->tkn", gate_up[ids], x).chunk(2, 2)
    output.copy_(torch.einsum("tkhn,tkn,tk->th", down[ids], torch.nn.functional.silu(gate) * up, weights.to(x.dtype)))


def capture(manager, create_forward, *_, **__):
    """As in a CUDA graph, a replay has the capture's Python values, and the new contents of its buffers."""
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(manager.device)
    for batch in manager._capture_descs[CUDAGraphMode.FULL]:
        create_forward(batch)(CUDAGraphMode.NONE)
        replay = functools.partial(create_forward(batch), CUDAGraphMode.FULL)
        replay()
        manager.graphs[batch] = types.SimpleNamespace(replay=replay)
    manager._graphs_captured = True


def capture_graphs(worker):
    """A GPU's worker does this as it starts."""
    worker.model_runner.capture_model()


def captured_sizes_and_experts(model):
    return sorted(model._warm), model._runners[0].moe_config.num_local_experts


def _keep_capture_sizes():
    """The CPU's platform drops them, and Triton's attention back end reads them."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keep(_, config):
        sizes = config.compilation_config.cudagraph_capture_sizes
        update(config)
        config.compilation_config.cudagraph_capture_sizes = sizes

    CpuPlatform.check_and_update_config = classmethod(keep)


def _attention():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends import flash_attn, triton_attn
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    flash_attn.reshape_and_cache_flash, flash_attn.flash_attn_varlen_func = store_in_cache, attend
    flash_attn.get_flash_attn_version, flash_attn.flash_attn_supports_sinks = lambda **_: 2, lambda: True
    triton_attn.triton_reshape_and_cache_flash, triton_attn.unified_attention = store_in_cache, attend_as_triton
    CpuPlatform.get_attn_backend_cls = classmethod(
        lambda _, chosen, *__, **___: (chosen or AttentionBackendEnum.FLASH_ATTN).get_path()
    )


def _moe():
    """The routers that a GPU gets, and SwiGLU experts for the engines that do not load the plugin."""
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router, router_factory

    cpu_moe.cpu_prepack_moe_weight, cpu_moe.cpu_fused_moe = lambda weights, _: weights, run_experts
    router_factory.current_platform = types.SimpleNamespace(is_cpu=lambda: False)
    fused_topk_router.fused_topk = lambda **call: (*softmax_top_k(**call), None)


def _quantised_kernels():
    """A CPU has none of the kernels that vLLM's methods choose from as they are made."""
    from vllm.model_executor.kernels import linear
    from vllm.platforms.interface import PlatformEnum

    (kernel,) = (
        kernel for kernel in linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA] if "Triton" in kernel.__name__
    )
    kernel.is_supported, kernel.apply_weights = classmethod(lambda *_: (True, None)), multiply_fp8_blocks
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [kernel]

    tensors = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
    schemes = ("w8a8_fp8", "w8a8_mxfp8", "w4a4_mxfp4", "w4a4_nvfp4", "wna16")
    for name in ("fp8", "mxfp4", "modelopt", *(tensors + scheme for scheme in schemes)):
        module = importlib.import_module(f"vllm.model_executor.layers.quantization.{name}")
        for choice in [key for key in vars(module) if key.startswith("select_") and key.endswith("_moe_backend")]:
            setattr(module, choice, lambda *_, **__: (None, None))


@functools.cache
def register():
    from vllm.model_executor.custom_op import CustomOp
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "default", lambda _: None)
    CustomOp.dispatch_forward = lambda self, *_, **__: self.forward_native
    CpuPlatform.support_static_graph_mode = classmethod(lambda _: True)
    CpuPlatform.get_global_graph_pool = lambda _: None
    CudaGraphManager.capture = capture
    _keep_capture_sizes()
    _attention()
    _moe()
    _quantised_kernels()
