"""Reads a reference through torch.fx, on tensors that hold no data, for the search worker's templates."""

import ctypes
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import native
from inputs import Json
from layout import lay_out
from lowering import MOVES, RULES
from values import Misfit, Value, apply, lift, spread, unrounded, view

_HELD = (torch.float32, torch.float16, torch.bfloat16, torch.bool)
_COMPARISONS = ("lt", "le", "eq", "ne")
_READS_DATA = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)


class _Scalar(float):
    """Stands in for a scalar input. The trace holds only its unlikely value, which `known` leads back from."""

    known: dict[float, Value]

    def __new__(cls, number: float, value: Value, known: dict[float, Value]) -> "_Scalar":
        scalar = super().__new__(cls, number)
        scalar.known = known
        known[number] = known[ctypes.c_float(number).value] = value  # some operators round it first
        return scalar

    def follow(self, op: str, function: Callable[..., float], *operands: Any) -> Any:
        if not all(isinstance(operand, int | float) for operand in operands):
            return NotImplemented
        numbers = [float(operand) for operand in operands]
        return _Scalar(function(*numbers), apply(op, *(self.known.get(n, n) for n in numbers)), self.known)

    def __neg__(self) -> Any:
        return self.follow("neg", operator.neg, self)

    def __bool__(self) -> bool:
        raise Misfit("it branches on a scalar input")

    def compare(self, other: Any) -> Any:
        return bool(self) if isinstance(other, int | float) else NotImplemented

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = compare
    __hash__ = float.__hash__


for _op, _name in {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "pow": "pow"}.items():
    _function = getattr(operator, _name)
    setattr(_Scalar, f"__{_name}__", lambda a, b, op=_op, function=_function: a.follow(op, function, a, b))
    setattr(_Scalar, f"__r{_name}__", lambda a, b, op=_op, function=_function: a.follow(op, function, b, a))


@contextmanager
def _following_sqrt() -> Iterator[None]:
    sqrt = math.sqrt
    math.sqrt = lambda x: x.follow("sqrt", sqrt, x) if isinstance(x, _Scalar) else sqrt(x)
    try:
        yield
    finally:
        math.sqrt = sqrt


def _as_recorded(result: Any, name: str, recorded: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_as_recorded(one, name, like) for one, like in zip(result, recorded, strict=True))
    if isinstance(result, Misfit):
        return result
    shape = tuple(recorded.shape)
    if result.size != recorded.numel():
        if name == "slice":
            raise Misfit("it slices a tensor")
        result = spread(result, shape)
    passes_on = name in MOVES and recorded.dtype in (torch.int32, torch.int64)
    if recorded.dtype not in _HELD and not passes_on and not (recorded.dtype == torch.float64 and not shape):
        raise Misfit(f"it computes in {native.name_of(recorded.dtype)}")
    if recorded.dtype == torch.bool and name not in MOVES and result.op not in _COMPARISONS:
        result = apply("ne", result, 0)
    return view(result, shape, recorded.dtype)


