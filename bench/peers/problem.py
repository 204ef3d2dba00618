"""The weights and tokens that every kernel is given, and the float64 answer."""

import enum
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

import warpdecode

FP8_BLOCK = 128
MX_BLOCK = 32
LEAST_CALLS = 16
CHECKED_TOKENS = 4
COLD_CACHE_MULTIPLE = 4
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
class Shape:
    hidden: int
    intermediate: int
    experts: int
    top_k: int


SHAPES = {
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "qwen3-next": Shape(2048, 512, 512, 10),
    "qwen3.5-35b": Shape(2048, 512, 256, 8),
    "dsv3-tp8": Shape(7168, 256, 256, 8),
    "mixtral": Shape(4096, 14336, 8, 2),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4),
}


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
        self.shape, self.format, self.device = shape, format, device
        self.activation = GPT_OSS_ACTIVATION if format == "mxfp4" else warpdecode.Activation()
        torch.manual_seed(0)
        gate_up = _random_matrices((shape.experts, 2 * shape.intermediate, shape.hidden), format, device)
        down = _random_matrices((shape.experts, shape.hidden, shape.intermediate), format, device)
        self.expert_bytes = gate_up.expert_bytes() + down.expert_bytes()
        fewest_bytes = shape.top_k * self.expert_bytes * (_PACKED_SHARE if format == "bf16" else 1)
        others = math.ceil(COLD_CACHE_MULTIPLE * cache_bytes / fewest_bytes)
        self.copies = [Layer(gate_up, down), *(Layer(gate_up.clone(), down.clone()) for _ in range(others))]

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


class Workload:
    """Calls with different tokens and routing. Each takes the next copy of the layer."""

    def __init__(
        self, layers: Layers, tokens: int, routing: str, least_calls: int = LEAST_CALLS, scope: Scope = Scope.EXPERTS
    ) -> None:
        self.layers, self.tokens, self.routing, self.scope = layers, tokens, routing, scope
        shape, copies = layers.shape, len(layers.copies)
        self.calls = math.ceil(least_calls / copies) * copies
        self.fewest_calls = min(self.calls, math.ceil(CHECKED_TOKENS / copies) * copies)  # that are cold, and checked
        random = torch.Generator().manual_seed(tokens)
        ranks = torch.randperm(shape.experts, generator=random) + 1.0
        odds = 1 / ranks if routing == "skewed" else torch.ones(shape.experts)
        ids = torch.multinomial(odds.expand(self.calls * tokens, -1), shape.top_k, generator=random)
        self.host_ids = ids.view(self.calls, tokens, shape.top_k).int()
        weights = (0.5 + torch.rand(self.host_ids.shape, generator=random)) / shape.top_k
        self.logits: list[Tensor] = []
        if scope is Scope.TOP_K:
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
        return call % len(self.layers.copies)

    def layer(self, call: int) -> Layer:
        return self.layers.copies[self.copy_of(call)]

    def distinct_bytes(self) -> float:
        router_bytes = self.layers.routers[0].nbytes if self.scope is Scope.BLOCK else 0
        return sum(len(ids.unique()) for ids in self.host_ids) / self.calls * self.layers.expert_bytes + router_bytes

    @functools.cached_property
    def checked_calls(self) -> int:
        """The first calls, with enough tokens between them."""
        return min(self.calls, math.ceil(CHECKED_TOKENS / self.tokens))

    @functools.cached_property
    def reference(self) -> Tensor:
        """The float64 outputs of the checked calls, one after another."""
        layer, count = self.layers.copies[0], self.checked_calls
        x, weights = torch.cat(self.x[:count]).double(), torch.cat(self.weights[:count]).double()
        ids = torch.cat(self.ids[:count])
        y = torch.zeros_like(x)
        for expert in self.host_ids[:count].unique().tolist():
            neurons = self.layers.activation(*self.layers.gate_and_up(layer.gate_up.project(expert, x)))
            y += (weights * (ids == expert)).sum(1, keepdim=True) * layer.down.project(expert, neurons)
        return y

    def errors(self, outputs: list[Tensor]) -> tuple[float, float]:
        """Relative L2 error and cosine. Both are NaN if any call's output is not finite."""
        if not torch.cat(outputs).isfinite().all():
            return math.nan, math.nan
        actual, expected = torch.cat(outputs[: self.checked_calls]).double().flatten(), self.reference.flatten()
        cosine = actual @ expected / (actual.norm() * expected.norm())
        return float((actual - expected).norm() / expected.norm()), float(cosine)
