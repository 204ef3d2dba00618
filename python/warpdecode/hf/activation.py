"""In transformers an activation is code. This finds the library's activation that gives the same values, if any."""

import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..options import Activation
from . import stock

_ALPHAS = ("alpha", "swiglu_alpha")
_LIMITS = ("limit", "swiglu_limit")
_CONSTANTS = (*_ALPHAS, *_LIMITS, "limit_after_act", "gate_softcap", "up_softcap")

Constants = dict[str, float | None]
# All that an experts module's activation may depend on: its _apply_gate, its act_fn, and the constants named above.
Signature = tuple[Any, Any, tuple[tuple[str, float | None], ...]]


def signature_of(module: nn.Module) -> Signature | None:
    """Constants alone, so that torch.compile can guard on them and run the probe while it traces.

    None if any of the code is the user's, which may read or do what no probe would show.
    """
    apply_gate, act_fn = getattr(type(module), "_apply_gate", None), getattr(module, "act_fn", None)
    if "_apply_gate" in module.__dict__ or not (apply_gate is None or stock.is_stock(apply_gate)):
        return None
    if not (stock.can_skip(act_fn) if isinstance(act_fn, nn.Module) else act_fn is None or stock.is_stock(act_fn)):
        return None
    values = [(name, getattr(module, name, None)) for name in _CONSTANTS]
    constants = [(name, None) for name, value in values if value is None]
    numbers = [(name, guard_scalar(value)) for name, value in values if isinstance(value, (int, float))]
    return apply_gate, type(act_fn) if isinstance(act_fn, nn.Module) else act_fn, (*constants, *numbers)


class _StandIn(SimpleNamespace):
    """Plays the module in the probe."""

    def __getattr__(self, name: str) -> NoReturn:
        raise LookupError(name)  # not AttributeError, which `getattr(self, name, default)` would swallow


def _candidates(constants: Constants, gated: bool) -> Iterator[Activation]:
    alphas = [1.0, *filter(None, map(constants.get, _ALPHAS))]
    limits = [None, *(limit for name in _LIMITS if 0 < (limit := constants.get(name) or 0) < torch.inf)]
    kinds = ("swiglu", "geglu_tanh", "swiglu_capped") if gated else ("relu2",)
    return itertools.starmap(Activation, itertools.product(kinds, alphas, (0.0, 1.0), limits))


def _host_function(signature: Signature, gated: bool) -> Callable[..., Any]:
    apply_gate, act_fn, constants = signature
    act_fn = act_fn() if isinstance(act_fn, type) else act_fn
    if not gated:
        return act_fn
    if apply_gate is None:
        return lambda fused: act_fn(fused.chunk(2, -1)[0]) * fused.chunk(2, -1)[1]
    return lambda fused: apply_gate(_StandIn(act_fn=act_fn, **dict(constants)), fused)


def identify(signature: Signature, gated: bool, interleaved: bool) -> Activation | None:
    magnitudes = torch.tensor([0.02, 0.3, 1, 2.5, 6, 9, 20, 1000], dtype=torch.float64, device="cpu")  # past any clamp
    values = torch.cat([magnitudes, -magnitudes])
    gate, up = torch.cartesian_prod(values, values).T[:, None]
    fused = torch.stack([gate, up], -1 if interleaved else -2).flatten(1)
    try:
        expected = _host_function(signature, gated)(fused if gated else up)
    except (LookupError, TypeError, RuntimeError):  # it depends on more than the signature holds
        return None
    for candidate in _candidates(dict(signature[2]), gated):
        found = candidate(gate if gated else None, up)
        if found.shape == expected.shape and torch.allclose(found, expected.double(), rtol=1e-5, atol=1e-6):
            return candidate
    return None
