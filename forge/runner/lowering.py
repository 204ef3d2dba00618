"""PyTorch's ATen operators as primitive steps. Each keeps a NaN as PyTorch does, and avoids cancellation near zero.

A rule takes the operator's arguments. Its result is then given the shape and type that the trace recorded.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from values import Misfit, Operand, Value, apply, bare, lift, permute, product, reduce, rounded, spread, view

Axes = int | Sequence[int] | None
_EXACT_INTEGERS = 1 << 24  # in float32

_abs, _sqrt, _exp, _expm1, _log, _log1p, _tanh, _erf, _where, _maximum = (
    functools.partial(apply, op)
    for op in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "where", "maximum")
)


def _is(operand: Operand | None, number: float) -> bool:
    return not isinstance(operand, Value) and operand == number


def _scaled(x: Operand, factor: Operand) -> Value:
    return lift(x) if _is(factor, 1) else lift(x) * factor


def _minimum(a: Operand, b: Operand) -> Value:
    return apply("minimum", a, b)


def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _as_held(op: str, *operands: Operand) -> Value:
    """A step that jumps sees its operands as the reference does: rounded to their common type."""
    values = [lift(operand) for operand in operands]
    tensors = [value for value in values if value.shape] or values
    dtype = functools.reduce(torch.promote_types, (value.dtype for value in tensors))
    small = [bare(value).op == "constant" and abs(bare(value).detail) < _EXACT_INTEGERS for value in values]
    if dtype in (torch.int32, torch.int64) and not any(small):
        raise Misfit("it computes with integers")
    return apply(op, *(rounded(value, dtype) for value in values))


def _divide(x: Value, y: Operand, rounding_mode: None = None) -> Value:
    if rounding_mode is not None:
        raise Misfit("it divides with rounding")
    if bare(x).op == "sum" and _is(y, bare(x).detail):  # which holds for a row of any length
        return Value("mean", bare(x).args, x.shape, detail=y)
    return x / y


def _power(x: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value) or abs(exponent) not in (0.5, 1, 2, 3, 4):
        return apply("pow", x, exponent)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    return _sqrt(x) if exponent == 0.5 else functools.reduce(Value.__mul__, [lift(x)] * int(exponent))


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + _exp(-x))


def _softplus(x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    z = _scaled(x, beta)
    smooth = _log1p(_exp(z))
    return _where(z > threshold, x, smooth if _is(beta, 1) else smooth / beta)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return 0.5 * x * (1 + _erf(math.sqrt(0.5) * x))
    return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return _scaled(_where(x > 0, x, _scaled(_expm1(_scaled(x, input_scale)), alpha)), scale)


def _xlogy(x: Operand, y: Operand) -> Value:
    return _where(apply("eq", x, 0) * apply("eq", y, y), 0, x * _log(y))


def _reduction(op: str) -> Callable[..., Value]:
    def rule(x: Value, axes: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
        return -reduce("max", -x, axes) if op == "min" else reduce(op, x, axes)

    return rule


def _extreme(op: str) -> Callable[..., Any]:
    def rule(x: Value, axis: int | None = None, keepdim: bool = False) -> Any:
        found = _reduction(op)(x, axis)
        return found if axis is None else (found, Misfit(f"it uses the indices that {op} gives"))

    return rule


def _variance(x: Value, axes: Axes = None, correction: float | None = None, keepdim: bool = False) -> Value:
    centred = x - reduce("mean", x, axes)
    if _is(correction, 0):
        return reduce("mean", centred * centred, axes)
    total = reduce("sum", centred * centred, axes)
    count = apply("columns", total) if total.op == "sum" else lift(1)
    return total / _maximum(count - (1 if correction is None else correction), 0)


def _norm(x: Value, order: float = 2, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if isinstance(order, Value) or order <= 0:
        raise Misfit("it takes a norm whose order is not a positive constant")
    if order == math.inf:
        return reduce("max", _abs(x), axes)
    return _power(reduce("sum", _power(x if order == 2 else _abs(x), order), axes), 1 / order)


def _softmax(x: Value, axis: int, half_to_float: bool) -> Value:
    raised = _exp(x - reduce("max", x, axis))
    return raised * (1 / reduce("sum", raised, axis))


def _log_softmax(x: Value, axis: int, half_to_float: bool) -> Value:
    shifted = x - reduce("max", x, axis)
    return shifted - _log(reduce("sum", _exp(shifted), axis))


def _logsumexp(x: Value, axes: Axes, keepdim: bool = False) -> Value:
    largest = reduce("max", x, axes)
    shift = _where(apply("eq", _abs(largest), math.inf), 0, largest)
    return shift + _log(reduce("sum", _exp(x - shift), axes))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: Operand) -> tuple[Value, Value, Value]:
    axes = range(-len(shape), 0)
    mean = reduce("mean", x, axes)
    scale = 1 / _sqrt(_variance(x, axes, 0) + eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


def _batch_norm(x: Value, *arguments: Any) -> tuple[Value, Misfit, Misfit]:
    """Instance norm comes as this too, with a batch of one."""
    *vectors, training, _, eps = arguments
    weight, bias, mean, variance = (v and view(v, (v.size, *[1] * (len(x.shape) - 2))) for v in vectors)
    if training:
        if mean is not None:
            raise Misfit("it updates a batch norm's statistics")
        axes = [0, *range(2, len(x.shape))]
        mean, variance = reduce("mean", x, axes), _variance(x, axes, 0)
    unused = Misfit("it uses a batch norm's statistics")
    return _affine((x - mean) * (1 / _sqrt(variance + eps)), weight, bias), unused, unused


def _loss(each: Value, reduction: int) -> Value:
    return reduce(("mean", "sum")[reduction - 1], each, None) if reduction else each


def _huber(x: Value, target: Value, delta: Operand) -> Value:
    size = _abs(x - target)
    return _where(size < delta, 0.5 * size * size, (size - 0.5 * delta) * delta)


def _smooth_l1(x: Value, target: Value, reduction: int = 1, beta: Operand = 1) -> Value:
    return _loss(_abs(x - target) if _is(beta, 0) else _huber(x, target, beta) / beta, reduction)


def _cast(x: Value, dtype: torch.dtype | None = None, **placement: Any) -> Value:
    if dtype not in (None, x.dtype, torch.bool) and x.dtype != torch.bool and not dtype.is_floating_point:
        raise Misfit(f"it casts to {dtype}")
    return apply("ne", x, 0) if dtype == torch.bool else rounded(x, dtype or x.dtype)


def _transpose(x: Value, first: int, second: int) -> Value:
    axes = list(range(len(x.shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


def _expand(x: Value, shape: Sequence[int], implicit: bool = False) -> Value:
    return spread(x, tuple(x.shape[i - len(shape)] if extent == -1 else extent for i, extent in enumerate(shape)))


def _same(x: Value, *_: Any, **__: Any) -> Value:
    """For an operator that moves no element. One that drops some, such as a real slice, is refused for its size."""
    return x


def _filled(number: float) -> Callable[..., Value]:
    return lambda *_, **__: lift(number)


_PRIMITIVES = (
    *("abs", "neg", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "erf", "erfc"),
    *("asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "maximum", "minimum", "mul", "where"),
)
_VIEWS = ("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "clone", "lift_fresh_copy", "slice")

# These may give integers, since they only pass on what they are given.
MOVES = {*_VIEWS, "expand", "_to_copy", "where", "scalar_tensor", "full", "full_like", "zeros_like", "ones_like"}

RULES: dict[str, Callable[..., Any]] = {
    **{op: functools.partial(apply, op) for op in _PRIMITIVES},
    **{op: functools.partial(_as_held, op) for op in ("lt", "le", "eq", "ne", "floor", "ceil", "trunc", "round")},
    **dict.fromkeys(_VIEWS, _same),
    "_to_copy": _cast,
    "expand": _expand,
    "permute": permute,
    "transpose": _transpose,
    "t": lambda x: _transpose(x, 0, -1),
    "scalar_tensor": lambda number, **_: lift(number),
    **dict.fromkeys(("full", "full_like"), lambda _, number, **__: lift(number)),
    **dict.fromkeys(("zeros", "zeros_like"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like"), _filled(1)),
    # Arithmetic
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "div": _divide,
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / _sqrt(x),
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: _log(x) * (1 / math.log(2)),
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "xlogy": _xlogy,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a, value) / b,
    "lerp": lambda a, b, weight: _where(_abs(weight) < 0.5, a + (b - a) * weight, b - (b - a) * (1 - weight)),
    "sign": lambda x: (x > 0) - (x < 0),
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    # Masks, which are 0 or 1
    "gt": lambda x, y: _as_held("lt", y, x),
    "ge": lambda x, y: _as_held("le", y, x),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", _abs(x), math.inf),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: apply("eq", x, 0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda x, y: _where(x, y, 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda x, y: _where(x, 1, y)),
    "masked_fill": lambda x, mask, number: _where(mask, number, x),
    # Activations
    "relu": lambda x: _maximum(x, 0),
    **dict.fromkeys(("leaky_relu", "_prelu_kernel"), lambda x, slope=0.01: _where(x > 0, x, x * slope)),
    "threshold": lambda x, threshold, number: _where(apply("le", x, threshold), number, x),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (1 + _exp(-x)),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "mish": lambda x: x * _tanh(_softplus(x)),
    "log_sigmoid_forward": lambda x: (_minimum(x, 0) - _log1p(_exp(-_abs(x))), Misfit("it uses a scratch buffer")),
    # Reductions
    **{name: _reduction(op) for name, op in {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}.items()},
    "max": _extreme("max"),
    "min": _extreme("min"),
    "var": _variance,
    "std": lambda *args, **kwargs: _sqrt(_variance(*args, **kwargs)),
    "var_mean": lambda x, axes=None, **kwargs: (_variance(x, axes, **kwargs), reduce("mean", x, axes)),
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "native_layer_norm": _layer_norm,
    "native_batch_norm": _batch_norm,
    "mse_loss": lambda x, target, reduction=1: _loss(_power(x - target, 2), reduction),
    "huber_loss": lambda x, target, reduction=1, delta=1: _loss(_huber(x, target, delta), reduction),
    "smooth_l1_loss": _smooth_l1,
    # Matrix products
    "mm": product,
    "bmm": product,
    "mv": lambda matrix, vector: product(matrix, view(vector, (vector.size, 1))),
    "addmm": lambda bias, a, b, beta=1, alpha=1: _scaled(product(a, b), alpha) + _scaled(bias, beta),
}
