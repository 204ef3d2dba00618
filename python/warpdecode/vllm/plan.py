"""Reads one of vLLM's models into the operands of a whole decode step."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs

from .._operands import Matrices
from .._unfit import require
from ..options import Activation
from ..step.attention import HEAD_SIZES, ROTARY_MULTIPLE, AttentionOptions
from ..step.layers import Launch, Layer, Mlp, Moe, linear_options, router_launch
from ..step.linear import padded
from . import dense
from .block import MoERunner
from .reviewed import require_plain, require_reviewed
from .settings import settings_of


@dataclass(frozen=True)
class Family:
    """The names that a family gives its modules."""

    attention: str = "self_attn"
    mlp: str = "mlp"
    router: str = "gate"


class Plan(NamedTuple):
    layers: list[Layer]
    caches: list[Any]  # each layer's Attention, which holds its cache
    rotaries: list[Any]  # each layer's RoPE module, or None
    embedding_scale: float
    last_scale: float  # of the last MLP's result
    norm: tuple[Tensor, float]


def require_engine(config: Any) -> None:
    parallel = config.parallel_config
    require(settings_of(config).scope == "steps", "they are switched off")
    require(not envs.VLLM_BATCH_INVARIANT, "with batch invariance, a token needs the same kernels in a mixed batch")
    require(not config.model_config.is_mm_prefix_lm, "attention is not causal")
    require(config.speculative_config is None, "speculative decoding is on")
    require(config.kv_transfer_config is None, "a KV connector is on")
    require(not config.aux_output_config.enabled, "the routed experts are returned")
    require(parallel.pipeline_parallel_size == 1, "the layers are split among ranks")
    require(parallel.decode_context_parallel_size == 1, "contexts are split among ranks")


def _norm(module: Any, method: str = "forward_native") -> tuple[Tensor, float]:
    require_plain(module, method)
    require(getattr(module, "variance_size_override", None) is None, "a norm reads part of its input")
    require(module.weight.dtype == torch.bfloat16, "a norm is not BF16")
    return module.weight, module.variance_epsilon


def _launch(format: str, parts: list[Matrices], rows: list[int], norm: Any = (None, 0.0), **options: Any) -> Launch:
    planes = [plane for part in parts for plane in padded([part.weights, part.scales, None, None, part.bias])]
    return Launch(planes, linear_options(format, epsilon=norm[1], read_early=True, **options), norm[0], rows)


def _gains(module: Any, ranks: int) -> tuple[Tensor | None, Tensor | None, float]:
    if not hasattr(module, "q_norm"):
        return None, None, 0.0
    spans_heads = hasattr(module.q_norm, "forward_qkv")
    require(ranks == 1 or not spans_heads, "the norms of q and k span the ranks")
    method = "forward_qkv" if spans_heads else "forward_native"
    (q_gain, epsilon), (k_gain, k_epsilon) = _norm(module.q_norm, method), _norm(module.k_norm, method)
    require(epsilon == k_epsilon, "the norms of q and k have different epsilons")
    return q_gain, k_gain, epsilon


def _rotary(module: Any) -> tuple[Any, bool]:
    """The module, and whether a pair's values lie side by side."""
    if not hasattr(module, "rotary_emb"):
        return None, False
    rope = module.rotary_emb
    require_plain(rope, "forward_native")
    require(rope.rotary_dim % ROTARY_MULTIPLE == 0, "RoPE's width is not a multiple of 16")
    has_table = hasattr(rope, "cos_sin_cache") and hasattr(rope, "_compute_cos_sin_cache")
    require(has_table, "RoPE has no table of angles that the plugin knows")
    return rope, not rope.is_neox_style


def _require_batches(attention: Any) -> None:
    """A step reads these from the forward context, when it is too late to tell the user that vLLM keeps the steps."""
    require_reviewed(inspect.getmodule(attention.forward), "get_attention_context")  # which shows where they lie
    backend = attention.attn_backend
    fields = getattr(backend.get_builder_cls().build.__annotations__.get("return"), "__dataclass_fields__", ())
    for field in ("max_query_len", "seq_lens", "block_table"):
        require(field in fields, f"the batches of {backend.get_name()} have no {field}")


