"""Reads a model's modules into the operands of a whole step. Every call of generate() reads them afresh."""

import itertools
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.finegrained_fp8 import FP8Linear

from ... import abi
from ..._operands import MaybeTensor
from ..._unfit import UnfitError, require
from ...options import Activation
from ...step.attention import HEAD_SIZES, ROTARY_MULTIPLE, AttentionOptions
from ...step.layers import Launch, Layer, Mlp, Moe, linear_options, router_launch
from ...step.linear import padded
from ...step.vectors import vectors
from .. import blocks
from ..dense import PackedLinear
from ..stock import is_plain_tensor


@dataclass(frozen=True)
class _Family:
    """Where a family's modeling file differs from the others."""

    prefix: str  # of its class names
    mlp: str = "mlp"
    has_windows: bool = False  # config.sliding_window masks every layer, or with `by_layer` those of that type
    by_layer: bool = False
    norms_heads: bool = False
    has_sinks: bool = False
    has_multipliers: bool = False


_FAMILIES = {
    "qwen3_moe": _Family("Qwen3Moe", has_windows=True, norms_heads=True),
    "qwen2_moe": _Family("Qwen2Moe", has_windows=True, by_layer=True),
    "gpt_oss": _Family("GptOss", has_windows=True, by_layer=True, has_sinks=True),
    "mixtral": _Family("Mixtral", has_windows=True),
    "granitemoe": _Family("GraniteMoe", mlp="block_sparse_moe", has_multipliers=True),
    "olmoe": _Family("Olmoe", norms_heads=True),
    "glm4_moe": _Family("Glm4Moe"),
    "minimax_m2": _Family("MiniMaxM2", norms_heads=True),
}
_FP8_FORMATS = {(): "fp8-tensor", (128, 128): "fp8"}


class Plan(NamedTuple):
    embedding: Tensor
    embedding_scale: float
    rotary: Any
    layers: list[Layer]
    head: Launch


