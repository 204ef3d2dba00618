"""The C API in ctypes, read from its headers. Nothing here needs torch.

`wd_model_info` is `ModelInfo`, `WD_SCORE_SIGMOID` is `Scoring.SIGMOID`, `WD_MAX_TOP_K` is `MAX_TOP_K`, and the
functions are in `lib`.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._headers import Declarations

_PACKAGE = Path(__file__).resolve().parent
_declared = Declarations(_PACKAGE / "include" if (_PACKAGE / "include").exists() else _PACKAGE.parents[1] / "include")
globals().update(_declared.names)


def __getattr__(name: str) -> Any:
    """Tells type checkers that the headers supply names."""
    raise AttributeError(f"warpdecode's headers declare no {name}")


class Error(RuntimeError):
    """Any failure that the library reports."""


class InvalidArgumentError(Error, ValueError):
    """An argument has the wrong dtype, shape, device or value."""


class UnsupportedError(Error):
    """The request is well formed, but the library cannot serve it."""


class BadFileError(Error):
    """A checkpoint is missing, incomplete or malformed."""


_ERRORS: dict[int, type[Exception]] = {1: InvalidArgumentError, 2: UnsupportedError, 3: BadFileError, 5: MemoryError}


def library_path() -> Path:
    """The wheel's own library, or in a checkout the one under WD_BUILD_DIR (default: build/)."""
    bundled = _PACKAGE / "libwarpdecode.so"
    if bundled.exists():
        return bundled
    build = Path(os.environ.get("WD_BUILD_DIR") or _PACKAGE.parents[1] / "build")
    for folder in (build, build / "lib", build / "src" / "api"):
        if (folder / bundled.name).exists():
            return (folder / bundled.name).resolve()
    raise Error(f"{bundled.name} is not in {build}; run `make`, or set WD_BUILD_DIR to the build folder")


def _raise_on_failure(status: int, *_: Any) -> int:
    if status != 0:
        raise _ERRORS.get(status, Error)(lib.wd_last_error().decode(errors="replace"))
    return status


class _Library:
    """The C functions, bound on first use. Those that return a status raise on failure."""

    @functools.cached_property
    def _handle(self) -> ctypes.CDLL:
        return ctypes.CDLL(str(library_path()))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _declared.functions:
            raise AttributeError(name)
        function: Any = getattr(self._handle, name)
        function.restype, function.argtypes, returns_status = _declared.functions[name]
        if returns_status:
            function.errcheck = _raise_on_failure
        setattr(self, name, function)
        return function


lib = _Library()


@functools.cache
def format_names() -> tuple[str, ...]:
    """Every weight format, indexed by wd_format."""
    names: list[str] = []
    while (name := lib.wd_format_name(len(names))) is not None:
        names.append(name.decode())
    return tuple(names)


def format_id(name: str) -> int:
    found = ctypes.c_int32()
    lib.wd_format_from_name(name.encode(), found)
    return found.value


def layout(matrices: Any) -> Any:
    found = _declared.names["Layout"]()
    lib.wd_quantized_layout(matrices, 0, found)
    return found


def workspace_bytes(block: Any, tokens: int, top_k: int) -> int:
    found = ctypes.c_size_t()
    lib.wd_workspace_bytes(block, tokens, top_k, found)
    return found.value
