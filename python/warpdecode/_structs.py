"""Checked C structs for a layer's weights. A format's shapes come from the library, and are not repeated here."""

import ctypes
import functools
from collections.abc import Sequence
from typing import TypeVar

import torch

from . import abi
from ._views import DTYPES, FLOATS, View, checked
from .options import PACKED_BF16, ExpertsOptions, decode_experts, decode_rule

# An operator takes experts as one list: these five for gate, then for up, then for down, and then the expert map.
# Packed BF16 goes on with these two for each of the three.
PLANES = ("weights", "scales", "zero_points", "global_scales", "bias")
EXCEPTION_PLANES = ("exceptions", "exception_list")
GATE, UP, DOWN = (slice(start, start + len(PLANES)) for start in range(0, 3 * len(PLANES), len(PLANES)))
EXPERT_MAP = DOWN.stop

Views = Sequence[View | None]
_Plane = TypeVar("_Plane")

CACHED_LAYERS = 1024
_BYTES = (torch.uint8, torch.int8)


def planes_of(tensors: Sequence[_Plane], part: slice) -> list[_Plane]:
    """One projection out of an operator's list: its planes, and then any exception planes."""
    start = EXPERT_MAP + 1 + part.start // len(PLANES) * len(EXCEPTION_PLANES)
    return [*tensors[part], *tensors[start : start + len(EXCEPTION_PLANES)]]


def joined(gate: Sequence[_Plane], up: Sequence[_Plane], down: Sequence[_Plane], expert_map: _Plane) -> list[_Plane]:
    """The inverse of `planes_of`."""
    count = len(PLANES)
    return [*gate[:count], *up[:count], *down[:count], expert_map, *gate[count:], *up[count:], *down[count:]]


def expert_slice(planes: Sequence[torch.Tensor | None], experts: slice) -> list[torch.Tensor | None]:
    """The exception list stays whole, since the records point into it."""
    sliced = len(PLANES) + 1
    return [*(None if plane is None else plane[experts] for plane in planes[:sliced]), *planes[sliced:]]


def column_multiple(options: ExpertsOptions) -> int:
    return abi.PACKED_STEP if options.format == PACKED_BF16 else 8


def matrices_of(options: ExpertsOptions, experts: int, rows: int, columns: int, is_down: bool = False) -> abi.Matrices:
    return abi.Matrices(
        num_experts=experts,
        rows=rows,
        columns=columns,
        format=abi.format_id(options.format),
        group_size=options.group_size,
        is_down=is_down,
    )


@functools.cache
def code_bits(options: ExpertsOptions) -> int:
    columns = column_multiple(options)
    return int(abi.layout(matrices_of(options, 1, 1, columns)).weight_row_bytes) * 8 // columns


def scale_span(options: ExpertsOptions, start: int, stop: int, is_down: bool) -> slice:
    """The scale blocks that hold neurons [start, stop): columns of down's scales, or rows of gate's and up's."""
    step = column_multiple(options)

    def blocks_before(neuron: int) -> int:
        if is_down:
            return int(abi.layout(matrices_of(options, 1, 1, neuron)).scale_columns)
        return int(abi.layout(matrices_of(options, 1, neuron, step)).scale_rows)

    return slice(blocks_before(start + (step if is_down else 1)) - 1, blocks_before(stop))


def _code_dtypes(options: ExpertsOptions) -> tuple[torch.dtype, ...]:
    four, eight = (*_BYTES, torch.int32, torch.float4_e2m1fn_x2), (torch.uint8, torch.float8_e4m3fn)
    return {4: four, 8: eight, 12: (torch.uint8,)}.get(code_bits(options), (torch.bfloat16,))


