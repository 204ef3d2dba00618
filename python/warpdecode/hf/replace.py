"""`accelerate(model)`: as much of each MoE block as the library can take, and an account of the rest."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from .. import abi
from ..checkpoint import BlockRules, Checkpoint
from ..modules import Experts
from ..options import PACKED_BF16, ExpertsOptions, decode_experts
from . import blocks, packed, step
from .experts import NAME, host_operands, runnable_operands
from .step import Path, dense


@dataclass(frozen=True)
class Entry:
    """`replaced` is the whole `block`, its `experts` alone, or `nothing`. `reason` says why it is not the block."""

    name: str
    replaced: Literal["block", "experts", "nothing"]
    format: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Report:
    """`step` is how generate() decodes. `dense_formats` are those of layers outside the blocks, BF16 aside."""

    entries: tuple[Entry, ...]
    step: Path | None = None
    dense_formats: tuple[str, ...] = ()

    def __str__(self) -> str:
        groups = defaultdict(list)
        for entry in self.entries:
            groups[entry.replaced, entry.format, entry.reason].append(entry.name)
        verbs = {"block": "replaced whole", "experts": "replaced the experts of", "nothing": "left"}
        lines = []
        for (replaced, format, reason), names in groups.items():
            span = names[0] if len(names) == 1 else f"{len(names)} blocks, {names[0]} to {names[-1]}"
            details = (f" ({format})" if format else "") + (f": {reason}" if reason else "")
            lines.append(f"warpdecode {verbs[replaced]} {span}{details}")
        if self.dense_formats:
            lines.append(f"warpdecode holds dense layers in {' and '.join(self.dense_formats)}")
        lines += [str(self.step)] if self.step else []
        return "\n".join(lines) or "warpdecode found no MoE blocks"


def _describe(model: Any) -> Checkpoint | str:
    config = json.loads(model.config.to_json_string(use_diff=False))
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)  # the tensors in memory say what the format is
    try:
        return Checkpoint(config_json=json.dumps(config))
    except abi.Error as error:
        return str(error)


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
        self.description = _describe(model)
        self.verdicts: dict[tuple[type, blocks.Plan], blocks.Plan | str] = {}

    def rules(self, name: str) -> BlockRules | str:
        if isinstance(self.description, str):
            return self.description
        layer = packed.layer_of(name)
        if layer is None or layer not in self.description.moe_layers:
            return "the config does not describe this block"
        return self.description.rules(layer)

    def quantize(self, name: str, target: ExpertsOptions, weight_on_input: bool) -> str | None:
        experts = self.model.get_submodule(name)
        if not isinstance(experts, Experts):
            operands = host_operands(experts, weight_on_input)
            if isinstance(operands, str):
                return operands
            experts = Experts.from_tensors(operands.tensors, decode_experts(operands.options))
            packs_bf16 = target.format == PACKED_BF16 and experts.down.weights.dtype == torch.bfloat16
            if packs_bf16 and not experts.gains_by_packing():
                return None  # the host's own module serves, with no copy
        elif experts.options.format == target.format and target.group_size in (0, experts.options.group_size):
            return None
        packed.install(self.model, name, experts.quantized(target.format, target.group_size))
        return None

    def plan(self, block: nn.Module, rules: BlockRules | str) -> blocks.Plan | str:
        plan = rules if isinstance(rules, str) else blocks.plan_for(block, rules, self.dtype)
        if isinstance(plan, str):
            return plan
        key = (type(block), plan)
        if key not in self.verdicts:
            self.verdicts[key] = blocks.verified(block, plan, self.dtype)
        return self.verdicts[key]

    def convert(self, name: str) -> Entry:
        block_name = name.rpartition(".")[0]
        rules = self.rules(name)
        weight_on_input = not isinstance(rules, str) and rules.experts.weight_on_input
        experts: Any = self.model.get_submodule(name)
        takes_routing = isinstance(experts, Experts) or hasattr(experts, "is_concatenated")
        if weight_on_input and not takes_routing:
            experts.is_transposed = True  # Llama 4's module declares no layout
        elif not takes_routing:
            return Entry(block_name, "nothing", reason="the experts module does not use transformers' interface")
        elif hasattr(getattr(experts, "down_proj", None), "to_local"):
            return _sharded_entry(block_name, experts, self.target)
        del experts

        obstacle = self.quantize(name, self.target, weight_on_input) if self.target else None
        operands = obstacle or runnable_operands(self.model.get_submodule(name), weight_on_input)
        if isinstance(operands, str):
            return Entry(block_name, "nothing", reason=operands)
        format = decode_experts(operands.options).format
        block = self.model.get_submodule(block_name)
        plan = self.plan(block, rules)
        if isinstance(plan, str):
            reached = takes_routing or isinstance(self.model.get_submodule(name), Experts)
            return Entry(block_name, "experts", format, plan) if reached else Entry(block_name, "nothing", None, plan)
        blocks.fuse(block, plan)
        return Entry(block_name, "block", format)


def accelerate(
    model: Any, format: str | None = None, group_size: int = 0, *, dense_format: str | None = None
) -> Report:
    """Runs a transformers model's MoE blocks in the library, in place.

    With `format`, the routed experts are quantised to it, a layer at a time. `group_size` is for INT4.
    `bf16-packed` loses nothing, and leaves in `bf16` a layer that would not gain.
    """
    if not hasattr(model, "set_experts_implementation"):
        raise abi.InvalidArgumentError(f"model is a {type(model).__name__}; it must be a transformers PreTrainedModel")
    accelerator = _Accelerator(model, None if format is None else ExpertsOptions(format, group_size))
    dense_target = dense.target(format, dense_format, group_size)
    previous = model.get_experts_implementation()
    model.set_experts_implementation(NAME)
    try:
        report = Report(tuple(accelerator.convert(name) for name in packed.experts_modules(model)))
    finally:
        if any(isinstance(module, Experts) for module in model.modules()):
            model.hf_quantizer = packed.PackedQuantizer(packed.PackedConfig())
    if all(entry.replaced == "nothing" for entry in report.entries):
        model.set_experts_implementation(previous)
        return report
    if dense_target:
        dense.convert(model, dense_target)
    return Report(report.entries, step.install(model), dense.formats(model))
