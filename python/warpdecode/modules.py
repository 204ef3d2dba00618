"""Experts, routers and whole blocks as torch modules. They read the tensors that they are given in place."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _forward, _pack, _structs, abi, ops
from .options import PACKED_BF16, Activation, ExpertsOptions, RoutingRule, decode_experts, decode_rule, encode


class _Weights(nn.Module):
    """Holds tensors as buffers, which CUDA graphs read in place. `.to()` moves them, but never casts them."""

    def __init__(self, **tensors: Tensor | None) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        def move(tensor: Tensor) -> Tensor:
            # Module casts leave integers alone.
            same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
            return fn(tensor.view(same_size)).view(tensor.dtype)

        return super()._apply(move, recurse)


class Projection(_Weights):
    """One matrix of every expert: BF16 `weights` [E,N,K], or packed codes [E,N,bytes] with their scales."""

    weights: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    global_scales: Tensor | None
    bias: Tensor | None
    exceptions: Tensor | None
    exception_list: Tensor | None

    def __init__(
        self,
        weights: Tensor,
        scales: Tensor | None = None,
        zero_points: Tensor | None = None,
        global_scales: Tensor | None = None,
        bias: Tensor | None = None,
        exceptions: Tensor | None = None,
        exception_list: Tensor | None = None,
    ) -> None:
        super().__init__(
            weights=weights,
            scales=scales,
            zero_points=zero_points,
            global_scales=global_scales,
            bias=bias,
            exceptions=exceptions,
            exception_list=exception_list,
        )

    @classmethod
    def from_tensors(cls, tensors: Sequence[Any]) -> "Projection":
        """The inverse of `tensors()`."""
        return cls(*tensors)

    def tensors(self) -> list[Tensor | None]:
        planes = [self.weights, self.scales, self.zero_points, self.global_scales, self.bias]
        return planes if self.exceptions is None else [*planes, self.exceptions, self.exception_list]


def quantize(weights: Tensor, format: str, group_size: int = 0) -> Projection:
    """Packs BF16 [E,N,K] weights on their own device. `group_size` is for INT4; 0 means 128."""
    if format == PACKED_BF16:
        return Projection.from_tensors(_pack.pack(weights, _pack.measure_packing(weights)))
    planes = ops.quantize(weights.detach(), encode(ExpertsOptions(format, group_size)))
    return Projection(planes[0], *(plane if plane.numel() else None for plane in planes[1:]))


def dequantize(projection: Projection, format: str, group_size: int = 0) -> Tensor:
    """The BF16 [E,N,K] weights that `projection` stands for."""
    return ops.dequantize(projection.tensors(), encode(ExpertsOptions(format, group_size)), False)


def _share(total: int, rank: int, world_size: int, multiple: int, what: str) -> slice:
    if not 0 <= rank < world_size:
        raise abi.InvalidArgumentError(f"rank is {rank}; it must be from 0 to {world_size - 1}")
    units = total // multiple
    if units < world_size:
        raise abi.InvalidArgumentError(f"world_size is {world_size}, but {total} {what} make {units} shards at most")
    return slice(units * rank // world_size * multiple, units * (rank + 1) // world_size * multiple)


class Experts(_Weights):
    """y[t] = sum over j of routing_weights[t,j] * expert[ids[t,j]](x[t]). Ids that name no expert are skipped.

    `gate` and `up` are [E,I,H] and `down` is [E,H,I]. The keywords are the fields of `ExpertsOptions`.
    """

    expert_map: Tensor | None

    def __init__(
        self,
        gate: Projection | Tensor | None,
        up: Projection | Tensor,
        down: Projection | Tensor,
        *,
        expert_map: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(expert_map=expert_map)
        self.gate = Projection(gate) if isinstance(gate, Tensor) else gate
        self.up = Projection(up) if isinstance(up, Tensor) else up
        self.down = Projection(down) if isinstance(down, Tensor) else down
        if isinstance(options.get("activation"), str):
            options["activation"] = Activation(options["activation"])
        self.encoded_options = encode(ExpertsOptions(**options))

    @classmethod
    def from_tensors(cls, tensors: Sequence[Any], options: ExpertsOptions) -> "Experts":
        """The inverse of `tensors()`."""
        up, down = (Projection(*_structs.planes_of(tensors, part)) for part in (_structs.UP, _structs.DOWN))
        gate = Projection(*_structs.planes_of(tensors, _structs.GATE)) if options.activation.gated else None
        return cls(gate, up, down, expert_map=tensors[_structs.EXPERT_MAP], **vars(options))

    @property
    def options(self) -> ExpertsOptions:
        return decode_experts(self.encoded_options)

    def tensors(self) -> list[Tensor | None]:
        up = self.up.tensors()
        gate = [None] * len(up) if self.gate is None else self.gate.tensors()
        return _structs.joined(gate, up, self.down.tensors(), self.expert_map)

    def forward(self, x: Tensor, ids: Tensor, routing_weights: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return ops.experts(x, ids, routing_weights, self.tensors(), self.encoded_options, out_dtype)

    def plan(self, tokens: int, top_k: int, shared: "Experts | None" = None) -> _forward.Plan:
        """The design, chunk and workspace that a call of that size gets."""
        beside = ([], "") if shared is None else (shared.tensors(), shared.encoded_options)
        return _forward.plan(self.up.weights.device, tokens, top_k, self.tensors(), self.encoded_options, *beside)

    def extra_repr(self) -> str:
        experts, intermediate = self.up.weights.shape[:2]
        return f"E={experts}, H={self.down.weights.shape[1]}, I={intermediate}, format={self.options.format}"

    def _rebuilt(
        self, change: Callable[[Projection, bool], Projection], expert_map: Tensor | None, **options: Any
    ) -> "Experts":
        gate = None if self.gate is None else change(self.gate, False)
        fields = vars(dataclasses.replace(self.options, **options))
        return Experts(gate, change(self.up, False), change(self.down, True), expert_map=expert_map, **fields)

    def with_kernel(self, kernel: str) -> "Experts":
        """The same tensors, run by `scalar`, `tile`, `grouped` or `auto`."""
        return self._rebuilt(lambda projection, _: projection, self.expert_map, kernel=kernel)

    def dense(self, projection: Projection) -> Tensor:
        """The BF16 [E,N,K] weights that `gate`, `up` or `down` stands for."""
        if self.options.format == "bf16" and projection.global_scales is None:
            return projection.weights.bfloat16()
        return ops.dequantize(projection.tensors(), self.encoded_options, projection is self.down)

    def gains_by_packing(self) -> bool:
        """Whether `bf16-packed` takes these sizes, and pays for every matrix."""
        if not all(_pack.takes_columns(part.weights.shape[1]) for part in (self.up, self.down)):
            return False
        parts = [part for part in (self.gate, self.up, self.down) if part is not None]
        return all(_pack.measure_packing(self.dense(part)).gains for part in parts)

    def quantized(self, format: str, group_size: int = 0) -> "Experts":
        """A copy in another format. Packed, FP16 and FP32 weights go through BF16.

        `bf16-packed` gives `bf16` unless the experts gain by packing.
        """
        if format == PACKED_BF16 and not self.gains_by_packing():
            format = "bf16"

        made = {}
        if format == "nvfp4" and self.gate is not None:  # other engines keep one global scale for gate and up
            fused = quantize(torch.cat([self.dense(self.gate), self.dense(self.up)], 1), format)
            assert fused.scales is not None and fused.global_scales is not None
            halves = zip((self.gate, self.up), fused.weights.chunk(2, 1), fused.scales.chunk(2, 1), strict=True)
            for old, codes, scales in halves:
                made[old] = Projection(codes.contiguous(), scales.contiguous(), None, fused.global_scales.clone())

        def convert(old: Projection, _: bool) -> Projection:
            new = made.get(old) or quantize(self.dense(old), format, group_size)
            new.bias = None if old.bias is None else old.bias.detach().clone()
            return new

        return self._rebuilt(convert, self.expert_map, format=format, group_size=group_size, shard_offset=0)

    def tensor_shard(self, rank: int, world_size: int) -> "Experts":
        """A view of this rank's neurons of every expert. The ranks' outputs sum to the whole."""
        options = self.options
        neurons = _share(self.up.weights.shape[1], rank, world_size, _structs.column_multiple(options), "neurons")
        start, stop = options.shard_offset + neurons.start, options.shard_offset + neurons.stop

        def cut(tensor: Tensor | None, axis: int, first: int, last: int) -> Tensor | None:
            return None if tensor is None else tensor.narrow(axis, first, last - first)

        def shard(whole: Projection, is_down: bool) -> Projection:
            span = _structs.scale_span(options, start, stop, is_down)
            base = _structs.scale_span(options, options.shard_offset, stop, is_down).start
            scales = cut(whole.scales, 2 if is_down else 1, span.start - base, span.stop - base)
            if not is_down:
                zeros = cut(whole.zero_points, 1, neurons.start // 8, neurons.stop // 8)
                bias = cut(whole.bias, 1, neurons.start, neurons.stop)
                exceptions = cut(whole.exceptions, 1, neurons.start, neurons.stop), whole.exception_list
                return Projection(whole.weights[:, neurons], scales, zeros, whole.global_scales, bias, *exceptions)
            bits, item_bits = _structs.code_bits(options), 8 * whole.weights.itemsize
            weights = whole.weights[:, :, neurons.start * bits // item_bits : neurons.stop * bits // item_bits]
            zeros = cut(whole.zero_points, 2, span.start - base, span.stop - base)
            bias = whole.bias if rank == 0 else None
            return Projection(weights, scales, zeros, whole.global_scales, bias, whole.exceptions, whole.exception_list)

        return self._rebuilt(shard, self.expert_map, shard_offset=start)

    def expert_shard(self, rank: int, world_size: int) -> "Experts":
        """A view of this rank's experts, which takes the whole layer's ids. The ranks' outputs sum to the whole."""
        count = self.up.weights.shape[0]
        kept = _share(count, rank, world_size, 1, "experts")
        ids = self.expert_map
        if ids is None:
            ids = torch.arange(count, dtype=torch.int32, device=self.up.weights.device)

        def shard(whole: Projection, _: bool) -> Projection:
            return Projection.from_tensors(_structs.expert_slice(whole.tensors(), kept))

        return self._rebuilt(shard, torch.where((ids >= kept.start) & (ids < kept.stop), ids - kept.start, -1))


