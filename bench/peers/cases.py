"""What a run times: layers, and the batches that each is given."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from .method import SHAPES, Shape
from .problem import Scope


@dataclass(frozen=True)
class Case:
    model: str
    format: str
    tokens: tuple[int, ...]
    routings: tuple[str, ...] = ("uniform",)
    scope: Scope = Scope.EXPERTS

    @property
    def shape(self) -> Shape:
        return SHAPES[self.model]

    def batches(self) -> Iterator[tuple[str, int]]:
        return itertools.product(self.routings, self.tokens)


_LAYERS = (("qwen3-30b", "fp8"), ("qwen3-30b", "bf16"), ("qwen3-30b", "mxfp4"), ("gpt-oss-20b", "mxfp4"))
_DECODE = (1, 2, 4, 8, 16, 32, 64)
_SKEWED = ("skewed",)

PUBLISHED = {
    "decode": (
        *(Case(*layer, _DECODE) for layer in _LAYERS),
        # Up to 8 tokens, one multiplication takes all of an expert's tokens, however they are routed.
        *(Case(*layer, (8, 16, 32, 64), _SKEWED) for layer in _LAYERS),
        Case("qwen3-30b", "fp8", (1,), scope=Scope.BLOCK),
        Case("qwen3.5-35b", "fp8", (1, 2, 4, 8), scope=Scope.TOP_K),  # all that MonoMoE takes
    ),
    "batches": tuple(
        case
        for layer in (*_LAYERS, ("dsv3-tp8", "fp8"))
        for case in (
            Case(*layer, (*_DECODE, 65, 128, 256, 512, 1024, 2048, 4096, 8192)),  # a decode chunk ends at 64
            Case(*layer, (1, 8, 64, 65, 128, 512, 2048, 8192), _SKEWED),
        )
    ),
}