def _require_cache(attention: Any) -> None:
    backend, kernels = attention.attn_backend.get_name(), attention.impl
    require(backend in ("FLASH_ATTN", "TRITON_ATTN"), f"the attention back end is {backend}")
    require_plain(attention, "forward")
    _require_batches(attention)
    require_reviewed(kernels, "do_kv_cache_update")  # which shows the cache's layout
    require(attention.kv_cache_torch_dtype == torch.bfloat16, f"the cache's dtype is {attention.kv_cache_dtype}")
    size = attention.head_size
    require(size in HEAD_SIZES and attention.head_size_v == size, f"the head size is {size}, not 64 or 128")
    is_causal = attention.attn_type == "decoder"
    is_plain = kernels.alibi_slopes is None and not kernels.logits_soft_cap
    require(is_causal and is_plain and attention.kv_sharing_target_layer_name is None, "attention is not plain")


def _mlp(module: Any, family: Family, norm: tuple[Tensor, float], ranks: int) -> Mlp | Moe:
    if not hasattr(module, "experts"):
        format, gate, up, down = dense.mlp(module, ranks)
        require(getattr(module, "expert_gate", None) is None, "a dense MLP has a gate")
        return Mlp(_launch(format, [gate, up], [], norm, activation=Activation()), _launch(format, [down], []))
    runner = module.experts
    require(isinstance(runner, MoERunner) and not runner.obstacle, "vLLM keeps a part of the MoE blocks")
    require_plain(module, "forward")
    require_plain(runner)
    moe = runner.moe_config
    require(moe.tp_size * moe.ep_size == ranks and not moe.skip_final_all_reduce, "a block is not summed over ranks")
    require(runner.router.capture_fn is None, "the routed experts are recorded")
    gate = getattr(module, family.router)
    # The router's own launch reads the bias as it is stored, where the block would need a cast in every step.
    (weights, _, selection_bias), *rest = runner.arguments(gate, adds_bias=False)
    if launch := router_launch(([weights, gate.bias, selection_bias], *rest), *norm):
        return Moe(norm, launch, ([weights, None, selection_bias], *rest))
    return Moe(norm, None, runner.arguments(gate))


def read(body: Any, family: Family, ranks: int) -> Plan:
    """`body` is the model without its head. Raises UnfitError."""
    require_plain(body, "forward")
    require(not getattr(body, "aux_hidden_state_layers", ()), "the layers' hidden states are returned")
    layers, caches, rotaries, x_scale = [], [], [], 1.0
    for layer in body.layers:
        module, scale = getattr(layer, family.attention), getattr(layer, "residual_multiplier", 1.0)
        require_plain(layer, "forward")
        require_plain(module, "forward")
        _require_cache(attention := module.attn)
        mlp = _mlp(getattr(layer, family.mlp), family, _norm(layer.post_attention_layernorm), ranks)

        (format, fused), rows = dense.matrix(module.qkv_proj), [module.q_size, module.kv_size, module.kv_size]
        qkv = _launch(format, [fused], rows, _norm(layer.input_layernorm), x_scale=x_scale)
        format, outward = dense.matrix(module.o_proj)
        output = _launch(format, [outward], [], scale=scale)

        (q_gain, k_gain, epsilon), (rope, interleaved) = _gains(module, ranks), _rotary(module)
        options = AttentionOptions(
            attention.impl.scale, attention.sliding_window, epsilon, interleaved, read_early=True
        )
        weights = q_gain, k_gain, attention.impl.sinks
        layers.append(Layer([qkv], attention.num_kv_heads, attention.head_size, options, weights, output, mlp))
        caches.append(attention)
        rotaries.append(rope)
        x_scale = scale
    return Plan(layers, caches, rotaries, getattr(body, "embedding_multiplier", 1.0), x_scale, _norm(body.norm))
