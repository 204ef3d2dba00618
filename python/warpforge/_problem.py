"""Writes a problem's files from a reference and example inputs, and finds which of their axes may vary."""

import dataclasses
import json
import keyword
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from . import Error
from ._abi import DTYPE_NAMES, name_of

Shape = tuple[int, ...]
Sizes = dict[str, int]  # of the variable axes
Measure = Callable[[list[Shape]], list[Shape]]  # from the inputs' shapes to the outputs'


@dataclasses.dataclass(frozen=True)
class Extent:
    """A factor times the sizes of some variable axes."""

    factor: int
    axes: tuple[str, ...] = ()

    def at(self, sizes: Sizes) -> int:
        return self.factor * math.prod(sizes[axis] for axis in self.axes)

    def terms(self) -> list[str]:
        return [*self.axes] if self.factor == 1 and self.axes else [*self.axes, str(self.factor)]

    def name(self) -> str:
        return "_x_".join(self.terms()) if self.axes else f"n{self.factor}"

    def declaration(self) -> dict[str, Any]:
        if not self.axes:
            return {"type": "const", "value": self.factor}
        return {"type": "var"} if len(self.terms()) == 1 else {"type": "expr", "expression": " * ".join(self.terms())}


Extents = list[list[Extent]]  # of several tensors


def shapes_at(tensors: Extents, sizes: Sizes) -> list[Shape]:
    return [tuple(extent.at(sizes) for extent in tensor) for tensor in tensors]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shapes of a reference's tensors, in terms of the axes that may vary."""

    inputs: Extents
    outputs: Extents
    example: Sizes

    def fit(self, shapes: Sequence[Shape], measure: Measure) -> Sizes | None:
        """None unless inputs of these shapes fit, and their outputs do too."""
        pairs = (pair for both in zip(self.inputs, shapes, strict=False) for pair in zip(*both, strict=False))
        sizes = self.example | {extent.axes[0]: size for extent, size in pairs if extent.axes}
        fits = shapes_at(self.inputs, sizes) == list(shapes) and shapes_at(self.outputs, sizes) == measure(list(shapes))
        return sizes if fits else None

    def held_out(self) -> list[Sizes]:
        # One axis shrinks while the next grows, so that neither can be taken for the other.
        others = [_other_sizes(size)[:: (-1) ** index] for index, size in enumerate(self.example.values())]
        return [dict(zip(self.example, sizes, strict=True)) for sizes in zip(*others, strict=True)]


