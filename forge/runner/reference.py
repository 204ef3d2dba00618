"""The reference's process. It owns the arena, draws the inputs and runs the baseline; it never loads a candidate.

reference.py DEVICE, then requests as JSON on descriptor 3. judge/reference.cpp is the other side.
"""

import dataclasses
import gc
import importlib.util
import json
import os
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import analysis
import native
import soundness
import ties
from inputs import Inputs, Json
from sampling import raw_bytes, sample

# Compiling takes minutes, and gains nothing, for a reference that loops in Python.
_MOST_OPERATORS_COMPILED = 1000


@dataclasses.dataclass
class Answer:
    fields: Json = dataclasses.field(default_factory=dict)
    samples: list[bytes] = dataclasses.field(default_factory=list)
    fd: int | None = None


def _describe(value: Any) -> Json:
    if isinstance(value, torch.Tensor):
        return {"dtype": native.name_of(value.dtype), "shape": list(value.shape)}
    return {"dtype": {bool: "bool", int: "int64"}.get(type(value), "float64"), "shape": None}


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _differ(first: Any, second: Any) -> bool:
    return isinstance(first, torch.Tensor) and not torch.equal(raw_bytes(first), raw_bytes(second))


def _load(source: str, digest: str) -> ModuleType:
    """From a file, since Triton and torch.compile read the source."""
    name = f"reference_{digest}"
    if name not in sys.modules:
        path = Path(name + ".py").absolute()
        path.write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class Workload:
    def __init__(self, runner: native.Runner, request: Json) -> None:
        self.runner = runner
        self.declared = request["definition"]["outputs"]
        self.module = _load(request["definition"]["reference"], request["digest"])
        entry = request["definition"].get("custom_inputs_entrypoint")
        self.source = Inputs(request, getattr(self.module, entry) if entry else None, runner.device)
        self.inputs = self.source.draw(request["seed"], 0)
        self.layout = [_describe(value) for value in self.inputs]
        self.mutated = [False] * len(self.inputs)
        self.compiled: Callable[..., Any] | None = None
        self.wanted: list[torch.Tensor] = []
        self.output_layout: list[tuple[torch.dtype, torch.Size]] = []
        self.selections: dict[int, int] = {}
        self.arena = torch.empty(0)
        self.placement: Json = {}

    def outputs(self, returned: Any, cast: bool = True) -> list[torch.Tensor]:
        values = native.as_outputs(returned, list(self.declared))
        if len(values) != len(self.declared):
            raise ValueError(f"the reference returns {len(values)} outputs, not {len(self.declared)}")
        dtypes = [native.torch_dtype(spec["dtype"]) if cast else None for spec in self.declared.values()]
        return [torch.as_tensor(v, dtype=t, device=self.runner.device) for v, t in zip(values, dtypes, strict=True)]

    def arguments(self) -> list[Any]:
        return [_cloned(value) if mutated else value for value, mutated in zip(self.inputs, self.mutated, strict=True)]

    def run(self) -> list[torch.Tensor]:
        return self.outputs(self.module.run(*self.arguments()))

    def survey(self, request: Json) -> Answer:
        copies = [_cloned(value) for value in self.inputs]
        generators = soundness.generator_states()
        returned, work = analysis.watch(self.module.run, copies)
        wanted = self.outputs(returned)
        self.output_layout = [(tensor.dtype, tensor.shape) for tensor in wanted]
        self.mutated = list(map(_differ, self.inputs, copies))
        if generators != soundness.generator_states() and soundness.is_random(self.run, wanted):
            return Answer({"random": True})
        try:
            precise = self.outputs(analysis.run_in_float64(self.module.run, self.arguments()), cast=False)
            samples = [sample(got, want, request["samples"]) for got, want in zip(wanted, precise, strict=True)]
            noise = soundness.rounding_noise(wanted, precise)
        except Exception:  # not every operator has a float64 form
            samples, noise = [], [0.0] * len(wanted)
        self.selections = ties.find_origins(self.run, wanted)
        compiles = request["compile"] and not work.reads_on_host and work.operators <= _MOST_OPERATORS_COMPILED
        notes = self.compile() if compiles else []

        def run_on_draw(number: int) -> list[torch.Tensor]:
            self.inputs = self.source.draw(request["seed"] ^ number, number)
            return self.run()

        responds = soundness.responds(run_on_draw, wanted, noise)
        if not responds:
            notes.append("This workload's outputs never change, so it times only the writing of them.")
        torch.cuda.empty_cache()  # the float64 run's memory, which other lanes may need
        fields = {"inputs": self.layout, "outputs": [_describe(tensor) for tensor in wanted], "work": vars(work)}
        return Answer(fields | {"notes": notes, "responds": responds}, samples)

    def compile(self) -> list[str]:
        try:
            if not hasattr(self.module, "compiled_run"):
                vars(self.module)["compiled_run"] = torch.compile(self.module.run, dynamic=False)
                # Each workload's shapes need a compilation of their own.
                torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 1 << 16
            self.module.compiled_run(*self.arguments())
        except Exception as error:
            return [f"The baseline is the eager reference, since torch.compile failed: {str(error)[:200]}"]
        self.compiled = self.module.compiled_run
        return []

    def create_arena(self, request: Json) -> Answer:
        self.arena, fd = self.runner.create_arena(request["bytes"])
        return Answer(fd=fd)

    def time(self, function: Callable[..., Any]) -> tuple[Any, float]:
        arguments = self.arguments()
        for value in arguments:
            if isinstance(value, torch.Tensor):
                self.runner.evict(value)
        return self.runner.time(function, arguments)

    def draw(self, request: Json) -> Answer:
        self.wanted = []
        self.inputs = self.source.draw(request["seed"], request["style"], request["keep_scalars"])
        if [_describe(value) for value in self.inputs] != self.layout:
            raise ValueError("the inputs' shapes or types change from one draw to the next")
        scalars = [0.0 if isinstance(value, torch.Tensor) else float(value) for value in self.inputs]
        return Answer({"scalars": [value.hex() for value in scalars]})  # JSON has no infinity

    def regions(self, kind: str) -> list[torch.Tensor]:
        return [self.arena[start : start + size] for start, size, *_ in self.placement[kind]]

    def fill(self, request: Json) -> Answer:
        self.placement = request
        for guard in self.regions("guards"):
            guard.fill_(request["guard_byte"])
        for region, (_, _, poison) in zip(self.regions("outputs"), request["outputs"], strict=True):
            region.fill_(poison)
        for region, value in zip(self.regions("inputs"), self.inputs, strict=True):
            if isinstance(value, torch.Tensor):
                region.copy_(raw_bytes(value))
        self.runner.evict(self.arena)
        if self.arena.is_cuda:
            torch.cuda.synchronize()
        return Answer()

    def solve(self, _: Json) -> Answer:
        """Runs only after a candidate has, and keeps the answer out of the arena."""
        compiled_seconds = self.time(self.compiled)[1] if self.compiled else None
        returned, eager_seconds = self.time(self.module.run)
        self.wanted = self.outputs(returned)
        if [(tensor.dtype, tensor.shape) for tensor in self.wanted] != self.output_layout:
            raise ValueError("the outputs' shapes change from one draw to the next")
        return Answer({"eager": eager_seconds, "compiled": compiled_seconds})

    def inspect(self, request: Json) -> Answer:
        inputs = zip(self.inputs, self.regions("inputs"), self.mutated, strict=True)
        changed = [not mutated and _differ(value, region) for value, region, mutated in inputs]
        broken = torch.stack([(guard != self.placement["guard_byte"]).any() for guard in self.regions("guards")])
        got = [region.view(want.dtype) for region, want in zip(self.regions("outputs"), self.wanted, strict=True)]
        wanted = self.wanted
        if claims := {number: got[i] for i, number in self.selections.items() if _differ(got[i], wanted[i])}:
            wanted = ties.follow(self.run, claims)
        samples = [sample(one, want, request["samples"]) for one, want in zip(got, wanted, strict=True)]
        return Answer({"changed_inputs": changed, "broken_guards": broken.tolist()}, samples)

    def probe_card(self, _: Json) -> Answer:
        seconds = self.runner.library.wf_probe_card()
        self.runner.check(seconds >= 0)
        return Answer({"seconds": seconds})

    def clock(self, _: Json) -> Answer:
        return Answer({"mhz": self.runner.library.wf_clock_mhz()})


