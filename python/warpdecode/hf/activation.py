"""In transformers an activation is code. This finds the library's activation that gives the same values, if any."""

import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..options import Activation

_ALPHAS = ("alpha", "swiglu_alpha")
_LIMITS = ("limit", "swiglu_limit")

# All that an experts module's activation may depend on: its class, its act_fn, and the values of the names above.
Signature = tuple[Any, Any, tuple[float | None, ...]]


def signature_of(module: nn.Module) -> Signature:
    """Constants alone, so that torch.compile can guard on them and run the probe while it traces."""
    act_fn = getattr(module, "act_fn", None)
    values = [getattr(module, name, None) for name in _ALPHAS + _LIMITS]
    constants = tuple([guard_scalar(value) if isinstance(value, (int, float)) else None for value in values])
    return type(module), type(act_fn) if isinstance(act_fn, nn.Module) else act_fn, constants


def _candidates(constants: dict[str, float | None], gated: bool) -> Iterator[Activation]:
    alphas = [1.0, *filter(None, (constants[name] for name in _ALPHAS))]
    limits = [None, *(limit for name in _LIMITS if 0 < (limit := constants[name] or 0) < torch.inf)]
    kinds = ("swiglu", "geglu_tanh") if gated else ("relu2",)
    return itertools.starmap(Activation, itertools.product(kinds, alphas, (0.0, 1.0), limits))


def _host_function(signature: Signature, constants: dict[str, float | None], gated: bool) -> Callable[..., Any]:
    owner, act_fn, _ = signature
    act_fn = act_fn() if isinstance(act_fn, type) else act_fn
    if not gated:
        return act_fn  # type: ignore[no-any-return]
    if not hasattr(owner, "_apply_gate"):
        return lambda fused: act_fn(fused.chunk(2, -1)[0]) * fused.chunk(2, -1)[1]
    return lambda fused: owner._apply_gate(SimpleNamespace(act_fn=act_fn, **constants), fused)


def identify(signature: Signature, gated: bool, interleaved: bool) -> Activation | None:
    constants = dict(zip(_ALPHAS + _LIMITS, signature[2], strict=True))
    magnitudes = torch.tensor([0.3, 1, 2.5, 6, 9, 20, 1000], dtype=torch.float64, device="cpu")  # past any clamp
    values = torch.cat([magnitudes, -magnitudes])
    gate, up = torch.cartesian_prod(values, values).T[:, None]
    fused = torch.stack([gate, up], -1 if interleaved else -2).flatten(1)
    try:
        expected = _host_function(signature, constants, gated)(fused if gated else up)
    except (AttributeError, TypeError):  # it depends on more than the signature holds
        return None
    for candidate in _candidates(constants, gated):
        found = candidate(gate if gated else None, up)
        if found.shape == expected.shape and torch.allclose(found, expected.double(), rtol=1e-5, atol=1e-6):
            return candidate
    return None
