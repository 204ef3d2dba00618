"""Where a model's time goes, by module and by the shapes that each was called with."""

import collections
import inspect
import statistics
from typing import Any

import torch

from ._example import Example, now
from ._problem import Shape

Signature = tuple[tuple[Shape, torch.dtype, torch.device], ...] | None  # None unless it was given only tensors
Times = dict[torch.nn.Module, dict[Signature, float]]
_RUNS = 3


def has_hooks(module: torch.nn.Module) -> bool:
    """Besides the profile's own, which a fused kernel may pass by."""
    if not module._forward_hooks and not module._forward_pre_hooks:
        return False
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != __name__ for hook in hooks)


def _signature(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    if not all(type(value) is torch.Tensor for value in (*args, *kwargs.values())):
        return None
    if kwargs:
        bound = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
        args, kwargs = bound.args[1:], bound.kwargs
    return None if kwargs or not args else tuple((tuple(value.shape), value.dtype, value.device) for value in args)


def profile(model: torch.nn.Module, example: Example) -> tuple[Times, float]:
    """The seconds of each module, which include those that it calls, and of the whole example.

    Every call counts as the median one, which a first call's loading or a pre-emption does not move.
    """
    open_calls: list[tuple[Signature, float]] = []
    calls: dict[tuple[torch.nn.Module, Signature], list[float]] = collections.defaultdict(list)

    def enter(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        open_calls.append((_signature(module, args, kwargs), now()))

    def leave(module: torch.nn.Module, *_: Any) -> None:
        signature, start = open_calls.pop()
        calls[module, signature].append(now() - start)

    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    hooks = [module.register_forward_pre_hook(enter, with_kwargs=True) for module in modules]
    hooks += [module.register_forward_hook(leave) for module in modules]
    try:
        total = statistics.median(example.run(model)[1] for _ in range(_RUNS))
    finally:
        for hook in hooks:
            hook.remove()
    times: Times = collections.defaultdict(dict)
    for (module, signature), seconds in calls.items():
        times[module][signature] = statistics.median(seconds) * len(seconds) / _RUNS
    return times, total
