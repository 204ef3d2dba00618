"""The weights and tokens that every kernel is given, and the float64 answer."""

import enum
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

import warpdecode

from . import method
from .method import Shape

FP8_BLOCK = 128
MX_BLOCK = 32
CHECKED_TOKENS = 8
_PACKED_SHARE = 0.75  # of BF16's bytes, which the library reads once it has packed them
_TILT = 12.0  # what a token gains in the logits of the experts drawn for it, whose deviation is about 1
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# gpt-oss's experts, which are what the MXFP4 peer is written for: gate and up rows alternate, and there are biases.
GPT_OSS_ACTIVATION = warpdecode.Activation("swiglu", alpha=1.702, beta=1.0, limit=7.0)


class Scope(enum.Enum):
    """What is timed besides the experts. The values are the flags in a report's rows."""

    EXPERTS = ""
    TOP_K = "from_logits"
    BLOCK = "block"  # the router's matmul, and top-k


@dataclass(frozen=True)
class Matrices:
    """One projection of every expert: [E,N,K] weights, or packed codes with their scales."""

    weights: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None

    def clone(self) -> "Matrices":
        return Matrices(**{name: tensor.clone() for name, tensor in vars(self).items() if tensor is not None})

    def expert_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in vars(self).values() if tensor is not None)

    def exact(self, expert: int) -> Tensor:
        """Decoded here, and not by the library, so that the reference does not share its mistakes."""
        codes = self.weights[expert]
        if self.scales is None:
            return codes.double()
        scales = self.scales[expert].double()
        if codes.dtype == torch.float8_e4m3fn:
            return codes.double() * scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float64, device=codes.device)
        nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
        return values[nibbles.int()] * torch.exp2(scales - 127).repeat_interleave(MX_BLOCK, 1)

    def project(self, expert: int, x: Tensor) -> Tensor:
        product = x @ self.exact(expert).T
        return product if self.bias is None else product + self.bias[expert]


