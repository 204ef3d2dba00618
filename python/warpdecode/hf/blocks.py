"""Whole MoE blocks in one call. A block keeps its modules and its class's code, which runs whenever they differ."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _structs, abi, ops
from .._operands import Matrices, MaybeTensor, flatten, size_obstacle, split_gate_up
from .._views import DTYPES, FLOATS
from ..checkpoint import BlockRules
from ..options import decode_experts, encode
from . import mixins, stock
from .dense import SHARED_NAMES, PackedLinear
from .experts import NAME, host_is_faster, implementation_of, is_packed, runnable_operands
from .sites import Site

Path = tuple[str, ...]

_ROUTER_WEIGHTS = ("gate.weight", "router.weight", "gate.wg.weight")
_SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")
_SHARED_GATE = "shared_expert_gate"
_OWN_SETTINGS = ("top_k", "num_experts")  # may differ from the config's: the plan takes them from the block
_CHECK_TOKENS = 7
_CHECK_TOLERANCE = 0.03


class Plan(NamedTuple):
    """What a block was when it was fused, where it keeps its tensors, and their encoded options."""

    snapshot: stock.Snapshot
    router: tuple[Path | None, ...]  # the weights, the logit bias and the selection bias
    router_dtype: torch.dtype
    rule: str
    shared: str | None
    shared_linears: tuple[str, ...]
    shared_options: str
    shared_gate: bool
    averages_shared: bool
    # Such a host runs every expert on every token, so it is never the faster way.
    weight_on_input: bool
    returns_pair: bool = False


def _is_readable(tensor: Any, device: torch.device, dtypes: tuple[torch.dtype, ...] = FLOATS) -> bool:
    plain = stock.is_plain_tensor(tensor) and tensor.device == device and tensor.dtype in dtypes
    return plain and tensor.is_contiguous()


def _shared_tensors(shared: nn.Module, names: tuple[str, ...], device: torch.device) -> list[MaybeTensor] | None:
    parts = []
    for name in names:
        weight, bias = getattr(shared, name).weight, getattr(shared, name).bias
        if not _is_readable(weight, device, (torch.bfloat16,)) or not (bias is None or _is_readable(bias, device)):
            return None
        if not torch.compiler.is_compiling() and weight.data_ptr() % 4:  # as a file that is mapped may leave it
            with torch.inference_mode(False):
                weight.data = weight.data.clone()
        parts.append(Matrices(weight[None], None, None if bias is None else bias[None]))
    if len(parts) == 2:
        inward = split_gate_up(parts[0], False) if names[0] == "gate_up_proj" else (Matrices(None), parts[0])
        parts = [*inward, parts[1]]
    assert parts[1].weights is not None
    return None if size_obstacle(*parts[1].weights.shape) else flatten(parts[0], parts[1], parts[2])


@torch.compiler.assume_constant_result
def _in_format(options: str, format: str, group_size: int) -> str:
    return encode(dataclasses.replace(decode_experts(options), format=format, group_size=group_size))


def _shared_operands(shared: nn.Module, plan: Plan, device: torch.device) -> tuple[list[MaybeTensor] | None, str]:
    """A checkpoint's quantised shared expert is read in place. If only a part of it is packed, that part is widened."""
    parts = [getattr(shared, name) for name in plan.shared_linears]
    stored = [(part.stored.format, part.stored.group_size) for part in parts if isinstance(part, PackedLinear)]
    if len(stored) != 3 or any(one != stored[0] for one in stored) or not all(part.runs_on(device) for part in parts):
        return _shared_tensors(shared, plan.shared_linears, device), plan.shared_options
    gate, up, down = [part.planes()[: len(_structs.PLANES)] for part in parts]
    return _structs.joined(gate, up, down, None), _in_format(plan.shared_options, *stored[0])


