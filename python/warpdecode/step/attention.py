"""Attention for one new token a sequence, with the norms of q and k, RoPE and the cache write."""

import ctypes
import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import abi
from .._context import call
from .._operands import MaybeTensor
from .._views import DTYPES, FLOATS, INTEGERS, require_form, row_stride, with_dense_rows
from ..modules import _Weights
from ..ops import _define
from .vectors import BF16, is_aligned, vectors

HEAD_SIZES = (64, 128)
ROTARY_MULTIPLE = 16
_INT32 = (torch.int32,)


@dataclass(frozen=True)
class AttentionOptions:
    """The fields are those of wd_attention and wd_cache. A `scale` of None means 1 / sqrt(D)."""

    scale: float | None = None
    window: int | None = None
    epsilon: float = 1e-6
    rotary_interleaved: bool = False
    ring: bool = False
    read_early: bool = False

    def __post_init__(self) -> None:
        if self.scale == 0:
            raise abi.InvalidArgumentError("scale is 0; it must not be")
        if self.window is not None and not 0 < self.window <= abi.MAX_CONTEXT:
            raise abi.InvalidArgumentError(f"window is {self.window}; it must be from 1 to {abi.MAX_CONTEXT}, or None")


@functools.cache
def _decoded(text: str) -> AttentionOptions:
    return AttentionOptions(**json.loads(text))


class _Operands:
    """Checks a call's small tensors, and keeps any copies of them alive until the call is made."""

    def __init__(self, on: torch.device) -> None:
        self.on = on
        self.copies: list[Tensor] = []

    def _held(self, given: Tensor, readable: Tensor) -> Tensor:
        if readable is not given:
            self.copies.append(readable)
        return readable

    def vectors(self, tensor: Tensor, name: str, shape: Any) -> Tensor:
        return self._held(tensor, vectors(tensor, name, shape, self.on))

    def dense(self, tensor: Tensor, name: str, shape: Any, dtypes: Any) -> Tensor:
        require_form(tensor, name, shape, dtypes, self.on)
        return self._held(tensor, with_dense_rows(tensor) if tensor.dim() == 2 else tensor.contiguous())


def _cache_struct(keys: Tensor, values: Tensor, page_table: MaybeTensor, tokens: int, given: _Operands) -> abi.Cache:
    require_form(keys, "keys", ("pages", "kv_heads", "page_size", "D"), BF16, given.on)
    require_form(values, "values", keys.shape, BF16, given.on)
    if keys.stride() != values.stride() or not (is_aligned(keys) and is_aligned(values)):
        raise abi.InvalidArgumentError("keys and values must have the same strides, and rows at multiples of 16 bytes")
    cache = abi.Cache(keys=keys.data_ptr(), values=values.data_ptr(), pages=keys.shape[0], page_size=keys.shape[2])
    cache.page_stride, cache.head_stride, cache.slot_stride = (stride * keys.itemsize for stride in keys.stride()[:3])
    if page_table is not None:
        table = given.dense(page_table, "page_table", (tokens, "pages"), _INT32)
        cache.page_table, cache.page_table_stride = table.data_ptr(), row_stride(table)
        cache.pages_per_sequence = table.shape[1]
    return cache


def _add_gains(struct: abi.Attention, q_gain: MaybeTensor, k_gain: MaybeTensor, given: _Operands) -> None:
    if q_gain is None or k_gain is None:
        raise abi.InvalidArgumentError("q_gain and k_gain must be given together")
    size, for_all = struct.head_size, q_gain.numel() != struct.head_size
    struct.norm_scope = abi.NormScope.ALL_HEADS if for_all else abi.NormScope.HEAD
    struct.q_gain = given.vectors(q_gain, "q_gain", (size * struct.heads if for_all else size,)).data_ptr()
    struct.k_gain = given.vectors(k_gain, "k_gain", (size * struct.kv_heads if for_all else size,)).data_ptr()