class Router(_Weights):
    """Returns int64 ids and FP32 weights, both [T,k], best first. With `weights=None` it takes logits, not x.

    `weights` is [E,H] and the biases are FP32 [E]. The keywords are the fields of `RoutingRule`.
    """

    weights: Tensor | None
    logit_bias: Tensor | None
    selection_bias: Tensor | None

    def __init__(
        self,
        weights: Tensor | None,
        top_k: int,
        *,
        logit_bias: Tensor | None = None,
        selection_bias: Tensor | None = None,
        **rule: Any,
    ) -> None:
        super().__init__(weights=weights, logit_bias=logit_bias, selection_bias=selection_bias)
        self.encoded_rule = encode(RoutingRule(top_k, **rule))

    @property
    def rule(self) -> RoutingRule:
        return decode_rule(self.encoded_rule)

    def tensors(self) -> list[Tensor | None]:
        return [self.weights, self.logit_bias, self.selection_bias]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.route(x, self.tensors(), self.encoded_rule)


class Block(_Weights):
    """Router, routed experts and an optional shared expert, times sigmoid(x . shared_gate), in one call."""

    shared_gate: Tensor | None
    notices: tuple[str, ...] = ()  # from a checkpoint: what was widened or rounded, or is not as configured

    def __init__(
        self, router: Router | None, experts: Experts, shared: Experts | None = None, shared_gate: Tensor | None = None
    ) -> None:
        super().__init__(shared_gate=shared_gate)
        self.router = router
        self.experts = experts
        self.shared = shared

    def forward(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """`x` is [..., H]."""
        if self.router is None:
            raise abi.UnsupportedError("this family's routing must be supplied: call .experts(x, ids, routing_weights)")
        router = (self.router.tensors(), self.router.encoded_rule)
        routed = (self.experts.tensors(), self.experts.encoded_options)
        shared = ([], "") if self.shared is None else (self.shared.tensors(), self.shared.encoded_options)
        y, _, _ = ops.block(x.reshape(-1, x.shape[-1]), *router, *routed, *shared, self.shared_gate, out_dtype)
        return y.view(x.shape)
