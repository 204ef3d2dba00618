"""The library in the place of SGLang's Triton experts. It is handed what they would be, and reads it in place."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import BypassedTopKOutput

from .. import _forward, abi
from .._operands import Matrices, MaybeTensor, flatten, size_obstacle, split_gate_up
from .._unfit import UnfitError, require
from ..options import Activation, ExpertsOptions, encode
from . import reviews
from .router import Router

_FP8_BLOCK = [128, 128]
# The quantisation methods, with what their `apply` goes on to.
_METHODS = {"UnquantizedFusedMoEMethod": ("_forward_method",), "Fp8MoEMethod": ()}

# The fields that are honoured, or that change nothing here. Any other must have its default.
_CONFIG_FIELDS = """num_experts num_local_experts hidden_size intermediate_size_per_partition layer_id top_k
    num_fused_shared_experts params_dtype routing_method_type activation is_gated apply_router_weight_on_input inplace
    routed_scaling_factor gemm1_alpha gemm1_clamp_limit swiglu_limit gate_up_interleaved""".split()  # noqa: SIM905
_WEIGHT_FIELDS = """w13_weight w2_weight b13 b2 use_fp8_w8a8 w13_scale w2_scale a13_scale a2_scale
    block_shape""".split()  # noqa: SIM905


def _require_defaults(record: Any, known: list[str]) -> None:
    for field in dataclasses.fields(record):
        require(field.name in known or getattr(record, field.name) is field.default, f"{field.name} is set")


def _require_triton(layer: Any) -> None:
    method = layer.quant_method
    kind = type(method).__name__
    require(kind in _METHODS, f"the library does not read {kind}'s weights")
    runner: Any = getattr(method, "runner", None)
    require(runner and runner.runner_backend.is_triton(), "the MoE runner back end is not Triton")
    require(runner.fused_func, "tokens travel between ranks")
    reviews.require_reviewed(method, "apply", "get_triton_quant_info", *_METHODS[kind])
    reviews.require_reviewed(runner, "run", "fused_func")
    reviews.require_reviewed(fused_moe, "fused_experts", "fused_experts_impl", "_fused_moe_kernel_sequence")


def _format(weights: Any, config: Any) -> str:
    _require_defaults(weights, _WEIGHT_FIELDS)
    require(config.params_dtype == torch.bfloat16, f"the model's dtype is {config.params_dtype}, not BF16")
    experts, hidden, width = weights.w2_weight.shape
    require(not (obstacle := size_obstacle(experts, hidden, width)), str(obstacle))
    require(weights.w13_weight.shape == (experts, width * (1 + config.is_gated), hidden), "the weights are padded")
    dtype = torch.float8_e4m3fn if weights.use_fp8_w8a8 else torch.bfloat16
    require(weights.w13_weight.dtype == weights.w2_weight.dtype == dtype, "the experts are neither BF16 nor FP8")
    if not weights.use_fp8_w8a8:
        return "bf16"
    require(weights.w13_scale.dtype == weights.w2_scale.dtype == torch.float32, "FP8's scales are not FP32")
    if weights.block_shape is None:
        require(weights.w13_scale.shape == weights.w2_scale.shape == (experts,), "FP8's scales have an unknown shape")
        return "fp8-tensor"
    require(list(weights.block_shape) == _FP8_BLOCK, "FP8's blocks are not 128 by 128")
    require(width % _FP8_BLOCK[0] == 0, "a rank's share of the neurons ends inside a block of FP8 scales")
    return "fp8"


def _activation(config: Any) -> Activation:
    match config.activation, config.is_gated:
        case "silu", True if config.gemm1_alpha is not None:
            return Activation(alpha=config.gemm1_alpha, beta=1.0, limit=config.gemm1_clamp_limit)
        case "silu", True if config.gemm1_clamp_limit is not None:
            return Activation("swiglu_capped", limit=config.gemm1_clamp_limit)
        case "silu", True:
            return Activation(limit=config.swiglu_limit)
        case "relu2", False:
            return Activation("relu2")
    raise UnfitError(f"the library lacks the activation {config.activation}")


class Experts:
    """A fused function of SGLang's `MoeRunner`. With a `router`, it chooses the experts too."""

    def __init__(self, layer: Any) -> None:
        _require_triton(layer)
        config, weights = layer.quant_method.runner.config, layer.quant_method.get_triton_quant_info(layer)
        _require_defaults(config, _CONFIG_FIELDS)
        require((config.top_k or 0) <= abi.MAX_TOP_K, f"top-k is {config.top_k}, and the limit is {abi.MAX_TOP_K}")
        self.router: Router | None = None
        self.format, self.gated = _format(weights, config), config.is_gated
        self.interleaved = config.gemm1_alpha is not None and config.gate_up_interleaved
        require(not self.interleaved or self.format != "fp8", "gate and up rows alternate in blocks of FP8")
        self.scale, weighs_input = config.routed_scaling_factor, config.apply_router_weight_on_input
        require(not weighs_input or self.scale in (None, 1), "the input is weighed, and the output scaled")
        self.options = encode(ExpertsOptions(self.format, 0, _activation(config), weighs_input))

    def _tensors(self, weights: Any) -> list[MaybeTensor]:
        fused = Matrices(weights.w13_weight, weights.w13_scale, weights.b13)
        down = Matrices(weights.w2_weight, weights.w2_scale, weights.b2)
        if self.format == "fp8-tensor":  # gate and up share their scale, and each takes half of this view
            fused = fused._replace(scales=weights.w13_scale[:, None, None].expand(-1, 1 + self.gated, 1))
            down = down._replace(scales=weights.w2_scale[:, None, None])
        gate, up = split_gate_up(fused, self.interleaved) if self.gated else (Matrices(None), fused)
        return flatten(gate, up, down)

    def __call__(self, dispatched: Any, weights: Any, _config: Any) -> Any:
        x, chosen = dispatched.hidden_states, dispatched.topk_output
        router = self.router.operands() if self.router and isinstance(chosen, BypassedTopKOutput) else None
        tensors = self._tensors(weights)
        if router:
            y, _, _ = _forward.block(x, *router, tensors, self.options, [], "", None)
        else:
            shares = chosen.topk_weights if self.scale in (None, 1) else chosen.topk_weights * self.scale
            y = _forward.experts(x, chosen.topk_ids, shares, tensors, self.options)
        return StandardCombineInput(hidden_states=y)
