"""Moves a block's router into its experts' call. The block's own code still runs, with its collectives."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.moe import topk

from .._operands import Operands
from .._unfit import require
from ..options import RoutingRule, encode
from . import reviews

# The blocks whose logits go only to their top-k, and its result only to their experts, with the methods that show it.
_BLOCKS = {
    "GraniteMoeMoE": ("forward",),
    "MixtralMoE": ("forward",),
    "OlmoeMoE": ("forward",),
    "Qwen2MoeSparseMoeBlock": ("forward", "forward_normal_dual_stream", "_forward_router_experts"),
    "Qwen3MoeSparseMoeBlock": ("forward", "forward_normal"),
}


def _require_engine(settings: Any) -> None:
    is_recorded = settings.enable_return_routed_experts or settings.expert_distribution_recorder_mode
    require(not is_recorded, "the choice of experts is recorded")
    is_simulated = envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    require(not is_simulated, "the choice of experts is simulated")
    require(not settings.forward_hooks, "--forward-hooks is set")
    phases = settings.cuda_graph_config.prefill, settings.cuda_graph_config.decode
    require(all(phase.backend != "tc_piecewise" for phase in phases), "the model is traced for piecewise graphs")


def _rule(module: Any) -> RoutingRule:
    reviews.require_plain(module, "_forward_method")
    reviews.require_reviewed(topk, "select_experts", "fused_topk")
    config = module.topk_config
    plain = topk.TopKConfig(top_k=config.top_k, renormalize=config.renormalize)
    require(config.correction_bias is None and config == plain, "the router is not a plain softmax")
    return RoutingRule(config.top_k, "softmax", config.renormalize)


def _no_logits(_x: torch.Tensor) -> tuple[None, None]:
    return None, None


class Router:
    def __init__(self, block: Any, settings: Any) -> None:
        name = type(block).__name__
        require(name in _BLOCKS, f"the plugin does not know {name}'s router")
        _require_engine(settings)
        reviews.require_reviewed(block, *_BLOCKS[name])
        self.gate, layer = block.gate, block.experts
        reviews.require_plain(layer, "forward", "forward_impl")
        reviews.require_reviewed(layer.dispatcher, "dispatch")
        reviews.require_plain(self.gate, "forward")
        is_plain = type(self.gate.quant_method).__name__ == "UnquantizedLinearMethod" and self.gate.bias is None
        require(is_plain, "the router is quantised, or has a bias")
        require(layer.moe_ep_size == 1, "the experts are spread over ranks")
        is_whole = self.gate.weight.shape == (layer.num_local_experts, layer.hidden_size)
        require(is_whole, "shared or redundant experts are among the routed ones")
        require(layer.moe_runner_config.routed_scaling_factor in (None, 1), "the experts' output is scaled")
        self.rule = encode(_rule(block.topk))
        # Nothing has changed up to here. A bypassed top-k is how SGLang leaves the choice to a MoE kernel.
        block.topk.topk_config.output_format = topk.TopKOutputFormat.BYPASSED
        self.gate.forward = _no_logits

    def operands(self) -> Operands:
        """Read at each call, since a reload may replace the parameter."""
        return Operands([self.gate.weight, None, None], self.rule)
