"""Attention's projections, dense MLPs and the head of a transformers model, held in one of the library's formats."""

import json
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .. import _convert, _pack, ops
from .._operands import MaybeTensor, device_obstacle
from ..checkpoint import Checkpoint
from ..modules import Projection, quantize
from ..options import PACKED_BF16, ExpertsOptions, decode_experts, encode
from ..step import linear

# The library reads the matrix again for every 64 tokens. Beyond this it is faster to widen it for torch's GEMM.
_MOST_TOKENS = 256
_ATTENTION_NAMES = ("self_attn", "linear_attn")
SHARED_NAMES = ("shared_expert", "shared_experts", "shared_mlp")


def _widened(projection: Projection, encoded_options: str) -> Tensor:
    if torch.compiler.is_compiling():
        return ops.dequantize(projection.tensors(), encoded_options, False)[0]
    # A prefill is bound by Python, and torch's dispatcher would double this call's share.
    return _convert.dequantize(projection.tensors(), decode_experts(encoded_options), False)[0]


class PackedLinear(nn.Linear):
    """Becomes a plain nn.Linear again as soon as anything asks for `weight`, which may then be written or trained."""

    warpdecode_host = nn.Linear
    packed: Projection
    stored: ExpertsOptions
    _encoded: tuple[str, str]
    _weight_form: Tensor  # has no elements; follows the casts that the weight would get
    _trains: bool

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():
            return self.widened()
        self.unpack()
        return self.weight

    def planes(self) -> list[MaybeTensor]:
        weights, scales, zero_points, global_scales, _, *exceptions = self.packed.tensors()
        bias = None if self.bias is None else self.bias[None]
        return linear.padded([weights, scales, zero_points, global_scales, bias, *exceptions])

    def runs_on(self, device: torch.device) -> bool:
        return self._weight_form.dtype == torch.bfloat16 and self._weight_form.device == device

    def widened(self) -> Tensor:
        return _widened(self.packed, self._encoded[0]).to(self._weight_form.dtype)

    def unpack(self) -> None:
        with torch.inference_mode(False):
            weight = nn.Parameter(self.widened(), self._trains)
        del self.packed, self.stored, self._encoded, self._weight_form, self._trains
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self._parameters = {"weight": weight, **self._parameters}

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(self, PackedLinear):  # a wrapper kept this method from before `unpack`
            return nn.Linear.forward(self, x)
        fits = x.numel() <= _MOST_TOKENS * self.in_features and x.dtype == torch.bfloat16 and self.runs_on(x.device)
        if not fits or torch.is_autocast_enabled(x.device.type) or ops.needs_gradients(x, self.bias):
            return nn.functional.linear(x, self.widened(), self.bias)
        y, _ = linear.operator(x.reshape(-1, x.shape[-1]), self.planes(), self._encoded[1])
        return y.view(*x.shape[:-1], self.out_features)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.unpack()  # a state dict's tensors are the weights themselves, and may be written too
        nn.Linear._save_to_state_dict(self, destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self.unpack()
        nn.Linear._load_from_state_dict(self, state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.stored.format}"


def install(module: Any, projection: Projection, stored: ExpertsOptions) -> None:
    """Puts `projection` in the place of a plain linear layer's weight. Its bias and its hooks stay."""
    weight = module._parameters.pop("weight")
    module.__class__ = PackedLinear
    module.packed, module.stored, module._trains = projection.to(weight.device), stored, weight.requires_grad
    module._encoded = encode(stored), json.dumps({"format": stored.format, "group_size": stored.group_size})
    module.register_buffer("_weight_form", weight.new_empty(0), persistent=False)
    projection._non_persistent_buffers_set.update(projection._buffers)


def can_hold(module: Any) -> bool:
    """Whether a layer is a plain BF16 one that the library could run."""
    weight = module._parameters.get("weight")
    if type(module) is not nn.Linear or type(weight) is not nn.Parameter or "forward" in vars(module):
        return False
    return weight.dtype == torch.bfloat16 and not device_obstacle(weight.device.type) and weight.shape[1] % 8 == 0


def _is_dense(model: Any, name: str, module: nn.Module) -> bool:
    owner, leaf = f".{name}".split(".")[-2:]
    is_mlp = owner == "mlp" and leaf in ("gate_proj", "up_proj", "down_proj")
    return is_mlp or owner in _ATTENTION_NAMES or module is model.get_output_embeddings()


def _tied(model: nn.Module) -> set[int]:
    """The ids of parameters that a copy would part from their other uses."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {address for address, count in uses.items() if count > 1}


def target(format: str | None, dense_format: str | None, group_size: int) -> ExpertsOptions | None:
    """The experts' format reaches these layers by itself only if it loses nothing."""
    name = dense_format or (format if format == PACKED_BF16 else None)
    return None if name is None else ExpertsOptions(name, group_size if "int4" in name else 0)


@torch.no_grad()
def convert(model: Any, stored: ExpertsOptions) -> None:
    """A matrix at a time. Packing leaves those that are quantised already."""
    tied = _tied(model)
    for module in [module for name, module in model.named_modules() if _is_dense(model, name, module)]:
        if isinstance(module, PackedLinear) and module.stored != stored and stored.format != PACKED_BF16:
            module.unpack()
        if stored.format == "bf16" or not can_hold(module) or id(module.weight) in tied:
            continue
        weights = module.weight[None]
        if stored.format != PACKED_BF16:
            install(module, quantize(weights, stored.format, stored.group_size), stored)
        elif _pack.takes_columns(module.in_features) and (packing := _pack.measure_packing(weights)).gains:
            install(module, Projection.from_tensors(_pack.pack(weights, packing)), stored)


@torch.no_grad()
def keep_as_stored(model: Any, checkpoint: Checkpoint, widened: Collection[str]) -> list[str]:
    """Gives the layers that were `widened` for transformers' load their stored form back. Returns their names."""
    kept, tied = [], _tied(model)
    for name, module in list(model.named_modules()):
        is_shared = name.rpartition(".")[0].endswith(SHARED_NAMES)
        if name not in widened or not (is_shared or _is_dense(model, name, module)):
            continue
        found = checkpoint.load_projection(name) if can_hold(module) and id(module.weight) not in tied else None
        # transformers may have permuted or split what it loaded.
        if found and torch.equal(_widened(found[0].to(module.weight.device), encode(found[1])), module.weight):
            install(module, *found)
            kept.append(name)
    return kept


def tensors_to_save(model: nn.Module) -> dict[str, Tensor]:
    """The model's state dict, for reading only, which leaves these layers packed."""
    held = [(module, module.packed, module.stored) for module in model.modules() if isinstance(module, PackedLinear)]
    tensors: dict[str, Tensor] = model.state_dict()
    for module, projection, stored in held:
        install(module, projection, stored)
    return tensors


def formats(model: nn.Module) -> tuple[str, ...]:
    return tuple(sorted({module.stored.format for module in model.modules() if isinstance(module, PackedLinear)}))


def unpack_all(model: nn.Module) -> None:
    for module in list(model.modules()):
        if isinstance(module, PackedLinear):
            module.unpack()
