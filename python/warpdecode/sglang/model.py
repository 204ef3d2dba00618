"""Gives the library what it can take of a loaded model."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from .._operands import device_obstacle
from .._unfit import UnfitError, require
from ..options import set_batch_invariant
from . import reviews
from .experts import Experts
from .router import Router

_AMPERE = (8, 0)


def _require_engine(settings: Any) -> None:
    require(settings.device == "cuda" and torch.version.cuda, "the device is not an NVIDIA GPU")
    require(torch.cuda.get_device_capability() >= _AMPERE, "the GPU is older than Ampere")
    require(not (obstacle := device_obstacle("cuda")), str(obstacle))
    require(not settings.enable_lora, "LoRA is on")
    require(not settings.enable_torch_compile, "--enable-torch-compile is set")
    require(not settings.cpu_offload_gb and settings.offload_group_size <= 0, "weights are offloaded")
    require(not settings.rl_on_policy_target, "results must match a trainer's bits")


def _take(block: torch.nn.Module, layer: Any, settings: Any) -> str:
    try:
        experts = Experts(layer)
    except (UnfitError, AttributeError) as error:
        return f"leaves MoE blocks to SGLang ({reviews.reason_of(error)})"
    layer.quant_method.runner.fused_func = experts
    try:
        experts.router = Router(block, settings)
    except (UnfitError, AttributeError) as error:
        return (
            f"runs routed experts in {experts.format}, and leaves their routers to SGLang ({reviews.reason_of(error)})"
        )
    return f"runs routers and routed experts in {experts.format}"


def take_blocks(model: torch.nn.Module, settings: Any) -> str:
    """`settings` are the server's arguments. Returns what the library took, or why not."""
    _require_engine(settings)
    found = [(block, layer) for block in model.modules() for layer in block.children() if isinstance(layer, FusedMoE)]
    require(found, "the model has none of SGLang's MoE layers")
    if settings.enable_deterministic_inference:
        set_batch_invariant(True)
    return "; ".join(dict.fromkeys(_take(block, layer, settings) for block, layer in found))
