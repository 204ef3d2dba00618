"""Whether modules are still what transformers builds, so that the library may run in their place.

All but `snapshot` run on every call, and are traced by torch.compile, which then guards on what they read.
"""

import functools
import sys
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as torch_module
from transformers.utils import output_capturing

from .mixins import host_class

_SETTING_TYPES = (bool, int, float, str, type(None), FunctionType)
_ABSENT = "<absent>"


def package_of(function: Any) -> str:
    """Where its code was written, which `functools.wraps` does not hide."""
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0]


@functools.lru_cache(1024)
def _is_stock(function: Any, owner: type | None) -> bool:
    if owner is not None and function.__qualname__.partition(".")[0] not in (base.__name__ for base in owner.__mro__):
        return False
    while function is not None:
        package, function = package_of(function), getattr(function, "__wrapped__", None)
        # Where `kernels` is installed, transformers has it wrap methods, whether or not any kernel is in use.
        if package not in ("torch", "transformers") and (package != "kernels" or function is None):
            return False
    return True


@torch.compiler.assume_constant_result
def _is_stock_constant(function: Any, owner: type | None) -> bool:
    return _is_stock(function, owner)


def is_stock(function: Any, owner: type | None = None) -> bool:
    """Whether torch or transformers wrote a function and all that it wraps; with `owner`, as a method of that class."""
    return isinstance(function, FunctionType) and _is_stock_constant(function, owner)


def is_plain_tensor(tensor: Any) -> bool:
    """Not a shard, a quantised tensor or any other subclass with operators of its own."""
    return type(tensor) in (nn.Parameter, Tensor, FakeTensor)


def is_hooked(module: nn.Module) -> bool:
    """transformers leaves its recording hooks in place for good. They count only while it collects outputs."""
    if not module._forward_hooks or module._forward_pre_hooks:
        return bool(module._forward_pre_hooks)
    if torch.compiler.is_compiling() or output_capturing._active_collector.get():
        return True
    return any(
        getattr(hook, "__module__", None) != output_capturing.__name__ for hook in module._forward_hooks.values()
    )


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks) or bool(torch_module._global_forward_pre_hooks)


def has_own_forward(module: nn.Module) -> bool:
    """Whether `forward` was replaced on this one module, other than by a device map that only moves its inputs."""
    forward = module.__dict__.get("forward")
    if forward is None:
        return False
    hook = module.__dict__.get("_hf_hook")
    return not (
        type(hook).__name__ == "AlignDevicesHook"
        and not hook.offload  # type: ignore[union-attr]
        and getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks"
        and getattr(module._old_forward, "__func__", None) is type(module).forward
    )


def changed_method(module: nn.Module, methods: tuple[str, ...] = ("forward",)) -> str | None:
    """The first that is not stock. A `forward` on the module itself is left to `has_own_forward`."""
    kind = host_class(module)
    for name in methods:
        if not is_stock(getattr(kind, name), kind) or (name != "forward" and name in module.__dict__):
            return name
    return None


def can_skip(module: nn.Module) -> bool:
    """Whether calling the module would run stock code and nothing else."""
    return not is_hooked(module) and not has_own_forward(module) and changed_method(module) is None


class Part(NamedTuple):
    """One module of a tree, as it should be. `label` names it in a reason."""

    path: tuple[str, ...]
    label: str
    kind: type
    methods: tuple[str, ...]
    helpers: tuple[tuple[str, tuple[str, ...]], ...]  # other functions that those call: a Python module, and a path
    settings: tuple[tuple[str, Any], ...]


Snapshot = tuple[Part, ...]


def _methods_of(kind: type) -> tuple[str, ...]:
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    names = {name for base in own for name, value in vars(base).items() if isinstance(value, FunctionType)}
    return tuple(sorted(names - {"__init__", "extra_repr", "reset_parameters"} | {"forward"}))


def _helpers_of(kind: type, methods: tuple[str, ...]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    inherited = [base for base in kind.__mro__[1:] if "forward" in vars(base) and base is not nn.Module]
    helpers: list[tuple[str, tuple[str, ...]]] = [(base.__module__, (base.__name__, "forward")) for base in inherited]
    for function in (getattr(kind, name) for name in methods):
        if isinstance(function, FunctionType):
            scope = function.__globals__
            names = [name for name in function.__code__.co_names if isinstance(scope.get(name), FunctionType)]
            helpers += [(scope["__name__"], (name,)) for name in names]
    return tuple(helpers)


def snapshot(root: nn.Module, skip: tuple[str, ...] = ()) -> Snapshot:
    """The types and plain settings of a tree, without the children named in `skip`. Tensors are not recorded."""
    parts = []
    for name, module in root.named_modules():
        path = tuple(name.split(".")) if name else ()
        if path and path[0] in skip:
            continue
        kind, methods = host_class(module), _methods_of(host_class(module))
        settings = {
            key: value
            for key, value in vars(module).items()
            if isinstance(value, _SETTING_TYPES) and not key.startswith("_") and key not in ("training", "forward")
        }
        codes = [getattr(getattr(kind, method), "__code__", None) for method in methods]
        if any(code is not None and "training" in code.co_names for code in codes):
            settings["training"] = False
        parts.append(
            Part(path, name or "the block", kind, methods, _helpers_of(kind, methods), tuple(settings.items()))
        )
    return tuple(parts)


def find(root: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        root = getattr(root, name, None)
    return root


def difference(root: nn.Module, expected: Snapshot) -> str | None:
    """How a tree departs from a snapshot or from stock code, if it does. The root's own hooks do not count."""
    if has_global_hooks():
        return "a hook watches every module"
    for part in expected:
        module = find(root, part.path)
        if host_class(module) is not part.kind:
            return f"{part.label} is not a {part.kind.__name__}"
        if part.path and is_hooked(module):
            return f"a hook watches {part.label}"
        method = "forward" if part.path and has_own_forward(module) else changed_method(module, part.methods)
        if method is not None:
            return f"{part.label} has a {method} that is not transformers' own"
        for module_name, path in part.helpers:
            if not is_stock(find(sys.modules.get(module_name), path)):
                return f"{part.label} calls a {path[-1]} that is not transformers' own"
        for name, value in part.settings:
            found = getattr(module, name, _ABSENT)
            if isinstance(found, Tensor) or found != value:
                return f"{part.label} has another {name} than its config gives"
    return None
