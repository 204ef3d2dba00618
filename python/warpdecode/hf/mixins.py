"""Puts our class ahead of a module's own. The module stays the same object, with its hooks and its settings."""

import functools
from typing import Any

from torch import nn


class Mixin(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle finds a class by its name, which a mixed one has in no module."""
        reduced = super().__reduce_ex__(max(protocol, 2))
        return (_new, type(self).__bases__, *reduced[2:]) if "warpdecode_host" in vars(type(self)) else reduced


@functools.cache
def _mixed_class(mixin: type, host: type) -> type[nn.Module]:
    return type(f"Warpdecode{host.__name__}", (mixin, host), {"warpdecode_host": host})


def _new(mixin: type, host: type) -> nn.Module:
    return object.__new__(_mixed_class(mixin, host))


def host_class(module: Any) -> type:
    return getattr(type(module), "warpdecode_host", type(module))


def _set_class(module: Any, kind: type[nn.Module]) -> None:
    # A device map's hook holds the former class's method.
    rebinds = getattr(getattr(module, "_old_forward", None), "__func__", None) is type(module).forward
    module.__class__ = kind
    if rebinds:
        module._old_forward = kind.forward.__get__(module)


def mix_in(module: nn.Module, mixin: type[Mixin]) -> None:
    if not isinstance(module, mixin):
        _set_class(module, _mixed_class(mixin, type(module)))  # type: ignore[arg-type]


def mix_out(module: nn.Module) -> None:
    _set_class(module, host_class(module))