def _other_sizes(size: int) -> tuple[int, int]:
    """Odd ones, which leave a tail after any tile."""
    return (size * 3 // 8 | 1, size + 3 | 1) if size >= 8 else (size + 2 | 1, 2 * size + 5)


def _with_axis(layout: Layout, axis: str, dimension: int, carriers: Iterable[int], measure: Measure) -> Layout | None:
    """None unless the reference runs at other sizes of it, with outputs that stay the same or grow in proportion."""
    size = layout.inputs[0][dimension].factor
    inputs = [list(tensor) for tensor in layout.inputs]
    for index in carriers:
        inputs[index][dimension] = Extent(1, (axis,))
    wider = Layout(inputs, [], layout.example | {axis: size})
    try:
        found = [(sizes, measure(shapes_at(inputs, sizes))) for sizes in wider.held_out()]
    except Exception:  # the reference's own way of refusing a size
        return None
    sizes, shapes = found[0]
    outputs = [
        [
            extent if extent.at(sizes) == seen else Extent(extent.factor // size, (*extent.axes, axis))
            for extent, seen in zip(tensor, shape, strict=False)
        ]
        for tensor, shape in zip(layout.outputs, shapes, strict=False)
    ]
    found.append((wider.example, shapes_at(layout.outputs, layout.example)))
    fits = all(shapes_at(outputs, sizes) == shapes for sizes, shapes in found)
    return dataclasses.replace(wider, outputs=outputs) if fits else None


def find_layout(shapes: list[Shape], arguments: int, measure: Measure, taken: Iterable[str]) -> Layout:
    """Tries the first input's leading axis, and its second if it has three.

    The first `arguments` inputs may carry an axis, and the others are weights. No axis gets a name that is `taken`.
    """
    inputs, outputs = ([[Extent(size) for size in shape] for shape in side] for side in (shapes, measure(shapes)))
    layout = Layout(inputs, outputs, {})
    first = shapes[0] if arguments else ()
    for dimension, name in enumerate(("batch", "tokens")[: 2 if len(first) == 3 else min(len(first), 1)]):
        axis = fresh_name(name, taken)
        alike = tuple(i for i in range(arguments) if shapes[i][dimension : dimension + 1] == (first[dimension],))
        same_rank = tuple(i for i in alike if len(shapes[i]) == len(first))
        for carriers in dict.fromkeys([alike, same_rank, (0,)] if first[dimension] else []):
            if wider := _with_axis(layout, axis, dimension, carriers, measure):
                layout = wider
                break
    return layout


def fresh_name(wish: str, taken: Iterable[str]) -> str:
    """An identifier that is not taken, and that no constant axis could have."""
    name, used = re.sub(r"\W", "_", wish, flags=re.ASCII), set(taken)
    name = f"layer{name}" if name[0].isdigit() else name
    while name in used or keyword.iskeyword(name) or re.fullmatch(r"n\d+", name):
        name += "_"
    return name


def as_tensors(returned: Any) -> list[torch.Tensor]:
    if isinstance(returned, torch.Tensor):
        return [returned]
    if type(returned) in (tuple, list) and len(returned) > 1 and all(isinstance(v, torch.Tensor) for v in returned):
        return list(returned)
    raise Error(f"it returns a {type(returned).__name__}, not a tensor or a tuple of several")


@dataclasses.dataclass
class Problem:
    name: str
    description: str
    reference: str
    inputs: dict[str, Any]  # in argument order: a tensor's dtype, or a scalar's value
    outputs: list[torch.dtype]
    layout: Layout  # of the tensors
    workloads: list[Sizes]
    rules: dict[str, Any]  # for warpforge.json
    generator: str | None = None  # the function of the reference that draws the tensors

    def write(self, folder: Path) -> None:
        files = {
            "definition.json": json.dumps(self._definition(), indent=2) + "\n",
            "workload.jsonl": self._lines(self.workloads),
            "held_out.jsonl": self._lines([sizes for sizes in self.layout.held_out() if sizes not in self.workloads]),
            "warpforge.json": json.dumps({"version": 1} | self.rules, indent=2) + "\n",
        }
        folder.mkdir(parents=True)
        for name, text in files.items():
            if text:
                (folder / name).write_text(text)

    def _definition(self) -> dict[str, Any]:
        axes: dict[str, Any] = {}

        def describe(name: str, dtype: torch.dtype, extents: list[Extent]) -> dict[str, Any]:
            if name_of(dtype) not in DTYPE_NAMES:
                raise Error(f"'{name}' is {name_of(dtype)}, which a problem cannot hold")
            axes.update({extent.name(): extent.declaration() for extent in extents})
            return {"shape": [extent.name() for extent in extents], "dtype": name_of(dtype)}

        tensors, inputs, outputs = iter(self.layout.inputs), {}, {}
        for name, value in self.inputs.items():
            if isinstance(value, torch.dtype):
                inputs[name] = describe(name, value, next(tensors))
            else:
                inputs[name] = {"shape": None, "dtype": {bool: "bool", int: "int64"}.get(type(value), "float32")}
        for index, (dtype, extents) in enumerate(zip(self.outputs, self.layout.outputs, strict=True)):
            name = fresh_name(f"output{index}" if len(self.outputs) > 1 else "output", inputs)
            outputs[name] = describe(name, dtype, extents)
        definition = {"name": self.name, "description": self.description, "axes": axes}
        entry = {"custom_inputs_entrypoint": self.generator} if self.generator else {}
        return definition | entry | {"inputs": inputs, "outputs": outputs, "reference": self.reference}

    def _lines(self, workloads: list[Sizes]) -> str:
        drawn = {"type": "custom" if self.generator else "random"}
        inputs = {
            name: drawn if isinstance(value, torch.dtype) else {"type": "scalar", "value": value}
            for name, value in self.inputs.items()
        }
        lines = (
            {"uuid": "-".join([self.name, *map(str, sizes.values())]), "axes": sizes, "inputs": inputs}
            for sizes in workloads
        )
        return "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines)
