"""The library, through its C ABI, as an engine calls it."""

import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from warpdecode import abi

from .problem import Layer, Layers, Workload
from .timing import Call, Entry


def _projection(weights: Tensor, scales: Tensor | None, bias: Tensor | None) -> Any:
    def strides(tensor: Tensor) -> tuple[int, int]:
        return tensor.stride(0) * tensor.itemsize, tensor.stride(1) * tensor.itemsize

    struct = abi.Projection(weights=weights.data_ptr())
    struct.expert_stride, struct.row_stride = strides(weights)
    if scales is not None:
        struct.scales = scales.data_ptr()
        struct.scale_expert_stride, struct.scale_row_stride = strides(scales)
    if bias is not None:
        struct.bias, struct.bias_dtype = bias.data_ptr(), abi.DType.F32
        struct.bias_expert_stride, struct.bias_stride = strides(bias)
    return ctypes.pointer(struct)


def _experts(layers: Layers, layer: Layer) -> abi.Experts:
    halves = [(None, None) if fused is None else layers.gate_and_up(fused) for fused in vars(layer.gate_up).values()]
    gate, up = zip(*halves, strict=True)
    return abi.Experts(
        num_experts=layers.shape.experts,
        hidden=layers.shape.hidden,
        intermediate=layers.shape.intermediate,
        format=abi.format_id(layers.format),
        alpha=layers.activation.alpha,
        beta=layers.activation.beta,
        limit=layers.activation.limit or 0,
        gate=_projection(*gate),
        up=_projection(*up),
        down=_projection(layer.down.weights, layer.down.scales, layer.down.bias),
    )


def _call(workload: Workload, overlap_launch: bool) -> Call:
    layers, top_k = workload.layers, workload.layers.shape.top_k
    experts = [_experts(layers, layer) for layer in layers.copies]
    size = abi.workspace_bytes(abi.Block(experts=ctypes.pointer(experts[0])), workload.tokens, top_k)
    workspace = torch.empty(size, dtype=torch.uint8, device=layers.device)
    outputs = [torch.empty_like(x) for x in workload.x]

    def call(index: int) -> Tensor:
        context = abi.Context(workspace=workspace.data_ptr(), workspace_bytes=size, overlap_launch=overlap_launch)
        if workspace.is_cuda:
            context.device, context.stream = abi.Device.CUDA, torch.cuda.current_stream().cuda_stream
        tensors = {"x": workload.x, "ids": workload.ids, "routing_weights": workload.weights, "y": outputs}
        pointers = {name: each[index].data_ptr() for name, each in tensors.items()}
        batch = abi.Batch(tokens=workload.tokens, top_k=top_k, **pointers)
        abi.lib.wd_experts_forward(context, experts[workload.copy_of(index)], batch)
        return outputs[index]

    return call


def entries(workload: Workload) -> Iterator[Entry]:
    yield Entry("warpdecode", _call(workload, overlap_launch=False))
    # Not the one to compare with: the peers' first kernels start only when the kernel before them has ended.
    yield Entry("warpdecode-overlap", _call(workload, overlap_launch=True))
