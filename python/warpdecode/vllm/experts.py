"""vLLM's routed experts. vLLM still makes and fills their parameters, and the library takes the place of a back end."""

import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import Any

import torch
import vllm
from torch import Tensor
from vllm import ModelRegistry, envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from .. import _structs, abi, modules, ops
from .._operands import Operands, device_obstacle, size_obstacle
from .._unfit import UnfitError, require
from ..options import PACKED_BF16, Activation, ExpertsOptions, encode, set_batch_invariant
from .formats import INVERTED, Planes, Storage, projections, storage_of
from .reviewed import reason_of
from .settings import settings_of

_MX_BLOCK = 32
_PARTS = ("gate", "up", "down")
_PLANES = _structs.PLANES + _structs.EXCEPTION_PLANES
_BACK_END_NAMES = re.compile(rb"w13_|\.routed_experts\b|experts_cls|runner_cls|moe_kernel|_forward_impl|moe_finalize")

# The fields of FusedMoEConfig that are honoured, or that change nothing here. Any other must have its default.
_KNOWN_FIELDS = frozenset(
    """num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts activation
    device routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded moe_backend has_bias
    intermediate_size_per_partition intermediate_size_per_partition_unpadded max_num_tokens elastic_ep_max_dp_size
    is_lora_enabled has_hash_routing require_decomposed_backend require_routing_replay_capture shared_expert_prefix
    skip_final_all_reduce swiglu_limit swiglu_alpha swiglu_beta max_capture_size tp_shard_with_padding
    is_fused_shared_expert_requested qat_activation_key""".split()  # noqa: SIM905
)


def _activation(moe: Any) -> Activation:
    """Each kind reads only some of the layer's constants."""
    limit, alpha, beta = moe.swiglu_limit or None, moe.swiglu_alpha or 1.0, moe.swiglu_beta or 0.0
    kinds = {
        MoEActivation.SILU: Activation(limit=limit),
        MoEActivation.GELU_TANH: Activation("geglu_tanh"),
        MoEActivation.RELU2_NO_MUL: Activation("relu2"),
        MoEActivation.SWIGLUOAI: Activation(alpha=1.702, beta=1.0, limit=7.0),
        MoEActivation.SWIGLUOAI_UNINTERLEAVE: Activation(alpha=alpha, beta=beta, limit=limit),
    }
    require(moe.activation in kinds, f"the library lacks the activation {moe.activation.value}")
    return kinds[moe.activation]


@functools.cache
def _is_plain_model(module: str) -> bool:
    """Many of the packages in `vllm.models` reach into their back end's kernels and layouts."""
    if not module.startswith("vllm.models."):
        return module.startswith(("vllm.model_executor.models.", f"{__package__}."))
    package = Path(vllm.__path__[0], *module.split(".")[1:3])
    sources = [file for file in package.rglob("*.py") if {"amd", "xpu"}.isdisjoint(file.relative_to(package).parts)]
    return bool(sources) and not any(_BACK_END_NAMES.search(file.read_bytes()) for file in sources)


def _require_engine(config: Any) -> None:
    require(settings_of(config).scope != "off", "it is switched off")
    require(current_platform.is_cuda() or current_platform.is_cpu(), "the device is not an NVIDIA GPU or a CPU")
    require(current_platform.is_cpu() or current_platform.has_device_capability(80), "the GPU is older than Ampere")
    require(not (obstacle := device_obstacle(current_platform.device_type)), str(obstacle))
    require(config.lora_config is None, "LoRA is on")
    offload = config.offload_config
    require(not (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size), "weights are offloaded")
    load_format = config.load_config.load_format
    is_raw = load_format not in ("ipc_cache", "model_share", "sharded_state", "runai_streamer_sharded")
    require(is_raw, f"the load format {load_format} holds another back end's layout")
    if config.model_config is not None:
        module = getattr(ModelRegistry.models.get(config.model_config.architecture), "module_name", "")
        require(_is_plain_model(module), "this model's code may depend on vLLM's own back ends")


def _require_layer(moe: Any) -> None:
    parallel = moe.moe_parallel_config
    require(moe.moe_backend in ("auto", "triton"), f"--moe-backend names {moe.moe_backend}")
    require(moe.in_dtype == torch.bfloat16, f"the model's dtype is {moe.in_dtype}, not BF16")
    is_local = max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) == 1 and not parallel.use_all2all_kernels
    require(is_local, "tokens travel between ranks")
    require(not parallel.enable_eplb, "the experts are rebalanced")
    top_k = moe.experts_per_token
    require(top_k <= abi.MAX_TOP_K, f"top-k is {top_k}, and the limit is {abi.MAX_TOP_K}")
    obstacle = size_obstacle(moe.num_local_experts, moe.hidden_dim, moe.intermediate_size_per_partition)
    require(not obstacle, str(obstacle))
    for field in dataclasses.fields(moe):
        is_default = (getattr(moe, field.name) or None) == (field.default or None)
        require(field.name in _KNOWN_FIELDS or is_default, f"{field.name} is set")


