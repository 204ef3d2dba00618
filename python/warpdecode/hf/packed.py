"""A transformers experts module whose weights are held in one of the library's formats."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import abi, ops
from .._operands import Matrices, Operands, split_gate_up
from .._views import FLOATS
from ..modules import Experts, Projection
from ..options import ExpertsOptions
from . import mixins, stock
from .experts import (
    LACKS_ACTIVATION,
    implementation_obstacle,
    inward_name,
    is_interleaved,
    matrices_of,
    options_of,
    unknown_parts,
)

_PROJECTIONS = ("gate", "up", "down")


class Packing(NamedTuple):
    format: str
    group_size: int
    weight_on_input: bool
    replaced: tuple[tuple[str, torch.dtype, bool], ...]  # each parameter's name, dtype and requires_grad


class PackedExperts(mixins.Mixin, Experts):
    """`gate`, `up` and `down` take the place of the host's parameters. Its activation is still read on each call."""

    packing: Packing

    def packed_operands(self) -> Operands | str:
        if stock.changed_method(self) is not None:
            return "the experts have a forward that is not transformers' own"
        if others := unknown_parts(self, ["act_fn", *_PROJECTIONS]):
            return f"the experts also use {others[0]}"
        options = options_of(self, self.packing.format, self.packing.group_size, self.packing.weight_on_input)
        return implementation_obstacle(self) or (Operands(self.tensors(), options) if options else LACKS_ACTIVATION)

    def _operands(self) -> Operands:
        operands = self.packed_operands()
        if isinstance(operands, str):
            raise abi.UnsupportedError(
                f"{mixins.host_class(self).__name__} in {self.packing.format} cannot run: {operands}; "
                "warpdecode.restore(model) gives it back to transformers"
            )
        return operands

    @property
    def encoded_options(self) -> str:  # type: ignore[override]
        return self._operands().options

    def extra_repr(self) -> str:
        return f"format={self.packing.format}"

    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:  # type: ignore[override]
        if not isinstance(self, PackedExperts):  # a wrapper kept this method from before `unpack`
            routing = () if top_k_index is None else (top_k_index, top_k_weights)
            return self.__class__.forward(self, hidden_states, *routing)
        if top_k_index is None:  # Llama 4's block hands every expert its own weighted copy of the tokens
            count = self.up.weights.shape[0]
            top_k_index = torch.arange(count, device=hidden_states.device)
            top_k_index = top_k_index.repeat_interleave(hidden_states.shape[0] // count)[:, None]
            top_k_weights = torch.ones_like(top_k_index, dtype=torch.float32)
        return ops.experts(hidden_states, top_k_index, top_k_weights, *self._operands())

    def host_tensors(self) -> dict[str, Tensor]:
        """The parameters that these weights stand for, in BF16, by the host's names and in its layout."""
        plain = Experts(self.gate, self.up, self.down, format=self.packing.format, group_size=self.packing.group_size)

        def fuse(gate: Tensor, up: Tensor) -> Tensor:
            return torch.stack([gate, up], 2 if is_interleaved(self) else 1).flatten(1, 2)

        up, down = plain.dense(self.up), plain.dense(self.down)
        weights = {inward_name(self): up if self.gate is None else fuse(plain.dense(self.gate), up), "down_proj": down}
        tensors = {name: part.mT if getattr(self, "is_transposed", False) else part for name, part in weights.items()}
        if self.up.bias is not None and self.down.bias is not None:
            bias = self.up.bias if self.gate is None else fuse(self.gate.bias, self.up.bias)  # type: ignore[arg-type]
            tensors |= {f"{inward_name(self)}_bias": bias, "down_proj_bias": self.down.bias}
        return tensors

    def _requantize(self, given: dict[str, Tensor]) -> None:
        tensors = self.host_tensors()
        for name, tensor in given.items():
            if tensor.shape != tensors[name].shape:
                raise abi.InvalidArgumentError(
                    f"{name} has shape {list(tensor.shape)}, not {list(tensors[name].shape)}"
                )
            tensors[name] = tensor.detach().to(tensors[name].device)
        names = (inward_name(self), "down_proj")
        up, down = (matrices_of(self, tensors[name], None, tensors.get(f"{name}_bias")) for name in names)
        gate, up = (Matrices(None), up) if self.gate is None else split_gate_up(up, is_interleaved(self))
        parts = [
            None if part.weights is None else Projection(part.weights, bias=part.bias) for part in (gate, up, down)
        ]
        dense = Experts(*parts, weight_on_input=self.packing.weight_on_input)  # type: ignore[arg-type]
        new = dense.quantized(self.packing.format, self.packing.group_size)
        for part, name in zip(_PROJECTIONS, (names[0], *names), strict=True):
            old = getattr(self, part)
            if name not in given and old is not None and new.options.format == self.packing.format:
                old.bias = getattr(new, part).bias
                setattr(new, part, old)  # quantising twice may round twice
        pack(self, new)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """An empty tensor for each that a stock model has, which then refuses the dict even with `strict=False`."""
        destination.update({prefix + name: torch.empty(0, 0) for name, _, _ in self.packing.replaced})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Takes a stock model's weights too, and drops nothing that was meant for these experts."""
        given = {name: state_dict.pop(prefix + name, None) for name, _, _ in self.packing.replaced}
        own = dict(self.named_buffers(prefix.removesuffix(".")))
        for key, tensor in state_dict.items():
            if key.startswith(prefix) and (key not in own or tensor.dtype != own[key].dtype):
                raise abi.UnsupportedError(f"{key} has no place in experts that are held in {self.packing.format}")
        if weights := {name: tensor for name, tensor in given.items() if tensor is not None and tensor.numel()}:
            self._requantize(weights)
            state_dict.update(self.named_buffers(prefix.removesuffix(".")))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def is_stored_as(experts: Experts, target: ExpertsOptions) -> bool:
    options = experts.options
    same_groups = "int4" not in target.format or target.group_size in (0, options.group_size or 128)
    return options.format == target.format and same_groups


def pack(module: Any, experts: Experts) -> None:
    """Has `module` hold the tensors of `experts`, and drop its own."""
    if isinstance(module, PackedExperts):
        replaced = module.packing.replaced
    else:
        replaced = tuple(
            (name, part.dtype, part.requires_grad) for name, part in module.named_parameters(recurse=False)
        )
        for name, _, _ in replaced:
            delattr(module, name)
        module.register_buffer("expert_map", None)
        mixins.mix_in(module, PackedExperts)
    options = experts.options
    group_size = (options.group_size or 128) if "int4" in options.format else 0
    module.packing = Packing(options.format, group_size, options.weight_on_input, replaced)
    for name in _PROJECTIONS:
        projection = getattr(experts, name)
        setattr(module, name, projection)
        if projection is not None and projection.global_scales is not None:
            # Files hold the reciprocal. This moves a scale by one FP32 step at most, to one that they give back.
            projection.global_scales = projection.global_scales.reciprocal().reciprocal()


def can_unpack(module: PackedExperts) -> bool:
    """Not where transformers itself held the experts quantised."""
    return all(dtype in FLOATS and not name.endswith("scale_inv") for name, dtype, _ in module.packing.replaced)


def unpack(module: PackedExperts, dtype: torch.dtype) -> None:
    tensors, replaced = module.host_tensors(), module.packing.replaced
    for name in (*_PROJECTIONS, "expert_map", "packing"):
        delattr(module, name)
    mixins.mix_out(module)
    for name, _, requires_grad in replaced:
        module.register_parameter(name, nn.Parameter(tensors[name].to(dtype), requires_grad))