def _arguments(block: nn.Module, plan: Plan) -> tuple[Any, ...] | str:
    if changed := stock.difference(block, plan.snapshot):
        return changed
    experts: Any = block.experts
    if not stock.can_skip(experts):
        return "the experts have a hook, or a forward that is not transformers' own"
    if implementation_of(experts) not in (None, NAME) and not is_packed(experts):
        return "the model has another experts implementation"
    routed = runnable_operands(experts, plan.weight_on_input)
    if isinstance(routed, str):
        return routed

    stacked = next(tensor for tensor in routed.tensors if tensor is not None)
    device = stacked.device
    weights, *biases = [None if path is None else stock.find(block, path) for path in plan.router]
    if not _is_readable(weights, device, (plan.router_dtype,)):
        return "the router is not one plain matrix on the experts' device"
    if weights.shape[0] != stacked.shape[0]:  # type: ignore[union-attr]
        return "the router does not have one row for each expert"
    if not all(bias is None or _is_readable(bias, device) for bias in biases):
        return "the router's bias is not a plain tensor on the experts' device"
    router = [weights, *[None if bias is None else bias.float().flatten() for bias in biases]]

    shared, options = ([], "") if plan.shared is None else _shared_operands(getattr(block, plan.shared), plan, device)
    gate: Any = getattr(block, _SHARED_GATE) if plan.shared_gate else None
    if shared is None or not (gate is None or (_is_readable(gate.weight, device) and gate.bias is None)):
        return "the shared expert is not made of plain BF16 linear layers"
    gate_weights = None if gate is None else gate.weight[0]
    if plan.averages_shared:
        gate_weights = weights.new_zeros(weights.shape[1])  # type: ignore[union-attr]  # sigmoid(0) is 1/2
    return router, plan.rule, *routed, shared, options, gate_weights


def operands(block: nn.Module) -> tuple[Any, ...] | str:
    """The block operator's arguments after x, as the block is now, or the reason why its own code must run."""
    return (
        _arguments(block, block.warpdecode_plan)
        if isinstance(block, FusedBlock)
        else "an MoE block has not been replaced whole"
    )


