"""vLLM's Triton experts, with their batches diverted to the library. Both read the same weights."""

import functools
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym
from vllm.platforms import current_platform

from .. import abi, ops
from .._operands import Matrices, device_obstacle, flatten, size_obstacle, split_gate_up
from ..options import Activation, ExpertsOptions, encode

logger = init_logger("vllm.warpdecode")

_FP8_BLOCK = (kFp8Static128BlockSym, kFp8Dynamic128Sym)


def _activation(kind: MoEActivation, limit: float | None, alpha: float, beta: float) -> Activation | None:
    """What the Triton experts compute. Each kind reads only some of the layer's constants."""
    return {
        MoEActivation.SILU: Activation(limit=limit or None),
        MoEActivation.GELU_TANH: Activation("geglu_tanh"),
        MoEActivation.RELU2_NO_MUL: Activation("relu2"),
        MoEActivation.SWIGLUOAI: Activation(alpha=1.702, beta=1.0, limit=7.0),
        MoEActivation.SWIGLUOAI_UNINTERLEAVE: Activation(alpha=alpha, beta=beta, limit=limit or None),
    }.get(kind)


@functools.cache
def _options(format: str, kind: MoEActivation, config: Any) -> str:
    activation = _activation(kind, config.clamp_limit, config.alpha, config.beta)
    assert activation is not None
    return encode(ExpertsOptions(format, activation=activation))


def _obstacle(config: Any, is_fp8: bool) -> str | None:
    intermediate = config.intermediate_size_per_partition
    if config.in_dtype != torch.bfloat16:
        return f"the model's dtype is {config.in_dtype}, not BF16"
    if config.experts_per_token > abi.MAX_TOP_K:
        return f"top-k is {config.experts_per_token}, and the limit is {abi.MAX_TOP_K}"
    if is_fp8 and (intermediate % 128 or config.activation == MoEActivation.SWIGLUOAI):
        return "gate and up rows share a block of scales"
    return device_obstacle(current_platform.device_type) or size_obstacle(
        config.num_local_experts, config.hidden_dim, intermediate
    )


class WarpdecodeExperts(TritonExperts):
    @staticmethod
    def is_supported_config(
        cls: Any,
        moe_config: Any,
        weight_key: Any,
        activation_key: Any,
        activation_format: Any,
    ) -> tuple[bool, str | None]:
        _, reason = TritonExperts.is_supported_config(cls, moe_config, weight_key, activation_key, activation_format)
        reason = reason or _obstacle(moe_config, is_fp8=weight_key is not None)
        if reason:
            logger.info_once("warpdecode declines these MoE layers: %s", reason)
        else:
            logger.info_once("warpdecode runs these MoE layers")
        return reason is None, reason

    @staticmethod
    def _supports_current_device() -> bool:
        return bool(
            current_platform.is_cpu() or (current_platform.is_cuda() and current_platform.has_device_capability(80))
        )

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        # On a GPU, Triton must be able to take the calls that have a hook.
        has_partner = current_platform.is_cpu() or TritonExperts._supports_quant_scheme(weight_key, activation_key)
        return has_partner and (weight_key, activation_key) in ((None, None), _FP8_BLOCK)

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return _activation(activation, None, 1.0, 0.0) is not None

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        return not moe_parallel_config.use_all2all_kernels  # those send quantised activations

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return False

    @staticmethod
    def supports_lora() -> bool:
        return False

    @property
    def expects_unquantized_inputs(self) -> bool:
        """The library takes BF16 activations. With this set, Triton's `apply` quantises its own."""
        return True

    def apply(self, **call: Any) -> Any:
        x, routing_weights, activation = call["hidden_states"], call["topk_weights"], call["activation"]
        if self._uses_post_gemm2_hook(x.shape[0]):  # it wants each expert's rows, which the library does not return
            return super().apply(**call)
        if call["apply_router_weight_on_input"]:  # vLLM's prepare step has applied them
            routing_weights = torch.ones_like(routing_weights)
        gate, up = Matrices(None), Matrices(call["w1"], self.w1_scale, self.w1_bias)
        if activation.is_gated:
            gate, up = split_gate_up(up, interleaved=activation == MoEActivation.SWIGLUOAI)
        tensors = flatten(gate, up, Matrices(call["w2"], self.w2_scale, self.w2_bias), call["expert_map"])
        options = _options("bf16" if self.w1_scale is None else "fp8", activation, self.activation_config)
        return ops.experts_out(x, call["topk_ids"], routing_weights, tensors, options, call["output"])
