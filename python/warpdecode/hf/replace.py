"""`accelerate(model)`: as much of each MoE block as the library can take. `restore(model)` gives it all back."""

from typing import Any

import torch

from .. import abi
from ..checkpoint import BlockRules, Checkpoint
from ..modules import Experts
from ..options import PACKED_BF16, ExpertsOptions, decode_experts
from . import blocks, dense, packed, saving, step, stock
from .experts import NAME, host_operands, implementation_obstacle, runnable_operands
from .report import Entry, Report
from .sites import Site, describe, sites_of


def _sharded_entry(name: str, experts: Any, target: ExpertsOptions | None) -> Entry:
    """transformers routes and reduces, and hands each rank's own tensors to the hook."""
    if experts.down_proj.dtype in (torch.float16, torch.float32) or experts.is_transposed:
        return Entry(name, "nothing", reason="the weights are sharded, and are transposed or not BF16")
    return Entry(name, "experts", reason="the weights are sharded" + (", so they keep their format" if target else ""))


class _Accelerator:
    def __init__(self, model: Any, target: ExpertsOptions | None) -> None:
        self.model = model
        self.dtype = model.dtype
        self.target = target
        self.descriptions: dict[int, Checkpoint | str] = {}
        self.notes: set[str] = set()

    def rules(self, site: Site) -> BlockRules | str:
        if id(site.config) not in self.descriptions:
            try:
                self.descriptions[id(site.config)] = describe(site.config)
            except abi.Error as error:
                self.descriptions[id(site.config)] = str(error)
        description = self.descriptions[id(site.config)]
        if isinstance(description, str):
            return description
        if site.layer is None or site.layer not in description.moe_layers:
            return "the config does not describe this block"
        return description.rules(site.layer)

    def quantize(self, module: Any, target: ExpertsOptions, weight_on_input: bool) -> str | None:
        """Returns the reason why it cannot, if it cannot."""
        is_packed = isinstance(module, packed.PackedExperts)
        if not is_packed and (stock.has_own_forward(module) or stock.changed_method(module)):
            return "the experts have a forward that is not transformers' own, and may need their weights"
        operands = module.packed_operands() if is_packed else host_operands(module, weight_on_input)
        if isinstance(operands, str):
            return operands
        experts = Experts.from_tensors(operands.tensors, decode_experts(operands.options))
        dtype = experts.down.weights.dtype
        if dtype in (torch.float16, torch.float32):
            self.notes.add(f"the experts' weights were rounded from {dtype} to BF16")
        elif packed.is_stored_as(experts, target):
            return None
        elif dtype == torch.bfloat16 and target.format == PACKED_BF16 and not experts.gains_by_packing():
            return None  # they serve as they are, with no copy
        packed.pack(module, experts.quantized(target.format, target.group_size))
        return None

    def convert(self, site: Site) -> Entry:
        name, rules = site.block_name, self.rules(site)
        block, experts = self.model.get_submodule(name), self.model.get_submodule(site.name)
        blocks.unfuse(block)
        weight_on_input = not isinstance(rules, str) and rules.experts.weight_on_input
        has_interface = hasattr(experts, "is_concatenated")
        if not has_interface and (isinstance(rules, str) or stock.changed_method(experts)):
            return Entry(name, "nothing", reason=f"{type(experts).__name__} does not use transformers' interface")
        if has_interface and hasattr(getattr(experts, "down_proj", None), "to_local"):
            return _sharded_entry(name, experts, self.target)
        if weight_on_input and not has_interface:
            experts.is_transposed = True  # Llama 4's module declares no layout

        obstacle = self.quantize(experts, self.target, weight_on_input) if self.target else None
        operands = obstacle or runnable_operands(experts, weight_on_input)
        if isinstance(operands, str):
            return Entry(name, "nothing", reason=operands)
        format = decode_experts(operands.options).format
        reason = rules if isinstance(rules, str) else blocks.fuse(block, site, rules, self.dtype)
        if reason is None:
            return Entry(name, "block", format)
        reached = has_interface or isinstance(experts, packed.PackedExperts)
        return Entry(name, "experts", format, reason) if reached else Entry(name, "nothing", None, reason)


def _checked_model(model: Any) -> Any:
    if not hasattr(model, "set_experts_implementation"):
        raise abi.InvalidArgumentError(f"model is a {type(model).__name__}; it must be a transformers PreTrainedModel")
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model  # or PEFT's


def accelerate(
    model: Any, format: str | None = None, group_size: int = 0, *, dense_format: str | None = None
) -> Report:
    """Runs a transformers model's MoE blocks in the library, in place.

    With `format`, the routed experts are quantised to it, a layer at a time. `group_size` is for INT4.
    `bf16-packed` loses nothing, and leaves in `bf16` a layer that would not gain.
    """
    model = _checked_model(model)
    accelerator = _Accelerator(model, None if format is None else ExpertsOptions(format, group_size))
    dense_target, sites = dense.target(format, dense_format, group_size), sites_of(model)
    if foreign := next(filter(None, map(implementation_obstacle, model.modules())), None):
        return Report(tuple(Entry(site.block_name, "nothing", reason=foreign) for site in sites))
    previous = model.get_experts_implementation()
    if NAME not in previous.values():
        model.warpdecode_previous_implementation = previous
    model.set_experts_implementation(NAME)
    try:
        entries = tuple(accelerator.convert(site) for site in sites)
    finally:
        saving.follow_packing(model)
    if all(entry.replaced == "nothing" for entry in entries):
        model.set_experts_implementation(previous)
        return Report(entries)
    if dense_target:
        dense.convert(model, dense_target)
    return Report(entries, step.install(model), dense.formats(model), tuple(sorted(accelerator.notes)))


def restore(model: Any) -> None:
    """Undoes `accelerate`, in place. Quantised weights get the values that they stand for, in the model's dtype."""
    model = _checked_model(model)
    held = {name: module for name, module in model.named_modules() if isinstance(module, packed.PackedExperts)}
    for name, module in held.items():
        if not packed.can_unpack(module):
            raise abi.UnsupportedError(f"{name} cannot be restored: transformers had it in a format of its own")
    try:
        for module in held.values():
            packed.unpack(module, model.dtype)
    finally:
        saving.follow_packing(model)
    dense.unpack_all(model)
    step.remove(model)
    for module in model.modules():
        blocks.unfuse(module)
    model.__dict__.pop("warpdecode_report", None)
    previous = model.__dict__.pop("warpdecode_previous_implementation", None)
    if previous is not None and NAME in model.get_experts_implementation().values():
        model.set_experts_implementation(previous)
