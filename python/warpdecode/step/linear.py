"""Dense projections in any weight format, with the residual sum and RMSNorm before them and a residual after."""

import ctypes
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _structs, abi
from .._context import call
from .._operands import MaybeTensor
from .._views import DTYPES, FLOATS, require_form, row_stride, views_of, with_dense_rows
from ..modules import Projection, _Weights
from ..ops import _define
from ..options import Activation, ExpertsOptions
from .vectors import vectors

# The operator takes its matrices as one list, with this many entries for each.
PLANES = len(_structs.PLANES) + len(_structs.EXCEPTION_PLANES)
_MATRICES = ("first", "second", "third")


@dataclass(frozen=True)
class LinearOptions:
    """The fields are those of wd_input, wd_linear and wd_output."""

    format: str = "bf16"
    group_size: int = 0
    activation: Activation | None = None
    epsilon: float = 1e-6
    x_scale: float = 1.0
    scale: float = 1.0
    read_early: bool = False

    def __post_init__(self) -> None:
        abi.format_id(self.format)
        if self.x_scale == 0 or self.scale == 0:
            raise abi.InvalidArgumentError("x_scale and scale must not be 0")


@functools.cache
def _decoded(text: str) -> LinearOptions:
    fields = json.loads(text)
    activation = fields.pop("activation", None)
    return LinearOptions(activation=activation and Activation(**activation), **fields)


def padded(planes: Sequence[MaybeTensor]) -> list[MaybeTensor]:
    """One matrix's part of the operator's list."""
    return [*planes, *[None] * (PLANES - len(planes))]


def _rows(matrices: Sequence[Any]) -> list[int]:
    if len(matrices) not in range(PLANES, len(_MATRICES) * PLANES + 1, PLANES):
        raise abi.InvalidArgumentError(f"there must be one to three matrices, of {PLANES} tensors each")
    for name, weights in zip(_MATRICES, matrices[::PLANES], strict=False):
        if weights is None or len(weights.shape) != 3:
            raise abi.InvalidArgumentError(f"{name}.weights must have shape [1, N, K]")
    return [weights.shape[1] for weights in matrices[::PLANES]]


@functools.lru_cache(_structs.CACHED_LAYERS)
def _linear_struct(views: _structs.Views, options: LinearOptions, width: int, on: torch.device) -> abi.Linear:
    stored = ExpertsOptions(options.format, options.group_size)
    struct = abi.Linear(format=abi.format_id(options.format), group_size=options.group_size)
    for index, (name, rows) in enumerate(zip(_MATRICES, _rows(views), strict=False)):
        planes, shape = views[index * PLANES : (index + 1) * PLANES], _structs.matrices_of(stored, 1, rows, width)
        setattr(struct, name, ctypes.pointer(_structs.projection_struct(planes, name, shape, stored, on)))
        setattr(struct, f"{name}_rows", rows)
    if activation := options.activation:
        struct.activated, struct.activation = 1, abi.Activation[activation.kind.upper()]
        struct.alpha, struct.beta, struct.limit = activation.alpha, activation.beta, activation.limit or 0
    struct.read_early = options.read_early
    return struct


