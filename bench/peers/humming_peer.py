"""Humming's indexed GEMMs and its activation kernel, called as vLLM calls them, with weights repacked at load."""

import dataclasses
import functools
import importlib
import json
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import glue_kernels
from .fetch import HUMMING
from .method import Shape
from .problem import FP8_BLOCK, MX_BLOCK, Layers, Matrices, Workload
from .sorting import assignments

_INDEXED = json.dumps({"gemm_type": "indexed"})
_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # vLLM's


@functools.cache
def _module(name: str) -> Any:
    HUMMING.make_importable()
    return importlib.import_module(f"humming.{name}")


@dataclass(frozen=True)
class Variant:
    tokens: int  # the batch for which Humming's rules choose the kernel
    overlap: bool = False  # programmatic dependent launch, which its rules leave off on Hopper

    def __str__(self) -> str:
        return f"as for {self.tokens} tokens" + (", overlapped" if self.overlap else "")


def defaults(shape: Shape, format: str, tokens: int) -> list[Variant]:
    """Its own choice, overlapped in the small batches where that pays."""
    return [Variant(tokens, overlap=tokens <= 16)]


def variants(shape: Shape, format: str, tokens: int) -> list[Variant]:
    """Its own choice comes first."""
    batches = dict.fromkeys([tokens, max(tokens // 2, 1), 2 * tokens])
    return [Variant(batch, overlap) for overlap in (False, True) for batch in batches]


@dataclass(frozen=True)
class _Repacked:
    config: Any
    tensors: dict[str, Tensor]


def _repack(matrices: Matrices, format: str, fp8_input: bool) -> _Repacked:
    types, schema = _module("dtypes"), _module("schema")
    assert matrices.scales is not None
    tensors = {"weight": matrices.weights.view(torch.int32), "weight_scale": matrices.scales}
    if format == "fp8":
        blocks = {"weight_scale_group_size": FP8_BLOCK, "weight_scale_group_size_n": FP8_BLOCK}
        weights = schema.HummingWeightSchema(
            b_dtype=types.float8e4m3, bs_dtype=types.float32, weight_scale_type="block", **blocks
        )
    else:
        tensors["weight_scale"] = matrices.scales.view(torch.float8_e8m0fnu)
        weights = schema.HummingWeightSchema(
            b_dtype=types.float4e2m1, bs_dtype=types.float8e8m0, weight_scale_group_size=MX_BLOCK
        )
    if matrices.bias is not None:
        tensors["bias"] = matrices.bias.bfloat16()
    group = FP8_BLOCK if format == "fp8" else 0  # 0 is a scale for each token
    inputs = schema.HummingInputSchema(a_dtype=types.float8e4m3, input_scale_group_size=group) if fp8_input else None
    experts, rows, row_bytes = matrices.weights.shape
    columns = row_bytes if format == "fp8" else 2 * row_bytes
    settings = {"has_bias": "bias" in tensors, "torch_dtype": torch.bfloat16, "device": matrices.weights.device}
    repack = _module("transform").prepare_and_transform_humming_tensors
    return _Repacked(*repack(tensors, rows, columns, weights, inputs, experts, **_PADDING, **settings))


_REPACKED: weakref.WeakKeyDictionary[Layers, dict[bool, list[list[_Repacked]]]] = weakref.WeakKeyDictionary()


def _repacked_copies(layers: Layers, fp8_input: bool) -> list[list[_Repacked]]:
    """Gate/up and down, for each copy of the layer."""
    known = _REPACKED.setdefault(layers, {})
    if fp8_input not in known:
        both = [_repack(matrices, layers.format, fp8_input) for matrices in vars(layers.copies[0]).values()]
        known[fp8_input] = [
            [dataclasses.replace(one, tensors={name: t.clone() for name, t in one.tensors.items()}) for one in both]
            for _ in layers.copies
        ]
    return known[fp8_input]


def _activation(layers: Layers) -> dict[str, str]:
    """An expression of gate `a` and up `b`, with fast arithmetic as in vLLM."""
    rule, gate, up = layers.activation, "a", "b"
    if rule.limit:
        gate, up = f"fminf(a, {rule.limit:f}f)", f"fminf(fmaxf(b, -{rule.limit:f}f), {rule.limit:f}f)"
    return {
        "activation_type": "binary_interleaved" if layers.format == "mxfp4" else "binary_split",
        "activation_impl": f"__fdividef({gate}, 1.f + __expf(-{rule.alpha:f}f * {gate})) * ({up} + {rule.beta:f}f)",
    }


class Pipeline:
    """With BF16 activations."""

    fp8_input = False

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._copies = _repacked_copies(workload.layers, self.fp8_input)
        self._activation = _activation(workload.layers)
        shape, x = workload.layers.shape, workload.x[0]
        pairs = workload.tokens * shape.top_k
        self._results = x.new_empty((pairs, 2 * shape.intermediate)), x.new_empty((pairs, shape.hidden))
        self._outputs = [torch.empty_like(x) for _ in range(workload.calls)]
        self._locks = x.new_zeros(_module("ops").get_stream_k_locks_numel(x.device), dtype=torch.int32)
        self._assignments = functools.cache(functools.partial(assignments, workload))

    def _tuning(self, gemm: int, variant: Variant) -> dict[str, Any]:
        pairs = variant.tokens * self._workload.layers.shape.top_k
        chosen = _module("tune").get_heuristics_config(self._copies[0][gemm].config, pairs, gemm_type="indexed")
        return {**chosen, "use_pdl": variant.overlap}

    def compile(self, variants: Iterable[Variant]) -> None:
        """Side by side, which Humming does for a table of kernels by batch size."""
        for gemm, repacked in enumerate(self._copies[0]):
            table = [[row, row + 1, self._tuning(gemm, variant)] for row, variant in enumerate(variants)]
            prepare = _module("kernel.humming").HummingKernel.prepare_kernels
            prepare(repacked.config.to_str(), _INDEXED, json.dumps(table))

    def _gemm(self, gemm: int, x: Tensor, variant: Variant, index: int, **activation: str) -> Tensor:
        forward, repacked = _module("forward"), self._copies[self._workload.copy_of(index)][gemm]
        x, group_scales, token_scales = forward.may_process_input(
            repacked.config, x, use_pdl=variant.overlap, **activation
        )
        tuning = self._tuning(gemm, variant)
        pairs, experts, padded = self._assignments(tuning["block_shape"][0])[index]
        forward.humming_forward(
            repacked.config,
            x,
            **repacked.tensors,
            outputs=self._results[gemm],
            input_scale=token_scales if group_scales is None else group_scales,
            sorted_ids=pairs,
            expert_ids=experts,
            num_tokens_padded=padded,
            locks=self._locks,
            top_k=len(self._results[gemm]) // len(x),
            valid_shape_m=len(self._results[gemm]),
            compute_config=_INDEXED,
            tuning_config=json.dumps(tuning),
        )
        return self._results[gemm]

    def run(self, first: Variant, second: Variant, index: int) -> Tensor:
        weights, y = self._workload.weights[index], self._outputs[index]
        gate_up = self._gemm(0, self._workload.x[index], first, index)
        slots = self._gemm(1, gate_up, second, index, **self._activation)
        glue_kernels.sum_slots(slots.view(*weights.shape, -1), y, weights)
        return y


class Fp8InputPipeline(Pipeline):
    """Quantises the activations to FP8, and multiplies in FP8."""

    fp8_input = True
