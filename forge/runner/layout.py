"""Sees a reference's values as rows by columns, as the search templates do, and lists their steps."""

import math
from collections.abc import Sequence
from typing import Any

from values import REDUCTIONS, Misfit, Shape, Value, bare

# Which of the two indices a value follows, as in campaign/search/formula.h.
_UNIFORM, _PER_ROW, _PER_COLUMN, _PER_ELEMENT = range(4)
_MOST_STEPS = 512
_UNEVEN = "its steps do not agree on what a row is"


def _reachable(outputs: Sequence[Value]) -> list[Value]:
    """But for a product's operands, which have shapes of their own."""
    found = dict.fromkeys(outputs)
    waiting = list(outputs)
    while waiting:
        value = waiting.pop()
        fresh = [] if value.op == "product" else [arg for arg in value.args if arg not in found]
        found |= dict.fromkeys(fresh)
        waiting += fresh
    return list(found)


class _Layout:
    def __init__(self, outputs: Sequence[Value]) -> None:
        values = _reachable(outputs)
        lengths = [v.detail for v in values if v.op in (*REDUCTIONS, "product", "spread_rows", "spread_columns")]
        self.size = max(value.size for value in values)
        self.columns: int = lengths[0] if lengths else math.prod(outputs[0].shape[-1:])
        if any(length != self.columns for length in lengths):
            raise Misfit(_UNEVEN)
        self.steps: list[dict[str, Any]] = []
        self.numbers: dict[tuple[Value, int], int] = {}
        self.extents: dict[int, int] = {}  # of the inputs

    def output(self, value: Value) -> dict[str, int]:
        if value.size not in (self.size, self.size // self.columns):
            raise Misfit("an output has neither a value for each element nor one for each row")
        extent = _PER_ELEMENT if value.size == self.size else _PER_ROW
        return {"step": self.number(value, extent), "extent": extent}

    def number(self, value: Value, extent: int) -> int:
        key = (bare(value), _UNIFORM if value.size == 1 else extent)
        if key not in self.numbers:
            self.numbers[key] = self.visit(*key)
        return self.numbers[key]

    def visit(self, value: Value, extent: int) -> int:
        if value.op == "spread_all":
            return self.number(value.args[0], _UNIFORM)
        if value.op in ("spread_rows", "spread_columns"):
            self.expect(extent == _PER_ELEMENT)
            return self.number(value.args[0], _PER_COLUMN if value.op == "spread_rows" else _PER_ROW)
        if value.op == "transpose":
            raise Misfit("it transposes something other than a product's right operand")
        if value.op == "product":
            self.expect(value.size == self.size)
            return self.add(_product(*value.args))
        if value.op == "constant":
            return self.add({"op": "constant", "value": value.detail.hex()})  # JSON has no infinity
        if value.op == "input":
            self.expect(self.extents.setdefault(value.detail, extent) == extent)
            return self.add({"op": "input", "input": value.detail, "extent": extent})
        if value.op in REDUCTIONS:
            self.expect(extent in (_UNIFORM, _PER_ROW))
            extent = _PER_ELEMENT if value.args[0].size == self.size else _PER_COLUMN
        return self.add({"op": value.op, "args": [self.number(arg, extent) for arg in value.args]})

    def add(self, step: dict[str, Any]) -> int:
        if step not in self.steps:
            self.steps.append(step)
        if len(self.steps) > _MOST_STEPS:
            raise Misfit(f"it has more than {_MOST_STEPS} steps")
        return self.steps.index(step)

    @staticmethod
    def expect(holds: bool) -> None:
        if not holds:
            raise Misfit(_UNEVEN)

    def measure(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """Where a kernel finds its sizes: a tensor with every element, and the first axis of a row."""
        for tensor, shape in reversed(list(enumerate(shapes))):
            for axis in range(len(shape) + 1):
                if math.prod(shape) == self.size and math.prod(shape[axis:]) == self.columns:
                    return {"tensor": tensor, "axis": axis}
        raise Misfit("no input or output is made of its rows")


def _product(left: Value, right: Value) -> dict[str, Any]:
    depth, columns = right.shape[-2:]
    transposed = bare(right).op == "transpose" and bare(right).detail == (columns, depth)
    first, second = bare(left), bare(bare(right).args[0] if transposed else right)
    if first.op != "input" or second.op != "input" or first.shape[-1:] != (depth,):
        raise Misfit("it multiplies matrices that are not plain inputs, of which only the right may be transposed")
    return {"op": "product", "left": first.detail, "right": second.detail, "transposed": transposed}


def lay_out(outputs: Sequence[Value], shapes: Sequence[Shape]) -> dict[str, Any]:
    """`shapes` are the inputs', then the outputs'. Each step comes after its arguments."""
    layout = _Layout(outputs)
    placed = [layout.output(value) for value in outputs]
    return {"steps": layout.steps, "outputs": placed, "sizes": layout.measure(shapes)}
