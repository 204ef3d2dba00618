"""A winner as a torch operator, and the inputs for which it was verified."""

import dataclasses
import hashlib
import json
import re
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from . import Error, _kernel, _stream
from ._abi import as_outputs, torch_dtype
from ._compare import relative_error
from ._problem import Shape
from ._run import Files, Json

# Other subclasses, such as sharded or quantised tensors, do not hold their values as a kernel expects.
_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


@dataclasses.dataclass
class Case:
    """A workload that the winner passed."""

    inputs: list[Shape | None]  # a scalar has no shape
    scalars: dict[int, float]  # those that the workload fixed, by position
    outputs: list[Shape]
    error: float  # the relative one that the judge measured
    kernel: _kernel.Kernel
    agrees: bool | None = None  # with the reference, on the first inputs that it was given here
    default_stream_only: bool = False  # a CUDA graph of its call does not give the answer


def _shapes(definition: Json, side: str, given: dict[str, int]) -> list[Any]:
    declared = definition["axes"]
    sizes = {name: axis["value"] for name, axis in declared.items() if axis["type"] == "const"} | given
    for name, axis in declared.items():
        if axis["type"] == "expr":  # the program has read it as plain arithmetic
            sizes[name] = int(eval(str(axis["expression"]), {"__builtins__": {}}, sizes))
    shapes = (tensor["shape"] for tensor in definition[side].values())
    return [None if s is None else tuple(sizes[e] if e in sizes else int(e) for e in s) for s in shapes]


