"""Turns the declarations that pycparser finds in the public headers into ctypes."""

import ctypes
import graphlib
import os
import re
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from pycparser import CParser, c_ast

_SCALARS: dict[str, Any] = {
    "size_t": ctypes.c_size_t,
    **{f"{sign}int{bits}_t": getattr(ctypes, f"c_{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
# pycparser takes preprocessed C, and a wheel runs where there is no compiler.
_PREPROCESSED = re.compile(r"/\*.*?\*/|//[^\n]*|^#ifdef __cplusplus.*?^#endif|^#[^\n]*|\bWD_API\b", re.S | re.M)


class Prototype(NamedTuple):
    result: Any
    arguments: list[Any]
    returns_status: bool


class Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


def _source(folder: Path) -> str:
    texts = {path.name: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.h"))}
    includes = {name: re.findall(r"#include <warpdecode/(.*)>", text) for name, text in texts.items()}
    ordered = "".join(texts[name] for name in graphlib.TopologicalSorter(includes).static_order())
    return "".join(f"typedef int {name};" for name in _SCALARS) + _PREPROCESSED.sub("", ordered)


def _class_name(typedef: str) -> str:
    return typedef.removeprefix("wd_").title().replace("_", "").replace("Dtype", "DType")


class Declarations:
    """`names` holds the structs, enums and constants by their Python names, and `functions` the prototypes."""

    def __init__(self, include: Path) -> None:
        self.names: dict[str, Any] = {}
        self.functions: dict[str, Prototype] = {}
        self._constants: dict[str, int] = {}
        self._types = _SCALARS | {"void": None, "char": ctypes.c_char, "float": ctypes.c_float}
        self._types |= {"double": ctypes.c_double}
        for node in CParser().parse(_source(include / "warpdecode")).ext[len(_SCALARS) :]:
            if isinstance(node, c_ast.Typedef):
                self._add_type(node.name, node.type.type)
            elif isinstance(node.type, c_ast.Enum):
                self.names |= self._enumerators(node.type)
            else:
                self._add_function(node.name, node.type)

    def _value(self, node: Any) -> int:
        if isinstance(node, c_ast.BinaryOp) and node.op == "<<":
            return self._value(node.left) << self._value(node.right)
        if isinstance(node, c_ast.UnaryOp) and node.op == "-":
            return -self._value(node.expr)
        return self._constants[node.name] if isinstance(node, c_ast.ID) else int(node.value, 0)

    def _enumerators(self, enum: Any) -> dict[str, int]:
        values, value = {}, -1
        for member in enum.values.enumerators:
            value = value + 1 if member.value is None else self._value(member.value)
            values[member.name.removeprefix("WD_")] = self._constants[member.name] = value
        return values

    def _add_type(self, typedef: str, node: Any) -> None:
        name = _class_name(typedef)
        if isinstance(node, c_ast.Enum):
            values = self._enumerators(node)
            common = os.path.commonprefix(list(values))  # noqa: RUF071 - these are not paths
            prefix = common[: common.rfind("_") + 1] or f"{name.upper()}_"
            self.names[name] = IntEnum(name, {key.removeprefix(prefix): value for key, value in values.items()})
            self._types[typedef] = ctypes.c_int32
        elif node.decls is None:  # an opaque handle
            self._types[typedef] = None
        else:
            fields = [(field.name, self._ctype(field.type)) for field in node.decls]
            base = Sized if fields[0][0] == "size" else ctypes.Structure
            self.names[name] = self._types[typedef] = type(name, (base,), {"_fields_": fields})

    def _add_function(self, name: str, node: Any) -> None:
        arguments = [self._ctype(argument.type, is_argument=True) for argument in node.args.params]
        returns_status = getattr(node.type.type, "names", None) == ["wd_status"]
        self.functions[name] = Prototype(self._ctype(node.type), [kind for kind in arguments if kind], returns_status)

    def _ctype(self, node: Any, is_argument: bool = False) -> Any:
        if isinstance(node, c_ast.ArrayDecl):
            return self._ctype(node.type) * self._value(node.dim)
        if not isinstance(node, c_ast.PtrDecl):
            return self._types[" ".join(node.type.names)]
        target = self._ctype(node.type)
        if target is ctypes.c_char:
            return ctypes.c_char_p
        # Data may be on a device, so it is passed as an address. Structs and results are in host memory.
        is_result = is_argument and "const" not in node.type.quals
        is_typed = target and (
            is_result or isinstance(node.type, c_ast.PtrDecl) or issubclass(target, ctypes.Structure)
        )
        return ctypes.POINTER(target) if is_typed else ctypes.c_void_p
