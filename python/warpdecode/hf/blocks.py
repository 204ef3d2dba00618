"""Whole MoE blocks in one call. A block keeps its modules and its class's code, which serves prefill and training."""

import dataclasses
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._operands import Matrices, MaybeTensor, flatten, size_obstacle
from .._views import DTYPES
from ..checkpoint import BlockRules
from ..options import encode, max_tokens
from .experts import is_packed, is_plain_tensor, runnable_operands

_ROUTER_NAMES = ("gate", "router")
_SHARED_NAMES = ("shared_expert", "shared_experts")
_SHARED_GATE = "shared_expert_gate"
_CHECK_TOKENS = 7
_CHECK_TOLERANCE = 0.03


@dataclass(frozen=True)
class Plan:
    """Where a block keeps its parts, and their encoded options."""

    router: str
    rule: str
    shared: str | None
    shared_options: str
    # Such a host runs every expert on every token, so it is never the faster way.
    weight_on_input: bool
    returns_pair: bool = False


def _is_plain_linear(module: Any) -> bool:
    """Not an adapter, a shard or a quantised layer, and with no hook that would be skipped."""
    plain = type(module) is nn.Linear and is_plain_tensor(module.weight)
    return plain and module.weight.dtype == torch.bfloat16 and not _is_hooked(module)


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks) or bool(module._forward_pre_hooks)


def _shared_tensors(shared: nn.Module) -> list[MaybeTensor] | None:
    gate, up, down = [getattr(shared, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    if _is_hooked(shared) or not all(_is_plain_linear(part) for part in (gate or up, up, down)):
        return None

    def matrices(linear: Any) -> Matrices:
        if linear is None:
            return Matrices(None)
        return Matrices(linear.weight[None], None, None if linear.bias is None else linear.bias[None])

    parts = matrices(gate), matrices(up), matrices(down)
    assert parts[1].weights is not None
    return None if size_obstacle(*parts[1].weights.shape) else flatten(*parts)


def _router_tensors(block: nn.Module, router: nn.Module) -> list[MaybeTensor]:
    selection_bias = getattr(router, "e_score_correction_bias", getattr(block, "e_score_correction_bias", None))
    biases = (getattr(router, "bias", None), selection_bias)
    return [router.weight, *[None if bias is None else bias.float() for bias in biases]]  # type: ignore[list-item]


def _arguments(block: nn.Module, plan: Plan) -> tuple[Any, ...] | str:
    """The block operator's arguments after x, or the reason for none. Read on each call, as modules can be swapped."""
    router, experts = getattr(block, plan.router), block.get_submodule("experts")
    if _is_hooked(router) or _is_hooked(experts):
        return "a hook watches the router or the experts"
    if router._modules or not is_plain_tensor(getattr(router, "weight", None)):
        return "the router is not one plain matrix"
    if router.weight.is_meta:
        return "the router is offloaded"
    routed = runnable_operands(experts, plan.weight_on_input)
    if isinstance(routed, str):
        return routed
    shared = [] if plan.shared is None else _shared_tensors(getattr(block, plan.shared))
    gate = getattr(block, _SHARED_GATE, None)
    if shared is None or not (gate is None or (_is_plain_linear(gate) and gate.bias is None)):
        return "the shared expert is not made of plain BF16 linear layers"
    gate_weights = None if gate is None else gate.weight[0]
    return _router_tensors(block, router), plan.rule, *routed, shared, plan.shared_options, gate_weights


def _run(hidden_states: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    y, _, _ = ops.block(hidden_states.reshape(-1, hidden_states.shape[-1]), *arguments)
    return y.view(hidden_states.shape)


class FusedBlock(nn.Module):
    """Mixed in ahead of a block's own class."""

    experts: nn.Module
    warpdecode_plan: Plan

    def _is_prefill(self, hidden_states: Tensor) -> bool:
        tokens = hidden_states.numel() // hidden_states.shape[-1]
        return not self.warpdecode_plan.weight_on_input and tokens > max_tokens(is_packed(self.experts))

    def _host_must_run(self, hidden_states: Tensor, arguments: tuple[Any, ...]) -> bool:
        router, _, experts, _, shared, _, shared_gate = arguments
        return (
            ops.needs_gradients(hidden_states, *router, *experts, *shared, shared_gate)
            or (self.training and getattr(self, "jitter_noise", 0) > 0)
            or (self.warpdecode_plan.returns_pair and _is_hooked(self))
        )

    def forward(self, hidden_states: Tensor) -> Any:
        arguments = "prefill" if self._is_prefill(hidden_states) else _arguments(self, self.warpdecode_plan)
        if isinstance(arguments, str) or self._host_must_run(hidden_states, arguments):
            return super().forward(hidden_states)
        y = _run(hidden_states, arguments)
        # The second of a pair is for hooks that record the routing, and there are none.
        return (y, None) if self.warpdecode_plan.returns_pair else y


@functools.cache
def _fused_class(host: Any) -> type[nn.Module]:
    return type(f"Warpdecode{host.__name__}", (FusedBlock, host), {})


def plan_for(block: nn.Module, rules: BlockRules, dtype: torch.dtype) -> Plan | str:
    if rules.routing is None:
        return "the library does not have this family's router"
    if len(inspect.signature(block.forward).parameters) != 1:
        return "the block takes more than the hidden states"
    children = {name for name, child in block.named_children() if not isinstance(child, nn.Identity)}
    router = next((name for name in _ROUTER_NAMES if name in children), None)
    shared = next((name for name in _SHARED_NAMES if name in children and rules.shared is not None), None)
    if router is None:
        return "the block has no router of its own"
    if others := children - {"experts", router, shared, _SHARED_GATE}:
        return f"the block also holds {', '.join(sorted(others))}"
    shared_options = "" if rules.shared is None else encode(dataclasses.replace(rules.shared, format="bf16"))
    routing = rules.routing
    if routing.logit_dtype == "bf16":  # such a family rounds its logits to the model's dtype, whatever that is
        routing = dataclasses.replace(routing, logit_dtype=DTYPES[dtype].name.lower())
    plan = Plan(router, encode(routing), shared, shared_options, rules.experts.weight_on_input)
    arguments = _arguments(block, plan)
    return arguments if isinstance(arguments, str) else plan


@torch.no_grad()
def verified(block: nn.Module, plan: Plan, dtype: torch.dtype) -> Plan | str:
    """Compares with the block's own code, which may differ from its family's in another release or a custom model."""
    weight = getattr(block, plan.router).weight
    x = torch.randn(1, _CHECK_TOKENS, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    x = x.to(weight.device, dtype)
    arguments = _arguments(block, plan)
    assert not isinstance(arguments, str)
    host_forward = super(FusedBlock, block).forward if isinstance(block, FusedBlock) else block.forward
    training, block.training = block.training, False
    try:
        output = host_forward(x)
    finally:
        block.training = training
    returns_pair = isinstance(output, tuple)
    expected = (output[0] if returns_pair else output).reshape(x.shape).float()
    errors = (_run(x, arguments) - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    # The median, because a near-tie may send one token to other experts.
    if not errors.median() <= _CHECK_TOLERANCE:
        return "the block's own code gives another answer than its family's rule"
    return dataclasses.replace(plan, returns_pair=returns_pair)


def fuse(block: Any, plan: Plan) -> None:
    if not isinstance(block, FusedBlock):
        block.__class__ = _fused_class(block.__class__)
    block.warpdecode_plan = plan
    if hasattr(block, "_old_forward"):  # a device map's hook holds the former class's method
        block._old_forward = type(block).forward.__get__(block)
