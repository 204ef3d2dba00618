"""What a run times: layers, and the batches that each is given."""

from dataclasses import dataclass

from .problem import SHAPES, Scope, Shape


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


# From 65 tokens the library takes a second launch, and reads experts again.
_TOKENS = (1, 2, 4, 8, 16, 32, 64, 65, 128)
# Up to 8 tokens, one multiplication takes all of an expert's tokens, however they are routed.
_SKEWED = ((8, 16, 32, 64), ("skewed",))

PUBLISHED = (
    Case("qwen3-30b", "fp8", _TOKENS),
    Case("qwen3-30b", "fp8", (1,), scope=Scope.BLOCK),
    Case("qwen3-30b", "bf16", _TOKENS),
    Case("qwen3-30b", "mxfp4", _TOKENS),
    Case("gpt-oss-20b", "mxfp4", _TOKENS),
    Case("qwen3.5-35b", "fp8", (1, 2, 4, 8), scope=Scope.TOP_K),  # all that MonoMoE takes
    Case("qwen3-30b", "fp8", *_SKEWED),
    Case("qwen3-30b", "bf16", *_SKEWED),
    Case("qwen3-30b", "mxfp4", *_SKEWED),
    Case("gpt-oss-20b", "mxfp4", *_SKEWED),
)