def _trace(request: Json) -> Answer:
    import tracing  # takes seconds, and only the search worker needs it

    return Answer(tracing.trace(_load(request["definition"]["reference"], request["digest"]).run, request))


def _send(channel: socket.socket, answer: Answer) -> None:
    head = json.dumps(answer.fields | {"samples": len(answer.samples)}, allow_nan=False).encode()
    for index, message in enumerate([head, *answer.samples]):
        fds = [answer.fd] if answer.fd is not None and index == 0 else []
        socket.send_fds(channel, [struct.pack("I", len(message))], fds)
        channel.sendall(message)
    if answer.fd is not None:
        os.close(answer.fd)


def _versions(device: str) -> Json:
    versions = {"torch": str(torch.__version__)}
    if device == "cuda":
        versions["cuda"] = str(torch.version.cuda)
        if importlib.util.find_spec("triton") is not None:
            versions["triton"] = importlib.import_module("triton").__version__
    return versions


def main() -> None:
    runner = native.Runner(sys.argv[1])
    gc.freeze()
    channel = socket.socket(fileno=3)
    channel.set_inheritable(False)
    device_id = str(torch.cuda.get_device_properties(0).uuid) if sys.argv[1] == "cuda" else socket.gethostname()
    _send(channel, Answer({"libs": _versions(sys.argv[1]), "device_id": device_id}))
    workload = None
    requests = channel.makefile("rb")
    while header := requests.read(4):
        request = json.loads(requests.read(struct.unpack("I", header)[0]))
        try:
            if request["step"] == "survey":
                workload = None  # frees the last one's tensors first
                workload = Workload(runner, request)
            step = _trace if request["step"] == "trace" else getattr(workload, request["step"])
            _send(channel, step(request))
        except Exception:
            _send(channel, Answer({"error": traceback.format_exc(limit=-3)[-2000:]}))


if __name__ == "__main__":
    main()