def _scalar_type(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"


class Winner:
    def __init__(self, files: Files, identity: str) -> None:
        definition = files.definition
        self.name, self.source = files.name, definition["reference"]
        self.input_names, self.output_names = list(definition["inputs"]), list(definition["outputs"])
        self.weights: dict[str, str] = files.rules.get("weights") or {}
        self.input_dtypes, self.output_dtypes = (
            [torch_dtype(tensor["dtype"]) for tensor in definition[side].values()] for side in ("inputs", "outputs")
        )
        if torch.float4_e2m1fn_x2 in (*self.input_dtypes, *self.output_dtypes):
            raise Error(f"{self.name}: it has 4-bit tensors, whose shapes a definition leaves open")
        self.cuda = files.traces[0]["warpforge"]["timer"] != "host"
        self.device_type = "cuda" if self.cuda else "cpu"
        self.calls = 0  # that the kernel has answered
        self.lock = threading.RLock()  # a reference may lend its weights to one shared module
        (files.folder / "reference.py").write_text(self.source, encoding="utf-8")
        self.reference = _kernel.import_file(f"warpforge_reference_{identity}", files.folder / "reference.py").run
        solution = _kernel.Solution(files.folder, files.solution["spec"], definition, identity, self.cuda)
        self.cases = [case for trace in files.traces if (case := self._case(definition, trace, solution))]
        if not self.cases:
            raise Error(
                f"{self.name}: its kernel was verified only on stored tensors, or on scalars that are not known"
            )
        self.op = self._register(identity)

    def __deepcopy__(self, memo: Any) -> "Winner":
        return self

    def _case(self, definition: Json, trace: Json, solution: _kernel.Solution) -> Case | None:
        workload = trace["workload"]
        inputs, outputs = (_shapes(definition, side, workload["axes"]) for side in ("inputs", "outputs"))
        outputs = [shape or () for shape in outputs]
        scalars = {}
        for index, name in enumerate(self.input_names):
            source = workload["inputs"].get(name) or {"type": "random"}
            # A kernel may have prepared a stored tensor ahead, or assumed a scalar that never changed.
            if source["type"] == "safetensors" or (source["type"] == "custom" and inputs[index] is None):
                return None
            if source["type"] == "scalar":
                scalars[index], inputs[index] = source["value"], None
        kernel = solution.bind([*inputs, *outputs])
        return Case(inputs, scalars, outputs, trace["warpforge"]["relative_l2_error"], kernel)

    def _register(self, identity: str) -> Any:
        pairs = zip(self.cases[0].inputs, self.input_dtypes, strict=True)
        kinds = [_scalar_type(dtype) if shape is None else "Tensor" for shape, dtype in pairs]
        self.scalar_types = [{"float": (float, int), "bool": (bool,), "int": (int,)}.get(kind) for kind in kinds]
        parameters = ", ".join(f"{kind} input{index}" for index, kind in enumerate(kinds))
        name = f"warpforge::{identity}"
        torch.library.define(name, f"({parameters}) -> ({', '.join('Tensor' for _ in self.output_names)})")
        torch.library.impl(name, "CompositeExplicitAutograd", self._compute)
        torch.library.register_fake(name, self._describe)
        return getattr(torch.ops.warpforge, identity).default

    def case_of(self, inputs: Sequence[Any]) -> Case | None:
        shapes: list[Any] = []
        for value, dtype, scalar_types in zip(inputs, self.input_dtypes, self.scalar_types, strict=True):
            if scalar_types is not None:
                if type(value) not in scalar_types:
                    return None
                shapes.append(None)
                continue
            if type(value) not in _PLAIN or value.dtype != dtype or value.layout != torch.strided or value.is_nested:
                return None
            if not (value.is_cuda if self.cuda else value.is_cpu):
                return None
            shapes.append(tuple(value.shape))
        if self.cuda and len({value.device for value in inputs if isinstance(value, torch.Tensor)}) > 1:
            return None
        for case in self.cases:
            if shapes == case.inputs and (not case.scalars or all(inputs[i] == v for i, v in case.scalars.items())):
                return case
        return None

    def case_for_call(self, inputs: Sequence[Any]) -> Case | None:
        """A kernel has no derivative, and does not follow autocast."""
        if torch.is_autocast_enabled(self.device_type) or forward_ad._current_level >= 0:
            return None
        if torch.is_grad_enabled() and any(isinstance(v, torch.Tensor) and v.requires_grad for v in inputs):
            return None
        return self.case_of(inputs)

    def fall_back(self, inputs: Sequence[Any]) -> Any:
        if torch.compiler.is_compiling():
            return _packed(as_outputs(self.reference(*inputs), self.output_names))
        with self.lock:
            return _packed(as_outputs(self.reference(*inputs), self.output_names))

    def _expected(self, inputs: Sequence[Any], case: Case | None) -> list[torch.Tensor]:
        """As an operator must give them: new, contiguous tensors."""
        with self.lock:
            values = as_outputs(self.reference(*inputs), self.output_names)
        dtypes = self.output_dtypes if case else [None] * len(values)
        tensors = (torch.as_tensor(v, dtype=t, device=_device_of(inputs)) for v, t in zip(values, dtypes, strict=True))
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]

    def _describe(self, *inputs: Any) -> Any:
        if (case := self.case_of(inputs)) is None:
            return _packed(self._expected(inputs, None))
        pairs = zip(case.outputs, self.output_dtypes, strict=True)
        return _packed([torch.empty(shape, dtype=dtype, device=_device_of(inputs)) for shape, dtype in pairs])

    def _compute(self, *inputs: Any) -> Any:
        case = self.case_of(inputs)
        if case and case.agrees is None and not (self.cuda and torch.cuda.is_current_stream_capturing()):
            case.agrees = self._agrees(case, inputs)
        if not case or not case.agrees or (case.default_stream_only and not _on_default_stream(_device_of(inputs))):
            return _packed(self._expected(inputs, case))
        self.calls += 1
        return _packed(self._launch(case, inputs))

    def _launch(self, case: Case, inputs: Sequence[Any]) -> list[torch.Tensor]:
        device = _device_of(inputs)
        outputs = [_kernel.empty(s, dtype, device) for s, dtype in zip(case.outputs, self.output_dtypes, strict=True)]
        case.kernel(inputs, outputs)
        return outputs

    def _agrees(self, case: Case, inputs: Sequence[Any]) -> bool:
        """The judge drew other values, perhaps on another host."""
        copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in inputs]
        wanted = self._expected(copies, case)
        for name, copy, value in zip(self.input_names, copies, inputs, strict=True):
            if isinstance(value, torch.Tensor) and not torch.allclose(copy.float(), value.float(), 0, 0, True):
                raise Error(f"{self.name}: its reference changes the input '{name}', which an operator may not")
        if error := _excess_error(case, self._launch_alone(case, copies), wanted):
            text = f"{self.name}: its kernel is off by {error:.2g} on these inputs, so the reference will serve"
            warnings.warn(f"{text} the shapes {case.inputs}", stacklevel=1)
            return False
        if self.cuda and not self._follows_stream(case, copies, wanted):
            case.default_stream_only = True
            text = f"{self.name}: its kernel does not keep to the current stream, so the reference will serve"
            warnings.warn(f"{text} in CUDA graphs and on any but the default stream", stacklevel=1)
        return True

    def _launch_alone(self, case: Case, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """It is not yet known which stream the kernel takes."""
        if not self.cuda:
            return self._launch(case, inputs)
        device = _device_of(inputs)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(torch.cuda.default_stream(device)):
            outputs = self._launch(case, inputs)
        torch.cuda.synchronize(device)
        return outputs

    def _follows_stream(self, case: Case, inputs: Sequence[Any], wanted: list[torch.Tensor]) -> bool:
        inputs = [_kernel.aligned(value) for value in inputs]
        outputs = [torch.empty_like(want) for want in wanted]

        def poison() -> None:
            for output, want in zip(outputs, wanted, strict=True):
                output.view(-1).view(torch.uint8).copy_(~want.view(-1).view(torch.uint8))

        replayed = _stream.replay(lambda: case.kernel(inputs, outputs), poison, _device_of(inputs))
        return replayed and not _excess_error(case, outputs, wanted)


def _excess_error(case: Case, outputs: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    """The first that rounding does not explain, or 0."""
    for got, want in zip(outputs, wanted, strict=True):
        rounding = torch.finfo(want.dtype).eps if want.is_floating_point() else 0
        if (error := relative_error(got, want)) > min(max(8 * case.error, 4 * rounding, 1e-4), 0.5):
            return error
    return 0


def _on_default_stream(device: torch.device) -> bool:
    return torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def _device_of(inputs: Sequence[Any]) -> torch.device:
    return next(value.device for value in inputs if isinstance(value, torch.Tensor))


def _packed(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


_registered: dict[str, Winner] = {}


def winner_of(files: Files) -> Winner:
    """An operator's name can be registered once, so the same files give the same object."""
    content = json.dumps([files.name, files.definition, files.rules.get("weights"), files.solution, files.traces])
    stem = re.sub(r"\W", "_", files.name, flags=re.ASCII)
    identity = f"op_{stem}_{hashlib.sha256(content.encode()).hexdigest()[:12]}"
    if identity not in _registered:
        _registered[identity] = Winner(files, identity)
    return _registered[identity]
