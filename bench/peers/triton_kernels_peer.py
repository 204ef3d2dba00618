"""MXFP4 by the triton_kernels that vLLM's wheel vendors, with weights reordered as vLLM does it at load.

The activation is fused into the first GEMM. The routing tables are made once and not timed.
"""

import functools
import importlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .fetch import VLLM
from .method import Shape
from .problem import Layers, Matrices, Workload


@functools.cache
def _module(name: str) -> Any:
    VLLM.make_importable()
    return importlib.import_module(f"triton_kernels.{name}")


@dataclass(frozen=True)
class Variant:
    warps: int  # also fixes the tile's width, and the order of the scales
    split_k: int
    stages: int | None = None  # None leaves it to the library

    def __str__(self) -> str:
        return f"warps={self.warps} split_k={self.split_k} stages={self.stages or 'default'}"


def defaults(shape: Shape, format: str, tokens: int) -> list[Variant]:
    """vLLM's choice, and the narrower tile that mostly beats it."""
    return [Variant(8, 1), Variant(4, 1)]


def variants(shape: Shape, format: str, tokens: int) -> list[Variant]:
    """Splitting K helps only while there are too few tiles to fill the GPU."""
    splits = [Variant(4, 2), Variant(4, 4)] if tokens * shape.top_k <= 32 else []
    return [*defaults(shape, format, tokens), Variant(8, 1, 3), Variant(4, 1, 3), *splits]


def _reordered(matrices: Matrices, warps: int) -> tuple[Any, Any]:
    """The weights, and the precision settings that hold their scales."""
    tensor, layout = _module("tensor"), _module("tensor_details.layout")
    assert matrices.scales is not None
    scales = torch.nn.functional.pad(matrices.scales, (0, -matrices.scales.shape[-1] % 4))  # whole tiles of K
    code_layout, code_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=warps)
    codes = tensor.convert_layout(
        tensor.wrap_torch_tensor(matrices.weights.mT, tensor.FP4), code_layout, **code_options
    )
    scales = tensor.convert_layout(tensor.wrap_torch_tensor(scales.mT), scale_layout, **scale_options)
    return codes, _module("matmul_ogs").PrecisionConfig(weight_scale=scales)


_REORDERED: weakref.WeakKeyDictionary[Layers, dict[tuple[int, int], tuple[Any, Any]]] = weakref.WeakKeyDictionary()


def routing_of(ids: Tensor, weights: Tensor, experts: int) -> tuple[Any, Any, Any]:
    """The routing data, gather indices and scatter indices of host `ids`, on the device of `weights`."""
    routing, device = _module("routing"), weights.device
    order = ids.flatten().argsort(stable=True)
    by_expert, by_token = order.int().to(device), order.argsort().int().to(device)
    host = routing.compute_expt_data_torch(ids.flatten().bincount(minlength=experts).int(), experts, ids.numel())
    tables = routing.ExptData(
        host.hist.to(device),
        host.token_offs_raw.to(device),
        {block: table.to(device) for block, table in host.token_offs_pad.items()},
        {block: table.to(device) for block, table in host.block_pid_map.items()},
    )
    data = routing.RoutingData(weights.flatten()[by_expert], tables.hist, experts, ids.shape[1], tables)
    return data, routing.GatherIndx(by_expert, by_token), routing.ScatterIndx(by_token, by_expert)


class Pipeline:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        layers, ogs = workload.layers, _module("matmul_ogs")
        calls = zip(workload.host_ids, workload.weights, strict=True)
        self._routing = [routing_of(ids, weights, layers.shape.experts) for ids, weights in calls]
        swiglu = ogs.FnSpecs("swiglu", _module("swiglu").swiglu_fn, ("alpha", "limit"))
        self._activation = ogs.FusedActivation(swiglu, (layers.activation.alpha, layers.activation.limit), 2)
        # Every copy now, so that no reordering falls into a graph.
        if layers not in _REORDERED:
            _REORDERED[layers] = {
                (id(matrices), warps): _reordered(matrices, warps)
                for layer in layers.copies
                for matrices in (layer.gate_up, layer.down)
                for warps in (4, 8)
            }

    def _gemm(self, x: Tensor, matrices: Matrices, variant: Variant, routing: Any, **keywords: Any) -> Tensor:
        constraints = {"split_k": variant.split_k, "num_stages": variant.stages}
        _module("matmul_ogs_details.opt_flags").update_opt_flags_constraints(constraints)
        codes, precision = _REORDERED[self._workload.layers][id(matrices), variant.warps]
        y: Tensor = _module("matmul_ogs").matmul_ogs(
            x, codes, matrices.bias, routing, precision_config=precision, **keywords
        )
        return y

    def run(self, first: Variant, second: Variant, index: int) -> Tensor:
        layer, x = self._workload.layer(index), self._workload.x[index]
        routing, gather, scatter = self._routing[index]
        neurons = self._gemm(x, layer.gate_up, first, routing, gather_indx=gather, fused_activation=self._activation)
        return self._gemm(neurons, layer.down, second, routing, scatter_indx=scatter, gammas=routing.gate_scal)
