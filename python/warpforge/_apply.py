"""apply(): a run's winners in place of the modules that they came from."""

import contextlib
import dataclasses
import math
import statistics
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import Error, _run
from ._compare import relative_error
from ._example import Example
from ._load import Operator, _at
from ._problem import Shape
from ._profile import Times, has_hooks, profile
from ._trace import trace
from ._winner import Winner, winner_of

_SETTINGS = (bool, int, float, str, tuple, torch.dtype, type(None))
Served = dict[str, list[list[Shape | None]]]  # by problem: the shapes of the inputs that its winner takes
Places = dict[Winner, dict[str, torch.nn.Module]]


class _Forward:
    """Stands in for one module's forward, and hands it the calls that no winner was verified for."""

    def __init__(self, module: torch.nn.Module, operators: list[Operator], served: Served) -> None:
        self.module, self.operators, self.served = module, operators, served
        self.parts = list(module.modules())[1:]
        # The trace saw these. A changed setting, a new bias or an adapter makes it another function.
        self.settings = [
            (part, name, value)
            for part in module.modules()
            for name, value in (vars(part) | part._parameters | part._buffers | part._modules).items()
            if isinstance(value, (*_SETTINGS, torch.nn.Module)) and not name.startswith(("_is_", "_compiled"))
        ]
        self.code = [(part, type(part).forward) for part in module.modules()]

    def is_as_traced(self) -> bool:
        for part, name, value in self.settings:
            now = getattr(part, name, None)
            if now is not value and (type(now) is not type(value) or now != value):
                return False
        for part, forward in self.code:
            if type(part).forward is not forward:
                return False
        for part in self.parts:
            if has_hooks(part) or not isinstance(part.__dict__.get("forward", self), _Forward):
                return False
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for operator in self.operators:
            winner, inputs = operator._winner, operator._inputs(args, kwargs)
            if inputs is None or (case := winner.case_for_call(inputs)) is None:
                continue
            if case.inputs in self.served[winner.name] and self.is_as_traced():
                return winner.op(*inputs)
        return type(self.module).forward(self.module, *args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Swap:
    problem: str
    modules: list[str]
    calls: int  # that its kernel answered in one run of the example


@dataclasses.dataclass(frozen=True)
class Applied:
    swaps: list[Swap]
    unused: dict[str, str]  # problems with a winner, and why it is not in the model
    error: float  # of the output that moved most, relative, in the L2 norm
    before_ms: float  # medians
    after_ms: float
    _forwards: list[_Forward] = dataclasses.field(repr=False)

    def undo(self) -> None:
        """Gives every module its own forward again."""
        _remove(self._forwards)

    def __str__(self) -> str:
        lines = [f"{swap.problem}: {len(swap.modules)} modules, {swap.calls} calls" for swap in self.swaps]
        lines += [f"{problem}: not used, since {why}" for problem, why in self.unused.items()]
        lines.append(f"The output differs by {self.error:.2g}." if self.error else "The output is the same.")
        ratio = self.before_ms / self.after_ms
        change = f"{ratio:.2f}x as fast" if ratio >= 1 else f"{1 / ratio:.2f}x as slow; undo() takes the winners out"
        return "\n".join([*lines, f"{self.before_ms:.4g} ms before, {self.after_ms:.4g} ms after: {change}."])


def _install(forwards: list[_Forward]) -> None:
    for forward in forwards:
        vars(forward.module)["forward"] = forward


def _remove(forwards: list[_Forward]) -> None:
    for forward in forwards:
        if vars(forward.module).get("forward") is forward:
            del forward.module.forward


def _matches(module: torch.nn.Module, winner: Winner, sources: dict[int, str]) -> bool:
    """Whether the module traces to the very reference, with weights of its shapes. `sources` saves tracing again."""
    for name, path in winner.weights.items():
        weight, index = _at(module, path.split(".")), winner.input_names.index(name)
        wanted = (winner.cases[0].inputs[index], winner.input_dtypes[index])
        if not isinstance(weight, torch.Tensor) or (weight.shape, weight.dtype) != wanted:
            return False
    if not winner.weights and next(module.parameters(), None) is not None:
        return False
    count = len(winner.input_names) - len(winner.weights)
    if count not in sources:
        sources[count] = ""
        with contextlib.suppress(Error):
            sources[count] = trace(module, count).source
    return sources[count] == winner.source


def _output_error(got: Any, want: Any) -> float:
    ours, theirs = ([leaf for leaf in tree_leaves(side) if isinstance(leaf, torch.Tensor)] for side in (got, want))
    if not theirs:
        raise Error(f"the model returns a {type(want).__name__} with no tensor in it, so its output cannot be checked")
    return max(map(relative_error, ours, theirs)) if len(ours) == len(theirs) else math.inf


def _check(model: torch.nn.Module, example: Example, wanted: Any, winners: list[Winner]) -> float:
    error = _output_error(example.run(model)[0], wanted)
    # Half the digits of the coarsest type, since roundings add up over the layers.
    dtypes = (dtype for winner in winners for dtype in winner.output_dtypes if dtype.is_floating_point)
    limit = max((math.sqrt(torch.finfo(dtype).eps) for dtype in dtypes), default=0.0)
    if error == math.inf:
        raise Error("with the winners the model's tokens, shapes or non-finite values differ, so it is left as it was")
    if error > limit:
        raise Error(
            f"with the winners the output is off by {error:.2g}, over {limit:.2g}, so the model is left as it was"
        )
    return error


def _time(model: torch.nn.Module, example: Example, forwards: list[_Forward], repeats: int) -> tuple[float, float]:
    """In turn, so that a drift in the host's speed moves both."""
    before, after = [], []
    for _ in range(repeats):
        _remove(forwards)
        before.append(example.run(model)[1])
        _install(forwards)
        after.append(example.run(model)[1])
    return 1e3 * statistics.median(before), 1e3 * statistics.median(after)


def _seconds(times: Times, modules: list[torch.nn.Module], arguments: list[Shape | None]) -> float:
    calls = (item for module in modules for item in times[module].items())
    return sum(seconds for call, seconds in calls if call and [shape for shape, _, _ in call] == arguments)


def _keep_faster(
    model: torch.nn.Module, example: Example, places: Places, forwards: list[_Forward], served: Served
) -> None:
    """The judge's time leaves out the call from Python, and has nothing in the caches. So each is timed in place."""
    sizes = {winner: len(list(next(iter(modules.values())).modules())) for winner, modules in places.items()}
    for size in sorted(set(sizes.values())):  # a block's winner must beat those inside it
        tried = [winner for winner in places if sizes[winner] == size]
        _install([forward for forward in forwards if any(served[op._winner.name] for op in forward.operators)])
        before = profile(model, example)[0]
        _install(forwards)
        served |= {winner.name: [case.inputs for case in winner.cases] for winner in tried}
        after = profile(model, example)[0]
        _remove(forwards)
        for winner in tried:
            modules, count = list(places[winner].values()), len(winner.input_names) - len(winner.weights)
            served[winner.name] = [
                case.inputs
                for case in winner.cases
                if case.agrees
                and _seconds(after, modules, case.inputs[:count]) < _seconds(before, modules, case.inputs[:count])
            ]


def _find_places(model: torch.nn.Module, winners: list[Winner]) -> Places:
    places: Places = {}
    for name, module in model.named_modules():
        sources: dict[int, str] = {}
        for winner in winners:
            if _matches(module, winner, sources):
                places.setdefault(winner, {})[name] = module
    return places


def _forwards(places: Places, served: Served) -> list[_Forward]:
    operators: dict[torch.nn.Module, list[Operator]] = {}
    for winner, modules in places.items():
        for module in modules.values():
            operators.setdefault(module, []).append(Operator(winner, module))
            operators[module][-1]._align_weights()
    return [_Forward(module, its_own, served) for module, its_own in operators.items()]


def _saved_example(solved: list[_run.Files]) -> Example:
    homes = {files.origin.parent for files in solved}
    if len(homes) > 1:
        raise Error("the problems came from several calls of extract(): pass example_inputs")
    return Example.read(homes.pop())


def apply(
    model: torch.nn.Module,
    run: _run.Folder,
    example_inputs: Any = None,
    *,
    method: str = "forward",
    only_faster: bool = True,
    repeats: int = 5,
) -> Applied:
    """Swaps the run's winners into the model, in place, then checks its output and times it.

    Without `example_inputs` it uses the call that extract() saved. With `only_faster`, a winner gets only the shapes on
    which it beat its module during that call. If it raises, the model is as it was.
    """
    if repeats < 1:
        raise Error(f"repeats must be at least 1, not {repeats}")
    if any(isinstance(vars(module).get("forward"), _Forward) for module in model.modules()):
        raise Error("the model has winners in it already: call undo() on what apply() returned")
    solved = _run.winners(run)
    if not solved:
        raise Error(f"{run}: no kernel has passed in this run")
    unused = {files.name: "it did not come from extract()" for files in solved if "share" not in files.rules}
    winners = [winner_of(files) for files in solved if files.name not in unused]
    places = _find_places(model, winners)
    unused |= {winner.name: "no module is that function" for winner in winners if winner not in places}
    if not places:
        raise Error("no winner can be used:\n" + "\n".join(f"{name}: {why}" for name, why in unused.items()))
    if example_inputs is None:
        example = _saved_example([files for files in solved if files.name not in unused])
    else:
        example = Example.of(example_inputs, method)
    wanted = example.run(model)[0]

    served = {winner.name: [] if only_faster else [case.inputs for case in winner.cases] for winner in places}
    forwards = _forwards(places, served)
    try:
        if only_faster:
            _keep_faster(model, example, places, forwards, served)
        unused |= {name: "it was not faster on this example" for name, shapes in served.items() if not shapes}
        places = {winner: modules for winner, modules in places.items() if served[winner.name]}
        _remove(forwards)
        forwards = _forwards(places, served)
        _install(forwards)
        earlier = {winner: winner.calls for winner in places}
        error = _check(model, example, wanted, winners)
        swaps = [Swap(winner.name, list(names), winner.calls - earlier[winner]) for winner, names in places.items()]
        return Applied(swaps, unused, error, *_time(model, example, forwards, repeats), forwards)
    except BaseException:
        _remove(forwards)
        raise
