"""The operators' implementations: check the batch, and launch."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from . import abi
from ._context import call
from ._structs import experts_struct, router_struct
from ._views import DTYPES, FLOATS, INTEGERS, checked, require_form, row_stride, view_of, views_of, with_dense_rows
from .options import decode_experts, decode_rule

Tensors = Sequence[torch.Tensor | None]
_CPU_CHUNK_TOKENS = 1024  # a larger workspace would go unused there


@dataclass(frozen=True)
class Plan:
    """How a call runs: the fields of wd_plan."""

    name: str
    shared_name: str | None
    unmet: str | None
    chunk_tokens: int
    workspace_bytes: int


def plan(
    on: torch.device, tokens: int, top_k: int, tensors: Tensors, options: str, shared: Tensors, shared_options: str
) -> Plan:
    block = abi.Block(experts=ctypes.pointer(experts_struct(views_of(tensors), options, on, "experts")))
    if shared:
        block.shared = ctypes.pointer(experts_struct(views_of(shared), shared_options, on, "shared"))
    found = abi.Plan()
    call(abi.lib.wd_plan_block, on, block, tokens, top_k, found, kernel=decode_experts(options).kernel)
    name, shared_name, unmet = (text and text.decode() for text in (found.name, found.shared_name, found.unmet))
    return Plan(name, shared_name, unmet, found.chunk_tokens, found.workspace_bytes)


def empty_output(x: torch.Tensor, out_dtype: torch.dtype | None) -> torch.Tensor:
    if out_dtype is not None and out_dtype not in FLOATS:
        raise abi.InvalidArgumentError(f"out_dtype is {out_dtype}; it must be {' or '.join(map(str, FLOATS))}")
    return x.new_empty(x.shape, dtype=out_dtype)


def empty_routing(x: torch.Tensor, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (x.shape[0], decode_rule(rule).top_k)
    return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=torch.float32)


def _launch(block: abi.Block, ids: torch.Tensor, kernel: str = "auto", **tensors: torch.Tensor) -> None:
    """Each keyword is a tensor of wd_batch."""
    tokens, top_k = ids.shape
    batch = abi.Batch(tokens=tokens, top_k=top_k)
    held = {name: with_dense_rows(tensor) for name, tensor in {"ids": ids, **tensors}.items()}  # alive for the call
    for name, tensor in held.items():
        setattr(batch, name, tensor.data_ptr())
        setattr(batch, f"{name}_stride", row_stride(tensor))
        setattr(batch, f"{name}_dtype", DTYPES[tensor.dtype])
    function, layer = (abi.lib.wd_block_forward, block) if block.experts else (abi.lib.wd_route, block.router)
    size = abi.workspace_bytes(block, tokens if ids.is_cuda else min(tokens, _CPU_CHUNK_TOKENS), top_k)
    call(function, ids.device, layer, batch, kernel=kernel, workspace_bytes=size)


def _checked_router(x: torch.Tensor, router: Tensors, rule: str) -> abi.Router:
    require_form(x, "x", "TH", FLOATS, x.device)
    struct = router_struct(views_of(router), rule, x.device, x.shape[1])
    if struct.weights:
        require_form(x, "x", ("T", struct.hidden), FLOATS, x.device)
    return struct


def _checked_experts(x: torch.Tensor, tensors: Tensors, options: str, name: str = "experts") -> abi.Experts:
    struct = experts_struct(views_of(tensors), options, x.device, name)
    require_form(x, "x", ("T", struct.hidden), FLOATS, x.device)
    return struct


def experts_out(
    x: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor, tensors: Tensors, options: str, out: torch.Tensor
) -> None:
    struct, decoded = _checked_experts(x, tensors, options), decode_experts(options)
    require_form(ids, "ids", (x.shape[0], "k"), INTEGERS, x.device)
    require_form(routing_weights, "routing_weights", ids.shape, FLOATS, x.device)
    checked(view_of(out), "out", x.shape, FLOATS, x.device)
    if out.shape[0] > 1 and out.stride(0) < out.shape[1]:
        raise abi.InvalidArgumentError(f"out has strides {list(out.stride())}, so its rows overlap")
    routed = abi.Block(experts=ctypes.pointer(struct))
    _launch(routed, ids, decoded.kernel, x=x, routing_weights=routing_weights, y=out)


def experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    routing_weights: torch.Tensor,
    tensors: Tensors,
    options: str,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    y = empty_output(x, out_dtype)
    experts_out(x, ids, routing_weights, tensors, options, y)
    return y


def route(x: torch.Tensor, router: Tensors, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    struct = _checked_router(x, router, rule)
    ids, weights = empty_routing(x, rule)
    source = {"x" if struct.weights else "logits": x}
    _launch(abi.Block(router=ctypes.pointer(struct)), ids, "auto", routing_weights=weights, **source)
    return ids, weights


def _checked_block(
    x: torch.Tensor, router: abi.Router, routed: abi.Experts, shared: abi.Experts | None, gate: torch.Tensor | None
) -> abi.Block:
    block = abi.Block(router=ctypes.pointer(router), experts=ctypes.pointer(routed))
    if shared is not None:
        block.shared = ctypes.pointer(shared)
    if gate is not None:
        view = checked(view_of(gate), "shared_gate", (routed.hidden,), FLOATS, x.device)
        block.shared_gate, block.shared_gate_dtype = view.address, DTYPES[view.dtype]
    return block


def block(
    x: torch.Tensor,
    router: Tensors,
    rule: str,
    tensors: Tensors,
    options: str,
    shared: Tensors,
    shared_options: str,
    shared_gate: torch.Tensor | None,
    out_dtype: torch.dtype | None = None,
    logits: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`logits`, which the operator does not offer, take the place of the router's matmul."""
    routing = _checked_router(logits if logits is not None and router[0] is None else x, router, rule)
    if logits is not None:
        require_form(logits, "logits", (x.shape[0], routing.num_experts), FLOATS, x.device)
    elif not routing.weights:
        raise abi.InvalidArgumentError("router.weights is missing")
    struct = _checked_block(
        x,
        routing,
        _checked_experts(x, tensors, options),
        _checked_experts(x, shared, shared_options, "shared") if shared else None,
        shared_gate,
    )
    y = empty_output(x, out_dtype)
    ids, weights = empty_routing(x, rule)
    given = {} if logits is None else {"logits": logits}
    _launch(struct, ids, decode_experts(options).kernel, x=x, routing_weights=weights, y=y, **given)
    return y, ids, weights