def _run(hidden_states: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    y, _, _ = ops.block(hidden_states.reshape(-1, hidden_states.shape[-1]), *arguments)
    return y.view(hidden_states.shape)


class FusedBlock(mixins.Mixin):
    experts: nn.Module
    warpdecode_plan: Plan

    def _host_must_run(self, hidden_states: Tensor, arguments: tuple[Any, ...]) -> bool:
        router, _, experts, _, shared, _, shared_gate = arguments
        watched = self.warpdecode_plan.returns_pair and (stock.is_hooked(self) or stock.has_own_forward(self))
        return watched or ops.needs_gradients(hidden_states, *router, *experts, *shared, shared_gate)

    def forward(self, hidden_states: Tensor) -> Any:
        if not isinstance(self, FusedBlock):  # a wrapper kept this method from before `unfuse`
            return self.__class__.forward(self, hidden_states)
        hands_back = not self.warpdecode_plan.weight_on_input and host_is_faster(self.experts, hidden_states)
        arguments = "prefill on the CPU" if hands_back else _arguments(self, self.warpdecode_plan)
        if isinstance(arguments, str) or self._host_must_run(hidden_states, arguments):
            return super().forward(hidden_states)
        y = _run(hidden_states, arguments)
        # The second of a pair is for whoever records the routing, and nobody does.
        return (y, None) if self.warpdecode_plan.returns_pair else y


def _pristine(block: nn.Module, site: Site) -> nn.Module | None:
    """What transformers builds from the config now. The library knows the rule of that, and of nothing else."""
    kind = mixins.host_class(block)
    layer = {"layer_idx": site.layer} if "layer_idx" in inspect.signature(kind).parameters else {}
    try:
        with torch.device("meta"):
            return kind(site.config, **layer)
    except (TypeError, AttributeError, LookupError, ValueError):
        return None


def _snapshot(pristine: nn.Module, block: nn.Module) -> stock.Snapshot:
    for name, module in pristine.named_modules():
        own = stock.find(block, tuple(filter(None, name.split("."))))
        for key in _OWN_SETTINGS:
            if hasattr(module, key) and isinstance(getattr(own, key, None), int):
                setattr(module, key, getattr(own, key))
    return stock.snapshot(pristine, skip=("experts",))


def _plan_for(block: nn.Module, pristine: nn.Module, rules: BlockRules) -> Plan | str:
    assert rules.routing is not None
    tensors = {name for name in pristine.state_dict() if not name.startswith("experts.")}
    weights = next((name for name in _ROUTER_WEIGHTS if name in tensors), None)
    if weights is None:
        return "the block has no router of its own"
    selection_bias = next((name for name in tensors if name.rpartition(".")[2] in _SELECTION_BIASES), None)
    holder = weights.removesuffix(".weight")
    logit_bias = f"{holder}.bias" if "bias" in pristine.get_submodule(holder)._parameters else None
    shared = next((name for name in SHARED_NAMES if getattr(pristine, name, None) and rules.shared), None)
    others = {name.partition(".")[0] for name in tensors - {weights, logit_bias, selection_bias}}
    if others := others - {shared, _SHARED_GATE}:
        return f"the block also holds {', '.join(sorted(others))}"

    snapshot = _snapshot(pristine, block)
    router = tuple(None if name is None else tuple(name.split(".")) for name in (weights, logit_bias, selection_bias))
    dtype = getattr(stock.find(block, tuple(weights.split("."))), "dtype", None)
    routing = rules.routing
    if routing.scoring != "sparsemixer":  # which takes two whatever it is told
        routing = dataclasses.replace(
            routing, top_k=stock.find(pristine, (weights.partition(".")[0], "top_k")) or routing.top_k
        )
    if routing.logit_dtype == "bf16" and dtype in FLOATS:  # such a family rounds its logits to the router's dtype
        routing = dataclasses.replace(routing, logit_dtype=DTYPES[dtype].name.lower())
    linears = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
    return Plan(
        snapshot=snapshot,
        router=router,
        router_dtype=dtype if dtype in FLOATS else torch.bfloat16,
        rule=encode(routing),
        shared=shared,
        shared_linears=tuple(name for name in linears if f"{shared}.{name}.weight" in tensors),
        shared_options="" if rules.shared is None else encode(dataclasses.replace(rules.shared, format="bf16")),
        shared_gate=f"{_SHARED_GATE}.weight" in tensors,
        averages_shared=rules.averages_shared,
        weight_on_input=rules.experts.weight_on_input,
    )


@torch.no_grad()
def _verified(block: nn.Module, plan: Plan, dtype: torch.dtype) -> Plan | str:
    """Compares with the block's own code, which may differ from its family's in another release."""
    arguments = _arguments(block, plan)
    if isinstance(arguments, str):
        return arguments
    weights = arguments[0][0]
    x = torch.randn(1, _CHECK_TOKENS, weights.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    x = x.to(weights.device, dtype)
    try:
        found = _run(x, arguments)
    except abi.InvalidArgumentError as error:
        return str(error)
    output = mixins.host_class(block).forward(block, x)  # type: ignore[attr-defined]
    returns_pair = isinstance(output, tuple)
    expected = (output[0] if returns_pair else output).reshape(x.shape).float()
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    # The median, because a near-tie may send one token to other experts.
    if not errors.median() <= _CHECK_TOLERANCE:
        return "the block's own code gives another answer than its family's rule"
    return plan._replace(returns_pair=returns_pair)


def fuse(block: Any, site: Site, rules: BlockRules, dtype: torch.dtype) -> str | None:
    """Returns the reason why it cannot, if it cannot."""
    if rules.routing is None:
        return "the library does not have this family's router"
    if stock.has_own_forward(block) or stock.changed_method(block):
        return "the block has a forward that is not transformers' own"
    if len(inspect.signature(block.forward).parameters) != 1:
        return "the block takes more than the hidden states"
    pristine = _pristine(block, site)
    plan = "the block cannot be built from its config" if pristine is None else _plan_for(block, pristine, rules)
    if isinstance(plan, str):
        return plan
    modes = {module: module.training for module in block.modules()}
    block.eval()
    try:
        plan = _verified(block, plan, dtype)
    finally:
        for module, training in modes.items():
            module.training = training
    if isinstance(plan, str):
        return plan
    mixins.mix_in(block, FusedBlock)
    block.warpdecode_plan = plan
    return None


def unfuse(block: nn.Module) -> None:
    if isinstance(block, FusedBlock):
        del block.warpdecode_plan
        mixins.mix_out(block)