def _add_scales(
    struct: abi.Projection, planes: Views, name: str, matrices: abi.Matrices, options: ExpertsOptions, on: torch.device
) -> None:
    layout = abi.layout(matrices)
    grid = [matrices.num_experts, layout.scale_rows, layout.scale_columns]
    if offset := options.shard_offset:
        neurons = matrices.columns if matrices.is_down else matrices.rows
        span = scale_span(options, offset, offset + neurons, matrices.is_down)
        grid[2 if matrices.is_down else 1] = span.stop - span.start

    dtypes = (*FLOATS, torch.uint8, torch.float8_e8m0fnu, torch.float8_e4m3fn)
    scales = checked(planes[1], f"{name}.scales", grid, dtypes, on)
    struct.scales = scales.address
    struct.scale_expert_stride, struct.scale_row_stride = scales.byte_stride(0), scales.byte_stride(1)
    plain_bytes = abi.DType.E4M3 if layout.scale_dtype == abi.DType.E4M3 else abi.DType.E8M0
    struct.scale_dtype = DTYPES.get(scales.dtype, plain_bytes)
    if layout.zero_point_bytes:
        shape = (grid[0], layout.zero_point_rows, grid[2])
        zeros = checked(planes[2], f"{name}.zero_points", shape, (torch.int32,), on)
        struct.zero_points = zeros.address
        struct.zero_expert_stride, struct.zero_row_stride = zeros.byte_stride(0), zeros.byte_stride(1)


def _add_exceptions(struct: abi.Projection, planes: Views, name: str, matrices: abi.Matrices, on: torch.device) -> None:
    records, listed = planes[len(PLANES) :] or (None, None)
    shape = (matrices.num_experts, matrices.rows)
    records = checked(records, f"{name}.exceptions", shape, (torch.int64,), on, dense_rows=False)
    struct.exceptions = records.address
    struct.exception_expert_stride, struct.exception_row_stride = records.byte_stride(0), records.byte_stride(1)
    if listed:
        checked(listed, f"{name}.exception_list", ("entries",), (torch.int32,), on)
        struct.exception_list, struct.exception_list_bytes = listed.address, listed.shape[0] * listed.dtype.itemsize