def _quantized(dense: Tensor, format: str) -> tuple[Tensor, Tensor]:
    if not dense.is_meta:
        packed = warpdecode.quantize(dense, format)
        assert packed.scales is not None
        return packed.weights, packed.scales
    experts, rows, columns = dense.shape
    if format == "fp8":
        grid = (experts, rows // FP8_BLOCK, columns // FP8_BLOCK)
        return torch.empty_like(dense, dtype=torch.uint8), dense.new_empty(grid, dtype=torch.float32)
    codes = dense.new_empty((experts, rows, columns // 2), dtype=torch.uint8)
    return codes, codes.new_empty((experts, rows, columns // MX_BLOCK))


def _random_matrices(size: tuple[int, int, int], format: str, device: torch.device) -> Matrices:
    dense = torch.empty(size, dtype=torch.bfloat16, device=device).normal_(std=size[2] ** -0.5)
    if format == "bf16":
        return Matrices(dense)
    codes, scales = _quantized(dense, format)
    if format == "fp8":
        return Matrices(codes.view(torch.float8_e4m3fn), scales)
    return Matrices(
        codes.view(torch.uint8), scales.view(torch.uint8), torch.empty(size[:2], device=device).normal_(std=0.1)
    )


@dataclass(frozen=True)
class Layer:
    gate_up: Matrices
    down: Matrices


def suits(shape: Shape, format: str) -> bool:
    """The peers take only whole scale blocks."""
    block = {"fp8": FP8_BLOCK, "mxfp4": MX_BLOCK}.get(format, 1)
    return shape.hidden % block == 0 and shape.intermediate % block == 0


class Layers:
    """Copies of one random layer: enough that, taken in turn, none is still in a cache of `cache_bytes`."""

    def __init__(self, shape: Shape, format: str, device: torch.device, cache_bytes: int = 0) -> None:
        self.shape, self.format, self.device, self._cache_bytes = shape, format, device, cache_bytes
        self.activation = GPT_OSS_ACTIVATION if format == "mxfp4" else warpdecode.Activation()
        torch.manual_seed(0)
        gate_up = _random_matrices((shape.experts, 2 * shape.intermediate, shape.hidden), format, device)
        down = _random_matrices((shape.experts, shape.hidden, shape.intermediate), format, device)
        self.expert_bytes = gate_up.expert_bytes() + down.expert_bytes()
        others = self.copies_for(shape.top_k) - 1
        self.copies = [Layer(gate_up, down), *(Layer(gate_up.clone(), down.clone()) for _ in range(others))]

    def copies_for(self, experts: int) -> int:
        """How many keep calls cold that each read that many experts."""
        size = experts * self.expert_bytes * (_PACKED_SHARE if self.format == "bf16" else 1)
        return 1 + math.ceil(method.COLD_CACHE_MULTIPLE * self._cache_bytes / size)

    @functools.cached_property
    def routers(self) -> list[Tensor]:
        """[E,H], for each copy."""
        size = (self.shape.experts, self.shape.hidden)
        weights = torch.empty(size, dtype=torch.bfloat16, device=self.device).normal_(std=size[1] ** -0.5)
        return [weights.clone() for _ in self.copies]

    def gate_and_up(self, fused: Tensor) -> tuple[Tensor, Tensor]:
        """Splits the second axis."""
        if self.format == "mxfp4":
            return fused[:, 0::2], fused[:, 1::2]
        half = fused.shape[1] // 2
        return fused[:, :half], fused[:, half:]


def _distinct(ids: Tensor) -> int:
    return int(ids.flatten().bincount().count_nonzero())


class Workload:
    """Calls with different tokens and routing. Each takes the next copy of the layer."""

    def __init__(
        self, layers: Layers, tokens: int, routing: str, least_calls: int = 0, scope: Scope = Scope.EXPERTS
    ) -> None:
        self.layers, self.tokens, self.routing, self.scope = layers, tokens, routing, scope
        shape, least_calls = layers.shape, least_calls or method.least_calls(tokens)
        draw = functools.cache(functools.partial(method.draw_routing, shape, routing, tokens))
        self.copies = layers.copies_for(min(_distinct(draw(call)[0]) for call in range(least_calls)))
        self.calls = math.ceil(least_calls / self.copies) * self.copies
        self._checked_calls = min(self.calls, math.ceil(CHECKED_TOKENS / tokens))
        # The fewest that are cold and checked, and long enough to time.
        self.fewest_calls = math.ceil(max(self._checked_calls, least_calls / 4) / self.copies) * self.copies
        self.host_ids, weights = map(torch.stack, zip(*map(draw, range(self.calls)), strict=True))
        self.logits: list[Tensor] = []
        if scope is Scope.TOP_K:
            random = torch.Generator().manual_seed(tokens)
            logits = -torch.rand((self.calls, tokens, shape.experts), generator=random).bfloat16()
            chosen = (4 * shape.top_k * weights).log().bfloat16()  # above 0, and so above the others
            self.logits = [
                call.to(layers.device, copy=True) for call in logits.scatter(2, self.host_ids.long(), chosen)
            ]
            weights = chosen.float().softmax(2)

        # Each call's tensors are allocated apart, and so aligned as an engine's would be.
        self.ids = [call.to(layers.device, copy=True) for call in self.host_ids]
        self.weights = [call.to(layers.device, copy=True) for call in weights]
        size = (tokens, shape.hidden)
        self.x = [torch.empty(size, dtype=torch.bfloat16, device=layers.device).normal_() for _ in range(self.calls)]
        if scope is Scope.BLOCK:
            self._follow_router()

    def _follow_router(self) -> None:
        """Tilts the tokens towards their experts, so that no rounding changes the choice, and takes its routing."""
        router = self.layers.routers[0].double()
        for x, ids, weights in zip(self.x, self.ids, self.weights, strict=True):
            x += (_TILT * router[ids].sum(1)).to(x.dtype)
            logits, chosen = (x.double() @ router.T).topk(ids.shape[1])
            ids.copy_(chosen)
            weights.copy_(logits.softmax(1))
        self.host_ids = torch.stack(self.ids).cpu()

    def copy_of(self, call: int) -> int:
        return call % self.copies

    def layer(self, call: int) -> Layer:
        return self.layers.copies[self.copy_of(call)]

    def distinct_bytes(self) -> float:
        router_bytes = self.layers.routers[0].nbytes if self.scope is Scope.BLOCK else 0
        return sum(map(_distinct, self.host_ids)) / self.calls * self.layers.expert_bytes + router_bytes

    @functools.cached_property
    def _checked_rows(self) -> Tensor:
        rows = self._checked_calls * self.tokens
        return torch.linspace(0, rows - 1, min(rows, CHECKED_TOKENS)).round().long().to(self.layers.device)

    def _sample(self, calls: list[Tensor]) -> Tensor:
        """Tokens of the first calls, evenly spread from the first place to the last."""
        return torch.cat(calls[: self._checked_calls])[self._checked_rows]

    @functools.cached_property
    def reference(self) -> Tensor:
        """The float64 outputs of the sampled tokens."""
        layer, ids = self.layers.copies[0], self._sample(self.ids)
        x, weights = self._sample(self.x).double(), self._sample(self.weights).double()
        y = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            neurons = self.layers.activation(*self.layers.gate_and_up(layer.gate_up.project(expert, x)))
            y += (weights * (ids == expert)).sum(1, keepdim=True) * layer.down.project(expert, neurons)
        return y

    def errors(self, outputs: list[Tensor]) -> tuple[float, float]:
        """Relative L2 error and cosine. Both are NaN if any output, sampled or not, is not finite."""
        if not torch.cat(outputs).isfinite().all():
            return math.nan, math.nan
        actual, expected = self._sample(outputs).double().flatten(), self.reference.flatten()
        cosine = actual @ expected / (actual.norm() * expected.norm())
        return float((actual - expected).norm() / expected.norm()), float(cosine)