class _Reader:
    """A step beyond the templates is held as a Misfit, which matters only if an output depends on it."""

    def __init__(self, module: torch.fx.GraphModule, tensors: Sequence[Value], scalars: dict[float, Value]) -> None:
        self.module = module
        self.scalars = scalars
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.values: dict[torch.fx.Node, Any] = dict(zip(self.inputs, tensors, strict=True))
        self.owners = {node: node for node in module.graph.nodes}  # of each one's memory

    def read(self) -> list[Value]:
        *steps, output = self.module.graph.nodes
        for node in steps[len(self.inputs) :]:
            try:
                self.values[node] = self.evaluate(node)
            except Misfit as misfit:
                self.values[node] = misfit
            self.follow_memory(node)
        return [lift(value) for value in self.resolve(output.args[0])]

    def resolve(self, arguments: Any) -> Any:
        def one(argument: Any) -> Any:
            if isinstance(argument, float):
                return self.scalars.get(float(argument), float(argument))
            value = self.values[argument] if isinstance(argument, torch.fx.Node) else argument
            if isinstance(value, Misfit):
                raise value
            return value

        return torch.fx.node.map_aggregate(arguments, one)

    def evaluate(self, node: torch.fx.Node) -> Any:
        if node.op == "get_attr":
            tensor = getattr(self.module, str(node.target))
            if tensor.numel() != 1:
                raise Misfit("it uses a tensor that is not among its inputs")
            return view(lift(self.resolve(float(tensor))), tensor.shape, tensor.dtype)
        if node.target is operator.getitem:
            source, index = node.args
            assert isinstance(source, torch.fx.Node)
            results = self.values[source]
            return results if isinstance(results, Misfit) else results[index]
        namespace, name, overload = [*str(node.target).split("."), "", ""][:3]
        name = name.removesuffix("_")
        args, kwargs = self.resolve(node.args), self.resolve(node.kwargs)
        if namespace != "aten" or name not in RULES:
            raise Misfit(f"it calls {name or namespace}")
        if overload == "dtype":
            raise Misfit("it reads the bits of a tensor")
        try:
            return _as_recorded(RULES[name](*args, **kwargs), name, node.meta["val"])
        except TypeError:
            raise Misfit(f"it calls {name} with options that the templates lack") from None

    def follow_memory(self, node: torch.fx.Node) -> None:
        schema = getattr(node.target, "_schema", None)
        if node.target is operator.getitem or getattr(node.target, "is_view", False) or "_unsafe_view" in node.name:
            self.owners[node] = self.owners[node.all_input_nodes[0]]
        for position, parameter in enumerate(schema.arguments if schema else []):
            if parameter.alias_info is None or not parameter.alias_info.is_write:
                continue
            written = node.args[position] if position < len(node.args) else node.kwargs.get(parameter.name)
            torch.fx.map_arg(written, lambda target: self.overwrite(target, node))

    def overwrite(self, target: torch.fx.Node, writer: torch.fx.Node) -> None:
        owner = self.owners[writer] = self.owners[target]
        if owner in self.inputs:
            raise Misfit("it changes an input")
        for node in self.values:
            if node is not writer and self.owners[node] is owner:
                self.values[node] = Misfit("it changes a tensor through a view")


def _trace(run: Callable[..., Any], definition: Json, shapes: Json, mode: FakeTensorMode, seed: int) -> Json:
    scalars: dict[float, Value] = {}
    arguments: list[Any] = []
    tensors: list[Value] = []
    for index, (name, spec) in enumerate(definition["inputs"].items()):
        if spec["shape"] is None:
            arguments.append(_Scalar(1 / math.log(20 + 2 * index + seed), Value("input", detail=index), scalars))
            continue
        tensors.append(Value("input", (), tuple(shapes["inputs"][name]), native.torch_dtype(spec["dtype"]), index))
        with mode:
            arguments.append(torch.empty(tensors[-1].shape, dtype=tensors[-1].dtype))

    def on_tensors(*given: torch.Tensor) -> list[Any]:
        remaining = iter(given)
        returned = run(*(value if isinstance(value, _Scalar) else next(remaining) for value in arguments))
        return native.as_outputs(returned, list(definition["outputs"]))

    with torch.no_grad(), _following_sqrt():
        module = make_fx(on_tensors, tracing_mode="fake")(*(a for a in arguments if not isinstance(a, _Scalar)))
    outputs = _Reader(module, tensors, scalars).read()
    if [list(value.shape) for value in outputs] != list(shapes["outputs"].values()):
        raise Misfit("it does not return the outputs that its definition declares")
    dtypes = [native.torch_dtype(spec["dtype"]) for spec in definition["outputs"].values()]
    return lay_out(list(map(unrounded, outputs, dtypes)), [*shapes["inputs"].values(), *shapes["outputs"].values()])


def trace(run: Callable[..., Any], request: Json) -> Json:
    """A trace fixes sizes and scalars, so the formula must come out the same with others."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    try:
        first, second = (
            _trace(run, request["definition"], shapes, mode, seed) for seed, shapes in enumerate(request["shapes"])
        )
    except Misfit as misfit:
        return {"misfit": str(misfit)}
    except _READS_DATA:
        return {"misfit": "its steps depend on its tensors' values"}
    except RecursionError:
        return {"misfit": "it has too many steps"}
    except Exception as error:
        return {"misfit": f"tracing it raised {type(error).__name__}: {error}".splitlines()[0][:300], "raised": True}
    return first if first == second else {"misfit": "its steps change with its sizes or its scalar inputs"}