class _Reader:
    def __init__(self, model: Any, family: _Family) -> None:
        self.config, self.family, self.device = model.config, family, model.device
        self.modeling = sys.modules[type(model).__module__]

    def part(self, owner: nn.Module, name: str, kind: str) -> Any:
        module = getattr(owner, name)
        wanted = getattr(self.modeling, self.family.prefix + kind, None)
        require(type(module) is wanted, f"{name} is a {type(module).__name__}")
        require(vars(module).get("config", self.config) is self.config, f"{name} has a config of its own")
        return module

    def tensor(self, tensor: Any, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        require(is_plain_tensor(tensor), "the weights are sharded, or wrapped by another library")
        require(tensor.device == self.device, "the model is on more than one device")
        require(tensor.dtype == dtype, "the model is not BF16")
        assert isinstance(tensor, Tensor)
        return tensor

    def norm(self, owner: nn.Module, name: str) -> tuple[Tensor, float]:
        module = self.part(owner, name, "RMSNorm")
        return vectors(self.tensor(module.weight), name, "K", self.device), module.variance_epsilon

    def matrix(self, module: Any) -> tuple[tuple[str, int], list[MaybeTensor]]:
        """Its format and group size, and its planes."""
        if type(module) is PackedLinear:
            self.tensor(module._weight_form)
            return (module.stored.format, module.stored.group_size), module.planes()
        require(type(module) in (nn.Linear, FP8Linear), f"a projection is a {type(module).__name__}")
        format, scales = "bf16", None
        if type(module) is FP8Linear and module.weight.itemsize == 1:
            format = _FP8_FORMATS.get(tuple(module.block_size or ()), "")
            require(format, "a projection is quantised in blocks that the library does not read")
            scales = torch.atleast_2d(module.weight_scale_inv)[None]
        weights = self.tensor(module.weight, torch.bfloat16 if scales is None else torch.float8_e4m3fn)
        is_readable = weights.is_contiguous() and weights.data_ptr() % 4 == 0 and weights.shape[1] % 8 == 0
        require(is_readable, "a projection's rows are not aligned")
        bias = None if module.bias is None else module.bias[None]
        return (format, 0), padded([weights[None], scales, None, None, bias])

    def launches(self, modules: Any, norm: tuple[MaybeTensor, float] = (None, 0.0), **options: Any) -> list[Launch]:
        found = []
        for (format, group_size), group in itertools.groupby(map(self.matrix, modules), key=lambda matrix: matrix[0]):
            matrices: list[Any] = [planes for _, planes in group]
            settings = linear_options(format, group_size, epsilon=norm[1], read_early=True, **options)
            rows = [planes[0].shape[1] for planes in matrices]
            found.append(Launch([*itertools.chain(*matrices)], settings, norm[0], rows))
        return found

    def window(self, index: int) -> int | None:
        slides = self.family.has_windows
        if self.family.by_layer:
            slides = self.config.layer_types[index] == "sliding_attention"
        return self.config.sliding_window if slides else None

    def attention(self, module: Any, index: int) -> tuple[AttentionOptions, tuple[Any, Any, Any]]:
        window = self.window(index)
        require(module.head_dim in HEAD_SIZES, f"the head size is {module.head_dim}, not 64 or 128")
        require(module.layer_idx == index, "the layers have been reordered")
        require(module.is_causal, "attention is not causal")
        require(not (module.training and module.attention_dropout), "attention has dropout")
        require(getattr(module, "sliding_window", window) == window, "a layer's window is not the config's")
        q_gain, k_gain, epsilon = None, None, 0.0
        if self.family.norms_heads or getattr(module, "use_qk_norm", False):
            (q_gain, epsilon), (k_gain, k_epsilon) = self.norm(module, "q_norm"), self.norm(module, "k_norm")
            require(epsilon == k_epsilon, "the norms of q and k have different epsilons")
        sinks = self.tensor(module.sinks) if self.family.has_sinks else None
        return AttentionOptions(module.scaling, window, epsilon), (q_gain, k_gain, sinks)

    def mlp(self, layer: nn.Module) -> Mlp | Moe:
        module, norm = getattr(layer, self.family.mlp), self.norm(layer, "post_attention_layernorm")
        if hasattr(module, "experts"):
            arguments = blocks.operands(module)
            if isinstance(arguments, str):
                raise UnfitError(arguments)
            return Moe(norm, router_launch(arguments, *norm), arguments)
        module = self.part(layer, self.family.mlp, "MLP")
        require(type(module.act_fn) in (nn.SiLU, SiLUActivation), "a dense MLP's activation is not SiLU")
        gate_up = self.launches((module.gate_proj, module.up_proj), norm, activation=Activation())
        require(len(gate_up) == 1, "a dense MLP's gate and up matrices differ in format")
        return Mlp(gate_up[0], self.launches([module.down_proj])[0])

    def layer(self, layer: Any, index: int, x_scale: float, scale: float) -> Layer:
        module = self.part(layer, "self_attn", "Attention")
        options, weights = self.attention(module, index)
        norm = self.norm(layer, "input_layernorm")
        qkv = self.launches((module.q_proj, module.k_proj, module.v_proj), norm, x_scale=x_scale)
        (output,) = self.launches([module.o_proj], scale=scale)
        kv_heads = qkv[-1].rows[-1] // module.head_dim
        return Layer(qkv, kv_heads, module.head_dim, options, weights, output, self.mlp(layer))

    def plan(self, model: Any) -> Plan:
        body = self.part(model, "model", "Model")
        embedding, rotary = body.embed_tokens, self.part(body, "rotary_emb", "RotaryEmbedding")
        require(type(embedding) is nn.Embedding and embedding.max_norm is None, "the embedding is not a plain table")
        require("dynamic" not in rotary.rope_type and rotary.rope_type != "longrope", "RoPE changes with the length")
        require(2 * rotary.inv_freq.numel() % ROTARY_MULTIPLE == 0, "RoPE's width is not a multiple of 16")
        require(len(body.layers) == self.config.num_hidden_layers > 0, "the config has another number of layers")
        require(getattr(self.config, "is_causal", True), "attention is not causal")
        require(getattr(self.config, "clip_qkv", None) is None, "q, k and v are clipped")
        multiplies = self.family.has_multipliers
        layers, x_scale = [], 1.0
        for index in range(len(body.layers)):
            layer = self.part(body.layers, str(index), "DecoderLayer")
            scale = layer.residual_multiplier if multiplies else 1.0
            layers.append(self.layer(layer, index, x_scale, scale))
            x_scale = scale
        logits_scale = 1 / self.config.logits_scaling if multiplies else 1.0
        (head,) = self.launches([model.lm_head], self.norm(body, "norm"), x_scale=x_scale, scale=logits_scale)
        return Plan(self.tensor(embedding.weight), body.embedding_multiplier if multiplies else 1, rotary, layers, head)


def read(model: Any) -> Plan | str:
    """The plan, or the reason for none."""
    family = _FAMILIES.get(model.config.get_text_config().model_type)
    if family is None:
        return "the library lacks this family's attention"
    if type(model).__name__ != f"{family.prefix}ForCausalLM":
        return f"the language model is wrapped in a {type(model).__name__}"
    try:
        return _Reader(model, family).plan(model)
    except (UnfitError, abi.InvalidArgumentError) as reason:
        return str(reason)