class _Method(FusedMoEMethodBase):
    """Mixed into the method that vLLM chose, whose name and fields its weight loaders go by."""

    is_monolithic = False
    skip_forward_padding = False
    has_unpadded_output = False
    supports_eplb = False
    supports_pre_processed_weights = False
    topk_indices_dtype = None

    def maybe_roundup_sizes(self, hidden: int, intermediate: int, *_: Any) -> tuple[int, int]:
        # gpt-oss's loader gives each rank whole blocks of scales, in weights that start as zeros.
        multiple = _MX_BLOCK if type(self).__name__ == "GptOssMxfp4MoEMethod" else 1
        return hidden, -(-intermediate // multiple) * multiple

    def get_fused_moe_quant_config(self, _layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: "RoutedExperts") -> None:
        layer.finish_loading()

    def apply(
        self, layer: "RoutedExperts", x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared: Any
    ) -> Tensor:
        return ops.experts(x, topk_ids, topk_weights, *layer.operands())


@functools.cache
def _with_library(method: Any) -> type:
    return type(method.__name__, (_Method, method), {})


class RoutedExperts(routed_experts.RoutedExperts):
    """Under vLLM's name, which checkpoints' configs match. `obstacle` says why vLLM keeps the layer, or is None."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method, config = super()._get_quant_method(prefix, quant_config, moe_config), get_current_vllm_config()
        try:
            _require_engine(config)
            _require_layer(moe_config)
            require(not self.expert_map_manager.num_fused_shared_experts, "shared experts are among the routed ones")
            self.storage: Storage = storage_of(method)
            self.interleaved = moe_config.activation == MoEActivation.SWIGLUOAI
            splits = not self.interleaved or self.storage.format in ("bf16", "mxfp4")
            require(splits, f"gate and up rows alternate in {self.storage.format}")
            self.library_activation = _activation(moe_config)
        except (UnfitError, AttributeError) as error:
            self.obstacle: str | None = reason_of(error)
            return method
        self.obstacle, self.format = None, self.storage.format
        self.packs = self.format == "bf16" and settings_of(config).format == PACKED_BF16
        if self.packs:  # a direct reload writes into the BF16 weights, which packing frees
            os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
        if envs.VLLM_BATCH_INVARIANT:
            set_batch_invariant(True)
        method.__class__ = _with_library(method.__class__)
        return method

    def _stored(self) -> tuple[Planes, Planes, Planes]:
        return projections(self, self.storage, self.library_activation.gated, self.interleaved)

    def _options(self, format: str) -> ExpertsOptions:
        weighs_input = self.apply_router_weight_on_input
        return ExpertsOptions(format, self.storage.group_size, self.library_activation, weighs_input)

    def _pack(self) -> None:
        stored = modules.Experts.from_tensors(_structs.joined(*self._stored(), None), self._options("bf16"))
        packed = stored.quantized(PACKED_BF16)
        self.format = packed.options.format
        if self.format != PACKED_BF16:  # these weights would not gain
            return
        for part in _PARTS:
            for name, plane in zip(_PLANES, getattr(getattr(packed, part), "tensors", list)(), strict=False):
                replace_parameter(self, f"packed_{part}_{name}", plane)
        for dense in (self.w13_weight, self.w2_weight):
            dense.data = dense.data.new_empty(0)

    def finish_loading(self) -> None:
        """What is derived here is a parameter, so that a reload refills it where CUDA graphs read it."""
        if self.storage.global_scales == INVERTED:
            for prefix in ("w13", "w2"):
                replace_parameter(self, f"{prefix}_{INVERTED}", 1 / getattr(self, f"{prefix}_weight_global_scale"))
        if self.packs:
            self._pack()
        self.encoded_options = encode(self._options(self.format))

    def operands(self) -> Operands:
        """Read at each call, since a reload may replace the parameters."""
        if self.format == PACKED_BF16:
            gate, up, down = ([getattr(self, f"packed_{part}_{name}", None) for name in _PLANES] for part in _PARTS)
        else:
            gate, up, down = self._stored()
        return Operands(_structs.joined(gate, up, down, self.expert_map), self.encoded_options)
