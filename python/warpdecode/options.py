"""What a layer is besides its tensors. Operators take these as JSON text, which compilers treat as one constant."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import torch

from . import abi

PACKED_BF16 = "bf16-packed"


def _batch_invariance_from_environment() -> bool:
    text = os.environ.get("WARPDECODE_BATCH_INVARIANT") or "0"
    if text not in ("0", "1"):
        raise abi.InvalidArgumentError(f"WARPDECODE_BATCH_INVARIANT is {text!r}; it must be 0 or 1")
    return text == "1"


_batch_invariant = _batch_invariance_from_environment()


def set_batch_invariant(on: bool) -> None:
    """Whether later calls keep a token's bits the same in any batch. A CUDA graph keeps what it was captured with."""
    global _batch_invariant
    _batch_invariant = bool(on)


def is_batch_invariant() -> bool:
    return _batch_invariant


def _names(enum: type[IntEnum]) -> list[str]:
    return [name.lower() for name in enum.__members__]


def _require_choice(name: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise abi.InvalidArgumentError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")


@dataclass(frozen=True)
class Activation:
    """`swiglu`: g sigmoid(alpha g) (u + beta). `geglu_tanh`: gelu(g) (u + beta). `relu2`: max(u, 0)^2, with no gate.

    With a limit, g = min(g, limit) and u = clamp(u, -limit, limit) first. `swiglu_capped` applies it to
    g sigmoid(alpha g) instead of g.
    """

    kind: str = "swiglu"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None

    def __post_init__(self) -> None:
        _require_choice("activation", self.kind, _names(abi.Activation))
        if self.alpha == 0:
            raise abi.InvalidArgumentError("alpha is 0; it must not be")
        if self.limit is not None and not self.limit > 0:
            raise abi.InvalidArgumentError(f"limit is {self.limit}; it must be positive, or None")

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"

    def __call__(self, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
        if self.limit is not None:
            up = up.clamp(-self.limit, self.limit)
            gate = gate if gate is None or self.kind == "swiglu_capped" else gate.clamp(max=self.limit)
        if gate is None:
            return up.relu().square()
        if self.kind == "geglu_tanh":
            gate = torch.nn.functional.gelu(gate, approximate="tanh")
        elif self.alpha == 1:
            gate = torch.nn.functional.silu(gate)
        else:
            gate = gate * torch.sigmoid(self.alpha * gate)
        if self.kind == "swiglu_capped" and self.limit is not None:
            gate = gate.clamp(max=self.limit)
        return gate * (up + self.beta if self.beta else up)


@dataclass(frozen=True)
class RoutingRule:
    """How logits become `top_k` ids and weights. The fields are those of wd_router."""

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = False
    scale: float = 1.0
    num_groups: int = 1
    kept_groups: int = 1
    group_score: str = "max"
    logit_dtype: str = "f32"
    jitter: float = 0.0

    def __post_init__(self) -> None:
        _require_choice("scoring", self.scoring, _names(abi.Scoring))
        _require_choice("group_score", self.group_score, _names(abi.GroupScore))
        _require_choice("logit_dtype", self.logit_dtype, ("f32", "bf16", "f16"))
        if self.top_k < 1:
            raise abi.InvalidArgumentError(f"top_k is {self.top_k}; it must be positive")
        if self.scale == 0:
            raise abi.InvalidArgumentError("scale is 0; it must not be")


@dataclass(frozen=True)
class ExpertsOptions:
    """`kernel` is `auto`, or forces a design on the GPU: `scalar`, `tile` (or ring) or `grouped`."""

    format: str = "bf16"
    group_size: int = 0
    activation: Activation = Activation()
    weight_on_input: bool = False
    shard_offset: int = 0
    kernel: str = "auto"

    def __post_init__(self) -> None:
        _require_choice("format", self.format, abi.format_names())
        _require_choice("kernel", self.kernel, _names(abi.Kernel))


def encode(options: ExpertsOptions | RoutingRule) -> str:
    return json.dumps(dataclasses.asdict(options))


@functools.cache
def decode_experts(text: str) -> ExpertsOptions:
    fields = json.loads(text)
    return ExpertsOptions(activation=Activation(**fields.pop("activation", {})), **fields)


@functools.cache
def decode_rule(text: str) -> RoutingRule:
    return RoutingRule(**json.loads(text))