def _empty_outputs(
    x: Tensor, matrices: Sequence[MaybeTensor], options: LinearOptions, addend: MaybeTensor, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    if dtype is not None and dtype not in FLOATS:
        raise abi.InvalidArgumentError(f"out_dtype is {dtype}; it must be {' or '.join(map(str, FLOATS))}")
    rows = _rows(matrices)
    y = x.new_empty((x.shape[0], rows[0] if options.activation else sum(rows)), dtype=dtype)
    return y, x.new_empty(0 if addend is None else x.shape)


def linear(
    x: Tensor,
    matrices: Sequence[MaybeTensor],
    options: LinearOptions,
    addend: MaybeTensor = None,
    gain: MaybeTensor = None,
    residual: MaybeTensor = None,
    out_dtype: torch.dtype | None = None,
    normed: MaybeTensor = None,
) -> tuple[Tensor, Tensor]:
    """The operator, without torch's dispatcher. Returns y, and the sum, which has no elements without an addend.

    `normed`, which the operator does not offer, is a contiguous tensor like x that gets the norm's result.
    """
    on = x.device
    x = vectors(x, "x", "TK", on)
    tokens, width = x.shape
    y, total = _empty_outputs(x, matrices, options, addend, out_dtype)
    source = abi.Input(tokens=tokens, width=width, x_scale=options.x_scale, x=x.data_ptr(), x_stride=row_stride(x))
    source.normed = None if normed is None else normed.data_ptr()
    if addend is not None:
        addend = vectors(addend, "addend", x.shape, on)
        source.addend, source.addend_stride, source.sum = addend.data_ptr(), row_stride(addend), total.data_ptr()
    if gain is not None:
        given, gain = gain, vectors(gain, "gain", (width,), on)
        source.gain, source.epsilon = gain.data_ptr(), options.epsilon
        if gain is not given:  # the copy is still being written
            options = dataclasses.replace(options, read_early=False)
    target = abi.Output(y=y.data_ptr(), y_dtype=DTYPES[y.dtype], scale=options.scale)
    if residual is not None:
        require_form(residual, "residual", y.shape, (y.dtype,), on)
        residual = with_dense_rows(residual)
        target.residual, target.residual_stride = residual.data_ptr(), row_stride(residual)
    workspace = ctypes.c_size_t()
    abi.lib.wd_linear_workspace_bytes(width, tokens, workspace)
    struct = _linear_struct(views_of(matrices), options, width, on)
    call(abi.lib.wd_linear_forward, on, struct, source, target, workspace_bytes=workspace.value)
    return y, total


def norm(x: Tensor, gain: Tensor, epsilon: float, addend: MaybeTensor = None, x_scale: float = 1.0) -> Tensor:
    """RMSNorm alone, of addend + x_scale * x."""
    x = vectors(x, "x", "TK", x.device)
    gain, normed = vectors(gain, "gain", x.shape[1:], x.device), x.new_empty(x.shape)
    source = abi.Input(tokens=x.shape[0], width=x.shape[1], x_scale=x_scale, x=x.data_ptr(), x_stride=row_stride(x))
    if addend is not None:
        addend = vectors(addend, "addend", x.shape, x.device)
        source.addend, source.addend_stride = addend.data_ptr(), row_stride(addend)
    source.gain, source.epsilon, source.normed = gain.data_ptr(), epsilon, normed.data_ptr()
    call(abi.lib.wd_norm_forward, x.device, source)
    return normed


operator: Callable[..., tuple[Tensor, Tensor]] = _define(
    "linear",
    "(Tensor x, Tensor?[] matrices, str options, Tensor? addend=None, Tensor? gain=None, Tensor? residual=None,"
    " ScalarType? out_dtype=None) -> (Tensor y, Tensor sum)",
    lambda x, matrices, options, *rest: linear(x, matrices, _decoded(options), *rest),
    lambda x, matrices, options, addend=None, gain=None, residual=None, out_dtype=None: _empty_outputs(
        x, matrices, _decoded(options), addend, out_dtype
    ),
)


class Linear(_Weights):
    """y = residual + scale * (W norm(addend + x_scale * x) + bias), for up to three matrices side by side.

    A matrix is BF16 [N,K], or a `Projection` of one expert. With a `gain`, the norm is RMSNorm. The other keywords are
    the fields of `LinearOptions`.
    """

    gain: MaybeTensor

    def __init__(self, *matrices: Projection | Tensor, gain: MaybeTensor = None, **options: Any) -> None:
        super().__init__(gain=gain)
        self.matrices = nn.ModuleList(Projection(one[None]) if isinstance(one, Tensor) else one for one in matrices)
        if isinstance(options.get("activation"), str):
            options["activation"] = Activation(options["activation"])
        self.encoded_options = json.dumps(dataclasses.asdict(LinearOptions(**options)))

    def tensors(self) -> list[MaybeTensor]:
        return [plane for matrix in self.matrices for plane in padded(matrix.tensors())]  # type: ignore[operator]

    def forward(
        self, x: Tensor, addend: MaybeTensor = None, residual: MaybeTensor = None, out_dtype: torch.dtype | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`x` is [T,K]. With an addend, the sum that was normed is returned after y."""
        y, total = operator(x, self.tensors(), self.encoded_options, addend, self.gain, residual, out_dtype)
        return y if addend is None else (y, total)
