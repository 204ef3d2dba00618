"""FlashInfer's CuTe-DSL MoE for Hopper, which is vLLM's default in BF16, with the tactics of FlashInfer's autotuner.

As in vLLM, the down GEMM writes a row for each (token, slot), and these are then summed in FP32. The kernels are
exported ahead of time, so only the machine that builds them needs CuTe DSL.
"""

import functools
import weakref

import numpy as np
import torch
from torch import Tensor

from . import glue_kernels
from .flashinfer_build import Tactic, kernel
from .method import Shape
from .problem import Layers, Workload
from .sorting import aligned, upload
from .sweep import Lineup


def lineups(shape: Shape, format: str, tokens: int) -> list[Lineup]:
    """One for each height of tile, which the two GEMMs and the sort share."""
    swizzles = (1, 8, 16) if tokens * shape.top_k >= 8 * shape.experts else (1,)
    return [
        (
            [Tactic("gate_up", m, n, swizzle=swizzle) for n in (64, 128, 192, 256) for swizzle in swizzles],
            [
                Tactic("down", m, n, cluster=cluster, along_m=along_m)
                for n in ((64, 128, 256) if m == 128 else (64, 128))
                for cluster in (1, 2)
                for along_m in ((False, True) if m == 128 and shape.intermediate <= 384 else (False,))
                if shape.hidden % (n * cluster) == 0 or cluster == 1
            ],
        )
        for m in (128, 64)
    ]


def build(shape: Shape, *tactics: Tactic) -> None:
    for tactic in tactics:
        kernel(tactic, shape.top_k)


def interleaved(gate_up: Tensor) -> Tensor:
    """32 up rows, then their 32 gate rows, and so on."""
    return gate_up.unflatten(1, (2, -1, 32)).flip(1).transpose(1, 2).flatten(1, 3)


def tile_tables(workload: Workload, m: int) -> list[list[Tensor]]:
    """For each call, what FlashInfer's sort gives.

    That is each tile's expert, the end of each tile's live rows, each row's (token, slot) pair, and the count of tiles.
    """
    tables = []
    for ids in workload.host_ids:
        pairs, experts = aligned(ids, m)
        ends = m * np.arange(len(experts)) + (pairs < ids.numel()).reshape(-1, m).sum(1)
        tables.append([upload(workload, table) for table in (experts, ends, pairs, [len(experts)])])
    return tables


_INTERLEAVED: weakref.WeakKeyDictionary[Layers, list[Tensor]] = weakref.WeakKeyDictionary()


class Pipeline:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        layers, shape, x = workload.layers, workload.layers.shape, workload.x[0]
        if layers not in _INTERLEAVED:
            _INTERLEAVED[layers] = [interleaved(layer.gate_up.weights) for layer in layers.copies]
        self._tables = functools.cache(functools.partial(tile_tables, workload))
        self._neurons = x.new_zeros((workload.tokens * shape.top_k + 128 * shape.experts, shape.intermediate))
        self._slots = x.new_empty((workload.tokens, shape.top_k, shape.hidden))
        self._outputs = [torch.empty_like(x) for _ in range(workload.calls)]

    def run(self, first: Tactic, second: Tactic, index: int) -> Tensor:
        workload, shape = self._workload, self._workload.layers.shape
        tables, weights = self._tables(first.m)[index], workload.weights[index]
        tokens, rows, stream = workload.tokens, len(tables[2]), torch.cuda.current_stream().cuda_stream

        gate_up = _INTERLEAVED[workload.layers][workload.copy_of(index)]
        pointers = (tensor.data_ptr() for tensor in (workload.x[index], gate_up, self._neurons, *tables))
        sizes = (tokens, rows, 2 * shape.intermediate, shape.hidden, shape.experts)
        kernel(first, shape.top_k)(*pointers, *sizes, stream)

        down = workload.layer(index).down.weights
        pointers = (tensor.data_ptr() for tensor in (self._neurons, down, self._slots, *tables, weights))
        sizes = (rows, shape.hidden, shape.intermediate, shape.experts, tokens)
        kernel(second, shape.top_k)(*pointers, *sizes, tokens * shape.top_k, stream)

        glue_kernels.sum_slots(self._slots, self._outputs[index], weights)
        return self._outputs[index]