def projection_struct(
    planes: Views, name: str, matrices: abi.Matrices, options: ExpertsOptions, on: torch.device
) -> abi.Projection:
    experts, rows, layout = matrices.num_experts, matrices.rows, abi.layout(matrices)
    item_bytes = planes[0].dtype.itemsize if planes[0] else 1
    shape = (experts, rows, layout.weight_row_bytes // item_bytes)
    weights = checked(planes[0], f"{name}.weights", shape, _code_dtypes(options), on)
    struct = abi.Projection(weights=weights.address, shard_offset=options.shard_offset)
    struct.expert_stride, struct.row_stride = weights.byte_stride(0), weights.byte_stride(1)

    for index, present in ((1, layout.scale_bytes), (2, layout.zero_point_bytes)):
        if planes[index] and not present:
            raise abi.InvalidArgumentError(f"{name}.{PLANES[index]} is given, but {options.format} has none")
    if layout.scale_bytes:
        _add_scales(struct, planes, name, matrices, options, on)
    if layout.exception_bytes:
        _add_exceptions(struct, planes, name, matrices, on)
    elif any(planes[len(PLANES) :]):
        raise abi.InvalidArgumentError(f"{name}.exceptions is given, but {options.format} has none")
    if planes[3]:
        scales = checked(planes[3], f"{name}.global_scales", (experts,), (torch.float32,), on, dense_rows=False)
        struct.global_scales, struct.global_scale_stride = scales.address, scales.byte_stride(0)
    if planes[4]:
        bias = checked(planes[4], f"{name}.bias", (experts, rows), FLOATS, on, dense_rows=False)
        struct.bias, struct.bias_dtype = bias.address, DTYPES[bias.dtype]
        struct.bias_expert_stride, struct.bias_stride = bias.byte_stride(0), bias.byte_stride(1)
    return struct


def _experts_shape(views: Views, name: str, options: ExpertsOptions, on: torch.device) -> tuple[int, int, int]:
    count = EXPERT_MAP + 1 + (3 * len(EXCEPTION_PLANES) if options.format == PACKED_BF16 else 0)
    if len(views) != count:
        raise abi.InvalidArgumentError(f"{name} has {len(views)} tensors; in {options.format} it must have {count}")
    dtypes = _code_dtypes(options)
    up = checked(views[UP][0], f"{name}.up.weights", "EIH", dtypes, on)
    down = checked(views[DOWN][0], f"{name}.down.weights", "EHI", dtypes, on)
    if up.shape[1] % 8 or down.shape[1] % 8:
        raise abi.InvalidArgumentError(
            f"{name}.up.weights has {up.shape[1]} rows and {name}.down.weights {down.shape[1]}; "
            "both must be multiples of 8"
        )
    return up.shape[0], down.shape[1], up.shape[1]


@functools.lru_cache(CACHED_LAYERS)
def experts_struct(views: Views, encoded_options: str, on: torch.device, name: str = "experts") -> abi.Experts:
    options = decode_experts(encoded_options)
    count, hidden, intermediate = _experts_shape(views, name, options, on)
    inward = matrices_of(options, count, intermediate, hidden)
    outward = matrices_of(options, count, hidden, intermediate, is_down=True)
    activation = options.activation
    struct = abi.Experts(
        num_experts=count,
        hidden=hidden,
        intermediate=intermediate,
        format=inward.format,
        group_size=options.group_size,
        activation=abi.Activation[activation.kind.upper()],
        alpha=activation.alpha,
        beta=activation.beta,
        limit=activation.limit or 0,
        weight_on_input=options.weight_on_input,
        up=ctypes.pointer(projection_struct(planes_of(views, UP), f"{name}.up", inward, options, on)),
        down=ctypes.pointer(projection_struct(planes_of(views, DOWN), f"{name}.down", outward, options, on)),
    )
    if activation.gated:
        struct.gate = ctypes.pointer(projection_struct(planes_of(views, GATE), f"{name}.gate", inward, options, on))
    elif views[GATE][0]:
        raise abi.InvalidArgumentError(f"{name}.gate is given, but {activation.kind} has no gate")
    if views[EXPERT_MAP]:
        id_map = checked(views[EXPERT_MAP], f"{name}.expert_map", ("ids",), (torch.int32,), on)
        struct.expert_map, struct.expert_map_size = id_map.address, id_map.shape[0]
    return struct


@functools.lru_cache(CACHED_LAYERS)
def router_struct(views: Views, encoded_rule: str, on: torch.device, input_width: int) -> abi.Router:
    """`views` are the weights, the logit bias and the selection bias. With no weights, the input is logits."""
    rule = decode_rule(encoded_rule)
    weights, logit_bias, selection_bias = views
    struct = abi.Router(
        num_experts=input_width,
        logit_dtype=abi.DType[rule.logit_dtype.upper()],
        scoring=abi.Scoring[rule.scoring.upper()],
        renormalize=rule.renormalize,
        scale=rule.scale,
        num_groups=rule.num_groups,
        kept_groups=rule.kept_groups,
        group_score=abi.GroupScore[rule.group_score.upper()],
        jitter=rule.jitter,
    )
    if weights:
        checked(weights, "router.weights", "EH", FLOATS, on)
        struct.num_experts, struct.hidden = weights.shape
        struct.weights, struct.row_stride, struct.dtype = weights.address, weights.byte_stride(0), DTYPES[weights.dtype]
    elif logit_bias:
        raise abi.InvalidArgumentError("router.logit_bias is given, but router.weights is not")
    for field, bias in (("logit_bias", logit_bias), ("selection_bias", selection_bias)):
        if bias:
            address = checked(bias, f"router.{field}", (struct.num_experts,), (torch.float32,), on).address
            setattr(struct, field, address)
    return struct
