"""A decoder's layers as calls of the library. Each engine's adapter reads its own modules into these."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _forward
from .._operands import MaybeTensor
from .attention import AttentionOptions
from .linear import LinearOptions, linear, norm, padded
from .vectors import is_aligned

Attend = Callable[[int, Sequence[Tensor]], Tensor]
Transform = Callable[[Tensor], Tensor]

# Most layers have the same options. Being one object, they are also quick to compare in the cache of structs.
linear_options = functools.lru_cache(LinearOptions)


class Launch(NamedTuple):
    """One call of the dense projection."""

    matrices: list[MaybeTensor]
    options: LinearOptions
    gain: MaybeTensor
    rows: list[int]


class Mlp(NamedTuple):
    gate_up: Launch
    down: Launch


class Moe(NamedTuple):
    norm: tuple[Tensor, float]
    router: Launch | None  # the norm and the logits in one launch
    arguments: tuple[Any, ...]


class Layer(NamedTuple):
    qkv: list[Launch]  # one, unless their formats differ
    kv_heads: int
    head_size: int
    attention: AttentionOptions
    attention_weights: tuple[MaybeTensor, MaybeTensor, MaybeTensor]  # the gains of q and k, and the sinks
    output: Launch
    mlp: Mlp | Moe


def router_launch(arguments: tuple[Any, ...], gain: Tensor, epsilon: float) -> Launch | None:
    """None for a router that is not BF16, and for a gated shared expert, whose gate the block's own matmul takes."""
    (weights, bias, _), shared_gate = arguments[0], arguments[-1]
    if weights.dtype != torch.bfloat16 or not is_aligned(weights) or shared_gate is not None:
        return None
    planes = padded([weights[None], None, None, None, None if bias is None else bias[None]])
    return Launch(planes, linear_options(epsilon=epsilon, read_early=True), gain, [len(weights)])


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _project(launch: Launch, x: Tensor, residual: MaybeTensor = None) -> Tensor:
    return linear(x, launch.matrices, launch.options, None, launch.gain, residual)[0]


def _qkv(layer: Layer, x: Tensor, stream: MaybeTensor) -> tuple[list[Tensor], Tensor]:
    """Returns q, k and v, and the residual stream with `x` added."""
    parts: list[Tensor] = []
    for launch in layer.qkv:
        y, total = linear(x, launch.matrices, launch.options, stream, launch.gain)
        parts += y.split_with_sizes(launch.rows, 1)
    return parts, x if stream is None else total


def _block(moe: Moe, stream: Tensor, before_routing: Transform) -> Tensor:
    if moe.router is None:
        return _forward.block(before_routing(norm(stream, *moe.norm)), *moe.arguments)[0]
    (matrices, options, gain, _), normed = moe.router, torch.empty_like(stream)
    logits, _ = linear(stream, matrices, options, gain=gain, out_dtype=torch.float32, normed=normed)
    return _forward.block(normed, *moe.arguments, logits=before_routing(logits))[0]  # type: ignore[misc]


def run_layers(
    layers: Sequence[Layer],
    x: Tensor,
    attend: Attend,
    all_reduce: Transform | None = None,
    before_routing: Transform = _unchanged,
) -> tuple[Tensor, Tensor]:
    """Returns the last MLP's result, and the residual stream that has yet to get it.

    With `all_reduce`, the layers are one rank's shards. `before_routing` gets the rows that choose the experts.
    """
    stream = None
    for index, layer in enumerate(layers):
        qkv, stream = _qkv(layer, x, stream)
        if all_reduce is None:
            stream = _project(layer.output, attend(index, qkv), stream)
        else:
            stream = stream + all_reduce(_project(layer.output, attend(index, qkv)))
        if isinstance(layer.mlp, Mlp):
            x = _project(layer.mlp.down, _project(layer.mlp.gate_up, stream))
        else:
            x = _block(layer.mlp, stream, before_routing)
        x = x if all_reduce is None else all_reduce(x)
    assert stream is not None
    return x, stream