def _add_angles(
    batch: abi.AttentionBatch, cos: MaybeTensor, sin: MaybeTensor, positions: MaybeTensor, given: _Operands
) -> int:
    """Returns how many of a head's values they turn."""
    if cos is None or sin is None:
        raise abi.InvalidArgumentError("cos and sin must be given together")
    cos = given.dense(cos, "cos", (batch.tokens if positions is None else "rows", "R/2"), FLOATS)
    sin = given.dense(sin, "sin", cos.shape, (cos.dtype,))
    if cos.stride() != sin.stride():
        given.copies += (cos := cos.contiguous()), (sin := sin.contiguous())
    batch.cos, batch.sin, batch.angle_stride = cos.data_ptr(), sin.data_ptr(), row_stride(cos)
    batch.angle_dtype, batch.angle_rows = DTYPES[cos.dtype], cos.shape[0]
    if positions is not None:
        batch.positions = given.dense(positions, "positions", (batch.tokens,), INTEGERS).data_ptr()
        batch.positions_dtype = DTYPES[positions.dtype]
    return 2 * cos.shape[1]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    options: AttentionOptions,
    starts: MaybeTensor = None,
    cos: MaybeTensor = None,
    sin: MaybeTensor = None,
    positions: MaybeTensor = None,
    q_gain: MaybeTensor = None,
    k_gain: MaybeTensor = None,
    sinks: MaybeTensor = None,
    page_table: MaybeTensor = None,
) -> Tensor:
    """The operator, without torch's dispatcher."""
    given = _Operands(q.device)
    q = given.vectors(q, "q", ("T", "heads * D"))
    tokens, y = q.shape[0], q.new_empty(q.shape)
    cache = _cache_struct(keys, values, page_table, tokens, given)
    cache.ring = options.ring
    _, kv_heads, _, size = keys.shape
    if size not in HEAD_SIZES or q.shape[1] % size:
        raise abi.InvalidArgumentError(f"keys has heads of {size}; that must be 64 or 128, and divide q's {q.shape[1]}")
    k, v = given.vectors(k, "k", (tokens, kv_heads * size)), given.vectors(v, "v", (tokens, kv_heads * size))

    batch = abi.AttentionBatch(tokens=tokens, q=q.data_ptr(), k=k.data_ptr(), v=v.data_ptr(), y=y.data_ptr())
    batch.q_stride, batch.k_stride, batch.v_stride = row_stride(q), row_stride(k), row_stride(v)
    batch.lengths = given.dense(lengths, "lengths", (tokens,), _INT32).data_ptr()
    if starts is not None:
        batch.starts = given.dense(starts, "starts", (tokens,), _INT32).data_ptr()

    struct = abi.Attention(heads=q.shape[1] // size, kv_heads=kv_heads, head_size=size, epsilon=options.epsilon)
    struct.scale, struct.window = options.scale or 0, options.window or 0
    if q_gain is not None or k_gain is not None:
        _add_gains(struct, q_gain, k_gain, given)
    if cos is not None or sin is not None:
        struct.rotary_size = _add_angles(batch, cos, sin, positions, given)
        struct.rotary_interleaved = options.rotary_interleaved
    if sinks is not None:
        struct.sinks = given.dense(sinks, "sinks", (struct.heads,), FLOATS).data_ptr()
        struct.sinks_dtype = DTYPES[sinks.dtype]
    struct.read_early = options.read_early and not given.copies

    workspace = ctypes.c_size_t()
    abi.lib.wd_attention_workspace_bytes(struct, tokens, workspace)
    call(abi.lib.wd_attention_forward, given.on, struct, cache, batch, workspace_bytes=workspace.value)
    return y


operator: Callable[..., Tensor] = _define(
    "attention",
    "(Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor lengths, str options,"
    " Tensor? starts=None, Tensor? cos=None, Tensor? sin=None, Tensor? positions=None, Tensor? q_gain=None,"
    " Tensor? k_gain=None, Tensor? sinks=None, Tensor? page_table=None) -> Tensor",
    lambda q, k, v, keys, values, lengths, options, *rest: attention(
        q, k, v, keys, values, lengths, _decoded(options), *rest
    ),
    lambda q, *_: q.new_empty(q.shape),
)


class Attention(_Weights):
    """Stores each sequence's new key and value as token `lengths - 1`, and attends to the tokens up to that one.

    The gains are [D] to norm each head, or as wide as q and k to norm all heads together. `sinks` is [heads]. The other
    keywords are the fields of `AttentionOptions`.
    """

    q_gain: MaybeTensor
    k_gain: MaybeTensor
    sinks: MaybeTensor

    def __init__(
        self, *, q_gain: MaybeTensor = None, k_gain: MaybeTensor = None, sinks: MaybeTensor = None, **options: Any
    ) -> None:
        super().__init__(q_gain=q_gain, k_gain=k_gain, sinks=sinks)
        self.encoded_options = json.dumps(dataclasses.asdict(AttentionOptions(**options)))

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Tensor,
        *,
        starts: MaybeTensor = None,
        cos: MaybeTensor = None,
        sin: MaybeTensor = None,
        positions: MaybeTensor = None,
        page_table: MaybeTensor = None,
    ) -> Tensor:
        """q is [T, heads * D], k and v are [T, kv_heads * D], and the cache is [pages, kv_heads, page_size, D]."""
        rest = starts, cos, sin, positions, self.q_gain, self.k_gain, self.sinks, page_table
        return operator(q, k, v, keys, values, lengths, self.encoded_options, *rest)
