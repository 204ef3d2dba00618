"""The library, through its C ABI, as an engine calls it."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import warpdecode
from warpdecode import abi

from .problem import Layers, Matrices, Scope, Workload
from .timing import Call, Entry

_PACKED = "bf16-packed"
_MOST_DECODE_TOKENS = 64

Planes = dict[str, Tensor]  # of one projection, by their names in the C ABI
Weights = list[tuple[Planes, Planes]]  # gate/up and down, for each copy of the layer

# The names of each plane's strides, from one expert and from one row to the next.
_STRIDES = {
    "weights": ("expert_stride", "row_stride"),
    "scales": ("scale_expert_stride", "scale_row_stride"),
    "bias": ("bias_expert_stride", "bias_stride"),
    "exceptions": ("exception_expert_stride", "exception_row_stride"),
}


def _planes(source: Matrices | warpdecode.Projection) -> Planes:
    found = {name: getattr(source, name, None) for name in (*_STRIDES, "exception_list")}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


_PACKED_COPIES: weakref.WeakKeyDictionary[Layers, Weights] = weakref.WeakKeyDictionary()


def _packed(layers: Layers) -> Weights:
    """The same BF16 weights, packed without loss."""
    if layers not in _PACKED_COPIES:
        gate_up, down = (_planes(warpdecode.quantize(one.weights, _PACKED)) for one in vars(layers.copies[0]).values())
        _PACKED_COPIES[layers] = [
            ({name: t.clone() for name, t in gate_up.items()}, {name: t.clone() for name, t in down.items()})
            for _ in layers.copies
        ]
    return _PACKED_COPIES[layers]


def _projection(planes: Planes) -> Any:
    struct = abi.Projection(bias_dtype=abi.DType.F32, **{name: tensor.data_ptr() for name, tensor in planes.items()})
    for name, tensor in planes.items():
        for axis, stride in enumerate(_STRIDES.get(name, ())):
            setattr(struct, stride, tensor.stride(axis) * tensor.itemsize)
    if "exception_list" in planes:
        struct.exception_list_bytes = planes["exception_list"].nbytes
    return ctypes.pointer(struct)


def _experts(layers: Layers, format: str, gate_up: Planes, down: Planes) -> abi.Experts:
    halves = {name: layers.gate_and_up(tensor) for name, tensor in gate_up.items() if name in _STRIDES}
    gate, up = (gate_up | {name: both[half] for name, both in halves.items()} for half in (0, 1))
    return abi.Experts(
        num_experts=layers.shape.experts,
        hidden=layers.shape.hidden,
        intermediate=layers.shape.intermediate,
        format=abi.format_id(format),
        alpha=layers.activation.alpha,
        beta=layers.activation.beta,
        limit=layers.activation.limit or 0,
        gate=_projection(gate),
        up=_projection(up),
        down=_projection(down),
    )


def _call(workload: Workload, format: str, weights: Weights, **settings: Any) -> Call:
    layers, top_k = workload.layers, workload.layers.shape.top_k
    blocks = [abi.Block(experts=ctypes.pointer(_experts(layers, format, *copy))) for copy in weights]
    tensors = {"x": workload.x, "ids": workload.ids, "routing_weights": workload.weights}
    if workload.scope is not Scope.EXPERTS:
        tensors = {"x": workload.x} | ({"logits": workload.logits} if workload.scope is Scope.TOP_K else {})
        for copy, block in enumerate(blocks):
            router = abi.Router(num_experts=layers.shape.experts, hidden=layers.shape.hidden, renormalize=True)
            if workload.scope is Scope.BLOCK:
                router.weights = layers.routers[copy].data_ptr()
            block.router = ctypes.pointer(router)
    size = abi.workspace_bytes(blocks[0], workload.tokens, top_k)
    workspace = torch.empty(size, dtype=torch.uint8, device=layers.device)
    outputs = tensors["y"] = [torch.empty_like(x) for x in workload.x]

    def call(index: int) -> Tensor:
        context = abi.Context(workspace=workspace.data_ptr(), workspace_bytes=size, **settings)
        if workspace.is_cuda:
            context.device, context.stream = abi.Device.CUDA, torch.cuda.current_stream().cuda_stream
        pointers = {name: each[index].data_ptr() for name, each in tensors.items()}
        batch = abi.Batch(tokens=workload.tokens, top_k=top_k, logits_dtype=abi.DType.BF16, **pointers)
        abi.lib.wd_block_forward(context, blocks[workload.copy_of(index)], batch)
        return outputs[index]

    return call


def entries(workload: Workload) -> Iterator[Entry]:
    layers = workload.layers
    stored = [(_planes(layer.gate_up), _planes(layer.down)) for layer in layers.copies]
    yield Entry("warpdecode", _call(workload, layers.format, stored))
    if workload.tokens <= _MOST_DECODE_TOKENS:
        # Not the one to compare with: most peers' first kernels start only when the kernel before them has ended.
        yield Entry("warpdecode-overlap", _call(workload, layers.format, stored, overlap_launch=True))
        if layers.format != "mxfp4":  # 4 bits take the same kernels either way
            yield Entry("warpdecode-invariant", _call(workload, layers.format, stored, batch_invariant=True))
    if layers.format == "bf16":
        packed = _packed(layers)
        expert_bytes = sum(tensor.nbytes for planes in packed[0] for tensor in planes.values()) / layers.shape.experts
        share = expert_bytes / layers.expert_bytes
        yield Entry("warpdecode-packed", _call(workload, _PACKED, packed), bytes=share * workload.distinct_bytes())
