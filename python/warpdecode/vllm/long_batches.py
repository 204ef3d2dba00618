"""Long batches in block FP8. vLLM's Triton kernel multiplies them in FP8, and so sooner, from the same weights."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import config, fused_moe
from vllm.platforms import current_platform

from .._unfit import UnfitError
from ..options import Activation, is_batch_invariant
from .formats import FP8_BLOCK
from .reviewed import require_reviewed

_MOST_TOKENS = 1024  # the two are level here
_FP8_CAPABILITY = 89


def fits(layer: Any) -> bool:
    """Whether Triton can stand in for the library in this layer of routed experts."""
    try:
        require_reviewed(fused_moe, "fused_experts", "fused_experts_impl")
    except UnfitError:
        return False
    is_plain = layer.format == "fp8" and layer.library_activation == Activation() and not layer.moe_config.has_bias
    return is_plain and current_platform.is_cuda() and bool(current_platform.has_device_capability(_FP8_CAPABILITY))


def takes(layer: Any, tokens: int) -> bool:
    return tokens > _MOST_TOKENS and layer.fits_triton and not is_batch_invariant()


def run(layer: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    scales = (getattr(layer, f"{prefix}_{layer.storage.scales}") for prefix in ("w13", "w2"))
    y: Tensor = fused_moe.fused_experts(
        x.contiguous(),
        layer.w13_weight,
        layer.w2_weight,
        weights,
        ids,
        apply_router_weight_on_input=layer.apply_router_weight_on_input,
        global_num_experts=layer.global_num_experts,
        expert_map=layer.expert_map,
        quant_config=config.fp8_w8a8_moe_quant_config(*scales, block_shape=[FP8_BLOCK] * 2),
    )
    return y
