"""vLLM's Triton fused MoE: two launches of its kernel, each with the best tile of a sweep."""

import dataclasses
import functools
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from . import glue_kernels, vllm_source
from .method import Shape
from .problem import FP8_BLOCK, Matrices, Scope, Workload
from .sorting import assignments

_COMPUTE_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    tma: bool = True  # used only in FP8
    group: int = 1
    unsorted: bool = False  # vLLM's path for small batches: a block for each (token, slot)

    def config(self) -> dict[str, int]:
        sizes = {"BLOCK_SIZE_M": self.m, "BLOCK_SIZE_N": self.n, "BLOCK_SIZE_K": self.k, "GROUP_SIZE_M": self.group}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages, "USE_TMA": self.tma}

    def __str__(self) -> str:
        text = f"{self.m}x{self.n}x{self.k} warps={self.warps} stages={self.stages} group={self.group}"
        return text + ("" if self.tma else " no-tma") + (" unsorted" if self.unsorted else "")


# The tiles that vLLM's own tables choose most often on Hopper up to 64 tokens, and deeper and narrower ones.
_SWEEP = {
    "bf16": [
        Tile(16, 16, 256, 2, 4),
        Tile(16, 32, 64, 4, 4),
        Tile(16, 32, 128, 2, 6),
        Tile(16, 32, 128, 4, 5),
        Tile(16, 32, 256, 4, 4),
        Tile(16, 64, 64, 4, 3),
        Tile(16, 64, 64, 4, 5),
        Tile(16, 64, 128, 4, 3),
        Tile(16, 64, 128, 4, 5),
        Tile(16, 64, 256, 4, 3),
        Tile(16, 64, 256, 4, 5),
        Tile(16, 128, 64, 4, 3),
        Tile(16, 128, 128, 8, 3),
        Tile(32, 128, 128, 4, 4),
    ],
    "fp8": [
        Tile(8, 64, 128, 4, 4),
        Tile(8, 64, 128, 4, 8),
        Tile(8, 128, 128, 4, 4),
        Tile(16, 32, 128, 4, 5),
        Tile(16, 64, 128, 4, 3),
        Tile(16, 64, 128, 4, 6),
        Tile(16, 128, 128, 4, 3),
        Tile(16, 128, 128, 4, 5),
        Tile(32, 128, 128, 4, 3),
        Tile(8, 64, 128, 4, 4, tma=False),
        Tile(8, 64, 128, 4, 8, tma=False),
        Tile(16, 32, 128, 2, 8, tma=False),
        Tile(16, 32, 128, 4, 5, tma=False),
        Tile(16, 64, 128, 4, 5, tma=False),
        Tile(16, 128, 128, 4, 3, tma=False),
    ],
}
# For batches in which an expert has many tokens.
_LARGE_SWEEP = {
    "bf16": [
        Tile(32, 128, 128, 4, 3),
        Tile(64, 128, 64, 4, 4),
        Tile(64, 256, 64, 8, 4),
        Tile(128, 128, 64, 8, 4),
        Tile(128, 256, 64, 8, 3),
        Tile(128, 256, 64, 8, 4),
    ],
    "fp8": [
        Tile(16, 128, 128, 4, 3),
        Tile(32, 128, 128, 4, 3),
        Tile(64, 128, 128, 4, 3),
        Tile(64, 128, 128, 4, 4),
        Tile(128, 128, 128, 8, 3),
        Tile(128, 128, 128, 8, 4),
    ],
}
_MOST_SMALL_TOKENS = 128


