"""Turns a model or a function into a problem. It runs the file's code, so cli/new.cpp confines it like a reference.

new.py FILE NAME FUNCTION, where FUNCTION may be empty. It writes problem/, or reason.txt, into the working folder.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from analysis import Mode
from warpforge import Error
from warpforge._problem import Layout, Problem, Shape, as_tensors, find_layout, fresh_name

_NOISE = {"rand", "randn", "rand_like", "randn_like"}
_RANDOM = _NOISE | {"randint", "randint_like", "randperm", "bernoulli", "multinomial", "normal", "uniform"}
_NOT_FOR_NEGATIVES = {"log", "log2", "log10", "log1p", "xlogy", "logit", "sqrt", "rsqrt", "asin", "acos", "atanh"}

_MOVED = '''

def _moved(weight):
    """A weight that starts as one value, like a norm's, must not stay so: a kernel could leave it out."""
    if weight.is_floating_point() and weight.numel() > 0 and weight.min() == weight.max():
        return weight.detach() + 0.1 * torch.randn_like(weight)
    return weight.detach()
'''


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Watcher(Mode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.random = ""  # an operator that drew random numbers
        self.has_domain = False  # whether one may give NaN for a negative number
        self.noise: dict[int, torch.Tensor] = {}  # by storage: what came straight from rand or randn

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.rstrip("_")
        if name in _RANDOM or (name == "native_dropout" and args[1] > 0 and args[2] is not False):
            self.random = name
        root = name == "pow" and (isinstance(args[1], torch.Tensor) or args[1] % 1 != 0)
        self.has_domain |= root or name in _NOT_FOR_NEGATIVES or name == "binary_cross_entropy"
        if name in _NOISE or (name == "_to_copy" and self.is_noise(args[0]) and result.is_floating_point()):
            self.noise[_storage(result)] = result
        elif func._schema.is_mutable and isinstance(args[0], torch.Tensor):
            self.noise.pop(_storage(args[0]), None)
        return result

    def is_noise(self, tensor: torch.Tensor) -> bool:
        return _storage(tensor) in self.noise and self.noise[_storage(tensor)].numel() == tensor.numel()


def _cheaply(step: Callable[[str], Any]) -> tuple[Any, str]:
    """On the meta device, which has no values and costs nothing. Code that reads a value needs the CPU."""
    try:
        return step("meta"), "meta"
    except Exception:
        return step("cpu"), "cpu"


def _choose_function(module: ModuleType, wish: str) -> str:
    if wish:
        if not inspect.isfunction(getattr(module, wish, None)):
            raise Error(f"it defines no function `{wish}`")
        return wish
    own = [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__
        if not name.startswith("_") and name not in ("get_inputs", "get_init_inputs")
    ]
    if len(own) != 1 and "run" not in own:
        raise Error(
            f"it has no class `Model`, and {len(own)} functions: {'choose one with --function' if own else 'add one'}"
        )
    return "run" if "run" in own else own[0]


def _weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain tensor attributes, by their paths."""
    found: dict[str, torch.Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    known = {id(tensor) for tensor in found.values()}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            path = f"{prefix}.{name}".lstrip(".")
            if isinstance(value, torch.Tensor):
                found[path] = value
            elif any(isinstance(leaf, torch.Tensor) and id(leaf) not in known for leaf in tree_leaves(value)):
                raise Error(f"`{path}` holds tensors that are not registered: make them parameters or buffers")
    return found


class Converter:
    """The reference is the file itself, followed by a `run` that calls it."""

    def __init__(self, file: Path, function: str) -> None:
        self.file = file
        self.source = ""
        self.module = sys.modules["problem_file"] = ModuleType("problem_file")
        self.module.__file__ = str(file)
        with _Watcher() as watcher:
            self.extend(file.read_text(encoding="utf-8").rstrip() + "\n")
        if watcher.random:
            raise Error(f"it calls {watcher.random} when it is imported: move that into get_inputs() or the model")
        if not callable(getattr(self.module, "get_inputs", None)):
            raise Error("it has no get_inputs(), which must return a list of example inputs")
        self.extend("\n\n# What follows was written by `warpforge new`.\nimport torch\n")
        self.state: dict[str, torch.Tensor] = {}
        if not function and hasattr(self.module, "Model"):
            self.subject = "Model"
            self.build = "Model(*get_init_inputs())" if hasattr(self.module, "get_init_inputs") else "Model()"
            _cheaply(
                lambda device: self.extend(f'\nwith torch.device("{device}"):\n    _model = {self.build}.eval()\n')
            )
            self.state = _weights_of(self.module._model)
            called = self.module._model.forward
        else:
            self.subject = _choose_function(self.module, function)
            called = getattr(self.module, self.subject)
        self.read_examples(called)
        self.add_run(called)

    def extend(self, code: str) -> None:
        exec(
            compile("\n" * self.source.count("\n") + code, self.file.name, "exec", dont_inherit=True), vars(self.module)
        )
        self.source += code

    def read_examples(self, called: Callable[..., Any]) -> None:
        def get_inputs(device: str) -> Any:
            with torch.device(device):
                return self.module.get_inputs()

        with _Watcher() as watcher:
            examples = _cheaply(get_inputs)[0]
        if not isinstance(examples, list | tuple):
            raise Error(f"get_inputs() returns a {type(examples).__name__}, not a list")
        try:
            bound = inspect.signature(called).bind(*examples).arguments
        except TypeError as error:
            raise Error(f"get_inputs() does not fit {self.subject}: {error}") from None
        self.arguments: dict[str, Any] = {}
        for name, value in bound.items():
            spread = inspect.signature(called).parameters[name].kind == inspect.Parameter.VAR_POSITIONAL
            for wish, item in [(f"{name}{i}", v) for i, v in enumerate(value)] if spread else [(name, value)]:
                if not isinstance(item, torch.Tensor | bool | int | float):
                    raise Error(f"the input '{wish}' is a {type(item).__name__}, not a tensor or a number")
                self.arguments[fresh_name(wish, [*self.arguments, "torch"])] = item
        self.tensors = {name: value for name, value in self.arguments.items() if isinstance(value, torch.Tensor)}
        if not self.tensors:
            raise Error("get_inputs() returns no tensor")
        self.noise = {name for name, tensor in self.tensors.items() if watcher.is_noise(tensor)}
        self.paths: dict[str, str] = {}  # of the weights, by their names as inputs
        for path in self.state:
            self.paths[fresh_name(path, [*self.arguments, *self.paths, "torch"])] = path

    def add_run(self, called: Callable[..., Any]) -> None:
        arguments = ", ".join(self.arguments)
        header = f"\n\ndef run({', '.join([*self.arguments, *self.paths])}):\n"
        if self.paths:
            rows = "".join(f'        "{path}": {name},\n' for name, path in self.paths.items())
            call = f"torch.func.functional_call(_model, _weights, ({arguments},))"
            self.extend(f"{header}    _weights = {{\n{rows}    }}\n    return {call}\n")
        elif self.subject == "Model":
            self.extend(f"{header}    return _model.forward({arguments})\n")
        elif self.subject != "run" or list(inspect.signature(called).parameters) != list(self.arguments):
            self.extend(f"\n_function = {self.subject}\n{header}    return _function({arguments})\n")

    def evaluate(self, shapes: list[Shape], device: str) -> list[torch.Tensor]:
        with torch.device(device), torch.no_grad():
            examples = self.tensors | {name: self.state[path] for name, path in self.paths.items()}
            made = {name: torch.ones(s, dtype=t.dtype) for (name, t), s in zip(examples.items(), shapes, strict=True)}
            return as_tensors(self.module.run(*(self.arguments | made).values()))

    def generator(self, layout: Layout, noise: set[str]) -> str:
        """Noise is drawn from both signs, as the judge does. Other inputs and the weights are the file's own."""
        lines = [] if noise == set(self.tensors) else ["given = get_inputs()"]
        rows = []
        for (name, tensor), extents in zip(self.tensors.items(), layout.inputs, strict=False):
            sizes = [f'axes["{extent.axes[0]}"]' if extent.axes else str(extent.factor) for extent in extents]
            value = f"given[{list(self.arguments).index(name)}]"
            for dimension in (index for index, extent in enumerate(extents) if extent.axes):
                value += f".index_select({dimension}, torch.arange({sizes[dimension]}) % {tensor.shape[dimension]})"
            drawn = f"torch.randn([{', '.join(sizes)}]).to({tensor.dtype})"
            rows.append(f'"{name}": {drawn if name in noise else value}')
        if self.paths:
            lines += ["from operator import attrgetter", f"model = {self.build}"]
            rows += [f'"{name}": _moved(attrgetter("{path}")(model))' for name, path in self.paths.items()]
        lines += ["return {", *(f"    {row}," for row in rows), "}"]
        body = "".join(f"        {line}\n" for line in lines)
        return (
            f"{_MOVED if self.paths else ''}\n\ndef _draw_inputs(axes, device):\n    with torch.device(device):\n{body}"
        )

    def takes_negatives(self, layout: Layout) -> bool:
        """By a real run, at the least size that is known to work."""
        scope = dict(vars(self.module))
        exec(self.generator(layout, self.noise), scope)
        sizes = min([layout.example, *layout.held_out()], key=lambda sizes: sum(sizes.values()))
        try:
            with torch.no_grad():
                returned = self.module.run(*(self.arguments | scope["_draw_inputs"](sizes, "cpu")).values())
        except RuntimeError:  # some operators check their domain
            return False
        return all(output.float().isfinite().all() for output in as_tensors(returned))

    def problem(self, name: str) -> Problem:
        shapes = [tuple(tensor.shape) for tensor in (*self.tensors.values(), *self.state.values())]
        with _Watcher() as watcher:
            outputs, device = _cheaply(functools.partial(self.evaluate, shapes))
        if watcher.random:
            raise Error(f"it is random, since it calls {watcher.random}: make the random numbers an input")

        def measure(wanted: list[Shape]) -> list[Shape]:
            return [tuple(t.shape) for t in (outputs if wanted == shapes else self.evaluate(wanted, device))]

        layout = find_layout(shapes, len(self.tensors), measure, [*self.arguments, *self.paths])
        noise = self.noise if not (watcher.has_domain and self.noise) or self.takes_negatives(layout) else set()
        custom = bool(self.paths) or noise != set(self.tensors)
        if custom:
            self.extend(self.generator(layout, noise))
        inputs = self.arguments | {name: self.state[path] for name, path in self.paths.items()}
        return Problem(
            name=name,
            description=f"{self.subject} of {self.file.name}.",
            reference=self.source,
            inputs={name: value.dtype if isinstance(value, torch.Tensor) else value for name, value in inputs.items()},
            outputs=[output.dtype for output in outputs],
            layout=layout,
            workloads=[layout.example],
            rules={"weights": self.paths} if self.paths else {},
            generator="_draw_inputs" if custom else None,
        )


def _reason(error: BaseException, file: Path) -> str:
    if isinstance(error, Error):
        return str(error)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file.name]
    return f"{f'line {lines[-1]}: ' if lines else ''}{type(error).__name__}: {error}"


def main(file: Path, name: str, function: str) -> int:
    try:
        Converter(file, function).problem(name).write(Path("problem"))
    except (Exception, SystemExit) as error:
        Path("reason.txt").write_text(_reason(error, file)[:2000], errors="replace")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:4]))
