"""extract(): problems from the modules of a model that cost the most."""

import collections
import dataclasses
import operator
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from . import Error
from ._compare import relative_error
from ._example import Example
from ._problem import Problem, Shape, as_tensors, find_layout, fresh_name
from ._profile import Signature, profile
from ._run import Folder
from ._trace import Function, Trace, trace

_MOST_WORKLOADS = 8


@dataclasses.dataclass(frozen=True)
class Extraction:
    """Shares of the model's time. A module's includes those inside it, so they may add up to over 1."""

    problems: dict[str, float]  # by folder name
    skipped: dict[str, float]  # by the module's class and the reason

    def __str__(self) -> str:
        lines = [f"{share:6.1%}  {name}" for name, share in self.problems.items()]
        return "\n".join(lines + [f"{share:6.1%}  skipped {why}" for why, share in self.skipped.items()])


@dataclasses.dataclass
class _Group:
    """Calls of the same code with the same types, in any module."""

    traced: Trace
    dtypes: tuple[torch.dtype, ...]
    module: torch.nn.Module  # the first
    device: torch.device
    shares: dict[tuple[Shape, ...], float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))


def _weights(module: torch.nn.Module, traced: Trace) -> list[torch.Tensor]:
    return [operator.attrgetter(path)(module) for _, path in traced.weights]


def _outputs_on_meta(function: Function, shapes: list[Shape], dtypes: tuple[torch.dtype, ...]) -> list[torch.Tensor]:
    with torch.device("meta"):
        inputs = [torch.empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        outputs = function(inputs)
    if any(value._version for value in inputs):
        raise Error("it changes an input or a weight")
    if any(output.untyped_storage()._cdata == value.untyped_storage()._cdata for output in outputs for value in inputs):
        raise Error("it returns an input, or a view of one")
    return outputs


def _check(group: _Group, function: Function, shapes: tuple[Shape, ...]) -> None:
    """A trace takes the wrong branch where the code asks what its input is."""
    pairs = zip(shapes[: len(group.traced.arguments)], group.dtypes, strict=False)
    noise = torch.Generator().manual_seed(0)
    arguments = [torch.randn(shape, generator=noise).to(group.device, dtype) for shape, dtype in pairs]
    got = function([*arguments, *_weights(group.module, group.traced)])
    wanted = as_tensors(group.module.forward(*arguments))
    if len(got) != len(wanted) or any(relative_error(*pair) > 1e-6 for pair in zip(got, wanted, strict=True)):
        raise Error("its trace gives another output than it does")


def _problems(group: _Group) -> list[Problem]:
    """One for each set of calls that differ only in axes that may vary."""
    function, traced, problems = Function(group.traced), group.traced, []
    names = [*traced.arguments, *(name for name, _ in traced.weights)]
    calls = sorted(group.shares, key=group.shares.__getitem__, reverse=True)

    def measure(shapes: list[Shape]) -> list[Shape]:
        return [tuple(output.shape) for output in _outputs_on_meta(function, shapes, group.dtypes)]

    while calls:
        layout = find_layout(list(calls[0]), len(traced.arguments), measure, names)
        fitting = {shapes: sizes for shapes in calls if (sizes := layout.fit(shapes, measure)) is not None}
        calls = [shapes for shapes in calls if shapes not in fitting]
        kept = list(fitting)[:_MOST_WORKLOADS]
        _check(group, function, kept[0])
        kind = type(group.module).__name__
        telling = kept[0][len(traced.arguments)] if traced.weights else kept[0][0][-1:]
        rules = {"baseline": "eager", "share": min(1.0, float(f"{sum(group.shares[shapes] for shapes in kept):.3g}"))}
        problems.append(
            Problem(
                name=re.sub(r"\W", "_", f"{kind.lower()}_{'x'.join(map(str, telling))}"),
                description=f"The forward of {kind}.",
                reference=traced.source,
                inputs=dict(zip(names, group.dtypes, strict=True)),
                outputs=[output.dtype for output in _outputs_on_meta(function, list(kept[0]), group.dtypes)],
                layout=layout,
                workloads=[fitting[shapes] for shapes in kept],
                rules=rules | {"weights": dict(traced.weights)},
            )
        )
    return problems


def _add_call(groups: dict[Any, _Group], module: torch.nn.Module, traced: Trace, call: Signature, share: float) -> None:
    assert call is not None
    tensors = [*call, *((tuple(w.shape), w.dtype, w.device) for w in _weights(module, traced))]
    shapes, dtypes, devices = zip(*tensors, strict=True)
    if not all(dtype.is_floating_point for dtype in dtypes):
        raise Error("it takes integers, which random numbers cannot stand for")
    group = groups.setdefault((traced, dtypes, shapes[len(call) :]), _Group(traced, dtypes, module, devices[0]))
    group.shares[shapes] += share


def extract(
    model: torch.nn.Module, example_inputs: Any, out: Folder, *, method: str = "forward", min_share: float = 0.01
) -> Extraction:
    """Profiles the model, and writes a problem for each kind of module that takes `min_share` of its time or more.

    `example_inputs` is a tensor, a tuple of arguments or a mapping of keyword arguments, for the model's `method`.
    They are saved in `out`, a new folder, for apply().
    """
    out = Path(out).resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Error(f"{out}: it exists already; choose a new folder")
    if not 0 <= min_share <= 1:
        raise Error(f"min_share must be from 0 to 1, not {min_share}")
    example = Example.of(example_inputs, method)
    groups: dict[Any, _Group] = {}
    skipped: dict[str, float] = collections.defaultdict(float)
    times, total = profile(model, example)
    for module, calls in times.items():
        traces: dict[int, Trace] = {}
        for call, seconds in calls.items():
            share = seconds / total
            try:
                if call is None:
                    raise Error("it takes more than tensors")
                if len(call) not in traces:
                    traces[len(call)] = trace(module, len(call))
                _add_call(groups, module, traces[len(call)], call, share)
            except Error as error:
                skipped[f"{type(module).__name__}: {error}"] += share

    problems: list[Problem] = []
    for group in (group for group in groups.values() if sum(group.shares.values()) >= min_share):
        try:
            with torch.inference_mode(False), torch.no_grad():
                problems += [problem for problem in _problems(group) if problem.rules["share"] >= min_share]
        except Exception as error:  # the module's own, or an operator's that has no meta form
            skipped[f"{type(group.module).__name__}: {error}"] += sum(group.shares.values())
    left_out = {why: share for why, share in sorted(skipped.items(), key=lambda item: -item[1]) if share >= min_share}
    if not problems:
        raise Error(f"no module with {min_share:.1%} of the time or more makes a problem:\n{Extraction({}, left_out)}")

    shares: dict[str, float] = {}
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as aside:
        fresh = Path(aside) / "problems"
        for problem in sorted(problems, key=lambda problem: -problem.rules["share"]):
            problem.name = fresh_name(problem.name, shares)
            problem.write(fresh / problem.name)
            shares[problem.name] = problem.rules["share"]
        example.save(fresh)
        fresh.rename(out)
    return Extraction(shares, left_out)