def _shipped_tile(config: dict[str, int], format: str) -> Tile:
    m, n, k = (config[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
    tile = Tile(m, n, k, config["num_warps"], config["num_stages"], group=config["GROUP_SIZE_M"])
    if format == "bf16":
        return tile
    return dataclasses.replace(tile, k=min(k, FP8_BLOCK), tma=bool(config.get("USE_TMA", True)))


def defaults(shape: Shape, format: str, tokens: int) -> list[Tile]:
    """vLLM's default comes first. In a large batch the tiles for half the tokens follow, as they pad less."""
    batches = [tokens, tokens // 2] if tokens > _MOST_SMALL_TOKENS else [tokens]
    configs = [config for batch in batches for config in vllm_source.shipped_configs(shape, format, batch)]
    return list(dict.fromkeys(_shipped_tile(config, format) for config in configs))


def variants(shape: Shape, format: str, tokens: int) -> list[Tile]:
    others = _LARGE_SWEEP if tokens > _MOST_SMALL_TOKENS else _SWEEP
    found = list(dict.fromkeys([*defaults(shape, format, tokens), *others[format]]))
    if 4 * tokens * shape.top_k <= shape.experts or tokens == 1:
        found += [dataclasses.replace(tile, unsorted=True) for tile in found]
    return found


class Pipeline:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        shape, x = workload.layers.shape, workload.x[0]
        self._fp8 = workload.layers.format == "fp8"
        self._gate_up = x.new_empty((workload.tokens, shape.top_k, 2 * shape.intermediate))
        self._slots = x.new_empty((workload.tokens, shape.top_k, shape.hidden))
        self._x = self._operand(workload.tokens, shape.hidden)
        self._neurons = self._operand(workload.tokens * shape.top_k, shape.intermediate)
        self._outputs = [torch.empty_like(x) for _ in range(workload.calls)]
        self._ids, self._weights = workload.ids, workload.weights
        if workload.scope is Scope.BLOCK:  # top-k writes its own
            self._ids = [torch.empty_like(ids) for ids in workload.ids]
            self._weights = [torch.empty_like(weights) for weights in workload.weights]
        self._assignments = functools.cache(functools.partial(assignments, workload))

    def _operand(self, rows: int, columns: int) -> tuple[Tensor, Tensor | None]:
        x = self._workload.x[0]
        if not self._fp8:
            return x.new_empty((rows, columns)), None
        scales = x.new_empty((rows, columns // FP8_BLOCK), dtype=torch.float32)
        return x.new_empty((rows, columns), dtype=torch.float8_e4m3fn), scales

    def _gemm(self, index: int, a: tuple[Tensor, Tensor | None], b: Matrices, c: Tensor, tile: Tile) -> None:
        is_down = c is self._slots
        vllm_source.functions().invoke_fused_moe_triton_kernel(
            *(a[0], b.weights, c, a[1], b.scales, self._weights[index]),
            *self._assignments(tile.m, tile.unsorted)[index],
            mul_routed_weight=is_down,
            top_k=1 if is_down else c.shape[1],
            config=tile.config(),
            compute_type=_COMPUTE_TYPES[c.dtype],
            use_fp8_w8a8=self._fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=[FP8_BLOCK, FP8_BLOCK] if self._fp8 else None,
        )

    def run(self, first: Tile, second: Tile, index: int, glue: bool = True) -> Tensor:
        """Without `glue` the GEMMs read the activations that an earlier run left."""
        layer, x = self._workload.layer(index), self._workload.x[index]
        codes, scales = self._x
        if glue and self._workload.scope is Scope.BLOCK:
            router = self._workload.layers.routers[self._workload.copy_of(index)]
            glue_kernels.top_k(torch.nn.functional.linear(x, router), self._ids[index], self._weights[index])
        if glue and scales is not None:
            glue_kernels.quantize(x, codes, scales)
        self._gemm(index, self._x if self._fp8 else (x, None), layer.gate_up, self._gate_up, first)
        if glue:
            glue_kernels.swiglu(self._gate_up, *self._neurons)
        self._gemm(index, self._neurons, layer.down, self._slots, second)
        if glue:
            glue_kernels.sum_slots(self._slots, self._outputs[index])
        return self._outputs[index]

    def gemms_alone(self, first: Tile, second: Tile, index: int) -> Tensor:
        return self.run(first, second, index, glue=False)
