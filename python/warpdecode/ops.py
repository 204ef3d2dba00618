"""The operators under `torch.ops.warpdecode`. The modules of `warpdecode.modules` are the convenient way to them."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from . import _convert, _forward, abi
from .options import decode_experts

_NO_BACKWARD = "warpdecode's operators have no backward pass; run them under torch.no_grad()"


def needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, run: Callable[[], Any], *_inputs: torch.Tensor) -> Any:
        result = run()
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> NoReturn:
        raise RuntimeError(_NO_BACKWARD)


def _autograd(operator: Any, *arguments: Any) -> Any:
    """torch.library.register_autograd overlooks the tensors of a list that also holds None, so it will not do."""

    def run() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    if not torch.is_grad_enabled():
        return run()
    items = (item for argument in arguments for item in (argument if isinstance(argument, list) else [argument]))
    inputs = [item for item in items if isinstance(item, torch.Tensor) and item.requires_grad]
    if inputs and operator._schema.is_mutable:
        raise RuntimeError(_NO_BACKWARD)
    return _NoBackward.apply(run, *inputs) if inputs else run()


def _on_one_device(operator: Any, fake: Callable[..., Any], *arguments: Any) -> Any:
    """One meta tensor sends a call here, where the result would be real memory that nothing has written."""
    device = None
    for declared, argument in zip(operator._schema.arguments, arguments, strict=False):
        for item in argument if isinstance(argument, list) else [argument]:
            if isinstance(item, torch.Tensor) and item.device != (device := device or item.device):
                raise abi.InvalidArgumentError(
                    f"{declared.name} is on {item.device}; it must be on {device}, like the input"
                )
    return fake(*arguments)


def _define(name: str, schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    qualified = f"warpdecode::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    operator: Callable[..., Any] = getattr(torch.ops.warpdecode, name).default
    torch.library.impl(qualified, ("cpu", "cuda"), implementation)
    torch.library.impl(qualified, "Autograd", functools.partial(_autograd, operator))
    torch.library.register_fake(qualified, lambda *arguments: _on_one_device(operator, fake, *arguments))
    return operator


experts: Callable[..., torch.Tensor] = _define(
    "experts",
    "(Tensor x, Tensor ids, Tensor routing_weights, Tensor?[] experts, str options, ScalarType? out_dtype=None)"
    " -> Tensor",
    _forward.experts,
    lambda x, ids, weights, tensors, options, out_dtype=None: _forward.empty_output(x, out_dtype),
)

experts_out: Callable[..., None] = _define(
    "experts_out",
    "(Tensor x, Tensor ids, Tensor routing_weights, Tensor?[] experts, str options, Tensor(a!) out) -> ()",
    _forward.experts_out,
    lambda *_: None,
)

route: Callable[..., tuple[torch.Tensor, torch.Tensor]] = _define(
    "route",
    "(Tensor x, Tensor?[] router, str rule) -> (Tensor ids, Tensor routing_weights)",
    _forward.route,
    lambda x, router, rule: _forward.empty_routing(x, rule),
)

block: Callable[..., tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = _define(
    "block",
    "(Tensor x, Tensor?[] router, str rule, Tensor?[] experts, str options, Tensor?[] shared, str shared_options,"
    " Tensor? shared_gate, ScalarType? out_dtype=None) -> (Tensor y, Tensor ids, Tensor routing_weights)",
    _forward.block,
    lambda x, router, rule, tensors, options, shared, shared_options, shared_gate, out_dtype=None: (
        _forward.empty_output(x, out_dtype),
        *_forward.empty_routing(x, rule),
    ),
)

quantize: Callable[..., list[torch.Tensor]] = _define(
    "quantize",
    "(Tensor weights, str options) -> Tensor[]",
    lambda weights, options: _convert.quantize(weights, decode_experts(options)),
    lambda weights, options: _convert.empty_planes(weights, decode_experts(options)),
)

dequantize: Callable[..., torch.Tensor] = _define(
    "dequantize",
    "(Tensor?[] projection, str options, bool is_down) -> Tensor",
    lambda planes, options, is_down: _convert.dequantize(planes, decode_experts(options), is_down),
    lambda planes, options, is_down: _convert.empty_dense(planes[0], decode_experts(options)),
)
