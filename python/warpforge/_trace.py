"""A module's forward as a function of its inputs and weights, in straight-line Python that needs only torch."""

import copy
import dataclasses
import inspect
import itertools
import re
from typing import Any

import torch
import torch.fx

from . import Error
from ._problem import as_tensors, fresh_name
from ._profile import has_hooks

# Anything larger is a layer or a model, not a kernel.
_MOST_WEIGHTS = 16
_MOST_OPERATORS = 48
_IMPORTS = {"inf": "from math import inf", "nan": "from math import nan", "device": "from torch import device"}


@dataclasses.dataclass(frozen=True)
class Trace:
    source: str  # defines `run`, for any shapes and types
    arguments: tuple[str, ...]
    weights: tuple[tuple[str, str], ...]  # each input's name, and its path in the module


class _Tracer(torch.fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return False


class _Caller(torch.nn.Module):
    """Passes only the first arguments, so that the others keep their defaults."""

    def __init__(self, inner: torch.nn.Module, count: int) -> None:
        super().__init__()
        self.inner, self.count = inner, count

    def forward(self, arguments: Any) -> Any:
        return self.inner.forward(*(arguments[index] for index in range(self.count)))


def _stand_in(module: torch.nn.Module) -> torch.nn.Module:
    """A copy with no values and none of its own hooks: tracing runs the module's code, which may change it."""
    weights = list(itertools.islice(itertools.chain(module.parameters(), module.buffers()), _MOST_WEIGHTS + 1))
    if len(weights) > _MOST_WEIGHTS:
        raise Error(f"it has over {_MOST_WEIGHTS} weights")
    for part in module.modules():
        if "forward" in vars(part) or (part is not module and has_hooks(part)):
            raise Error("it has hooks, or a forward that was replaced")
        if any(isinstance(value, torch.Tensor) for value in vars(part).values()):
            raise Error("it holds a tensor that is neither a parameter nor a buffer")
    if any(type(weight) not in (torch.Tensor, torch.nn.Parameter) for weight in weights):
        raise Error("a weight is of a tensor subclass")
    memo: dict[int, Any] = {id(module._forward_hooks): {}, id(module._forward_pre_hooks): {}}
    for weight in weights:
        empty = torch.empty_like(weight, device="meta")
        memo[id(weight)] = torch.nn.Parameter(empty, False) if isinstance(weight, torch.nn.Parameter) else empty
    return copy.deepcopy(module, memo)


def _state(module: torch.nn.Module) -> list[tuple[str, int, int]]:
    values = (item for part in module.modules() for item in vars(part).items())
    return [(name, id(value), len(value) if isinstance(value, list | dict | set) else 0) for name, value in values]


def _source(graph: torch.fx.Graph) -> str:
    code = graph.python_code("self")
    body = re.sub(r";  (\w+ = )+None$", "", code.src.strip(), flags=re.MULTILINE)
    body = re.sub(r"^def forward\(self, ", "def run(", body, flags=re.MULTILINE)
    body = body.replace("torch._C._nn.linear(", "torch.nn.functional.linear(")
    imports = ["import torch"]
    for name, value in code.globals.items():
        if name == "torch" or not re.search(rf"(?<![\w.]){re.escape(name)}\b(?! =)", body):
            continue
        if name in _IMPORTS:
            imports.append(_IMPORTS[name])
        elif (home := getattr(value, "__module__", "")) in ("math", "operator", "_operator"):
            imports.append(f"from {home.lstrip('_')} import {value.__name__} as {name}")
        elif home != "builtins":
            raise Error(f"it calls {name}, which is not part of torch")
    if re.search(r"torch\.ops\.(?!aten\.)", body) or not body.startswith("def run("):
        raise Error("it calls an operator that is not part of torch")
    return "\n".join(imports) + f"\n\n\n{body}\n"


def trace(module: torch.nn.Module, count: int) -> Trace:
    """For calls with `count` tensors. Raises Error with the reason if it cannot be done."""
    parameters = list(inspect.signature(module.forward).parameters.values())[:count]
    if len(parameters) < count or any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters):
        raise Error("its forward does not name its inputs")
    try:
        stand_in = _stand_in(module)
        before = _state(stand_in)
        traced = _Tracer().trace(_Caller(stand_in, count))
    except Error:
        raise
    except Exception as error:
        raise Error(f"torch.fx cannot trace it: {str(error).partition(chr(10))[0][:120]}") from error
    if _state(stand_in) != before:
        raise Error("its forward changes the module")
    if len(traced.nodes) > _MOST_OPERATORS + _MOST_WEIGHTS:
        raise Error("it has too many operators for one kernel")

    graph, names = torch.fx.Graph(), ["torch"]

    def add_input(wish: str) -> torch.fx.Node:
        names.append(fresh_name(wish, names))
        return graph.placeholder(names[-1])

    root, *nodes = traced.nodes
    arguments = [add_input(parameter.name) for parameter in parameters]
    copies = {node: arguments[node.args[1]] for node in root.users}
    weights: dict[str, torch.fx.Node] = {}
    for node in (node for node in nodes if node.op == "get_attr"):
        if not node.target.startswith("inner."):
            raise Error("it makes a constant tensor")
        path = node.target.removeprefix("inner.")
        copies[node] = weights[path] = weights.get(path) or add_input(path)
    for node in nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].type = None
    return Trace(_source(graph), tuple(names[1 : count + 1]), tuple(zip(names[count + 1 :], weights, strict=True)))


class Function:
    """A trace's source, ready to run."""

    def __init__(self, traced: Trace) -> None:
        scope: dict[str, Any] = {}
        exec(traced.source, scope)
        self.run = scope["run"]

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return as_tensors(self.run(*inputs))
