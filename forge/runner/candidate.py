"""The process of a Python candidate or a torch extension. It only calls the candidate: the judge checks elsewhere.

candidate.py DEVICE FILE FUNCTION module|tvm-ffi destination|return OUTPUT_NAME...
"""

import gc
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.utils.dlpack

import native


class Outcome(IntEnum):
    """As in protocol.h."""

    ERROR = 1
    WRONG_SHAPE = 2
    WRONG_DTYPE = 3
    NOT_A_TENSOR = 4


class BadOutputError(Exception):
    def __init__(self, outcome: Outcome, text: str) -> None:
        super().__init__(text)
        self.outcome = outcome


def load(path: Path, name: str) -> Callable[..., Any]:
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    # As part of a package, since FlashInfer-Bench's solutions may import their other files relatively.
    sys.modules["solution"] = package = ModuleType("solution")
    package.__path__ = [str(Path.cwd())]
    parts = ("solution", *path.relative_to(Path.cwd()).parent.parts, path.stem.replace(".", "_"))
    spec = importlib.util.spec_from_file_location("benchmark_kernel" if path.suffix == ".so" else ".".join(parts), path)
    if spec is None or spec.loader is None:
        sys.exit(f"{path.name} is not a Python module.")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    function: Callable[..., Any] = getattr(module, name)
    return function


def load_tvm_ffi(path: Path, name: str) -> Callable[..., Any]:
    module = importlib.import_module("tvm_ffi").load_module(str(path))
    # Through the module, which must outlive its functions.
    return lambda *arguments: getattr(module, name)(*arguments)


class Caller:
    def __init__(self, runner: native.Runner, function: Callable[..., Any], returns: bool, names: list[str]) -> None:
        self.runner = runner
        self.function = function
        self.returns = returns
        self.names = names
        self.arguments: list[Any] = []
        self.outputs: list[torch.Tensor] = []
        self.returned: list[torch.Tensor] = []  # kept alive until they have been copied

    def argument(self, tensor: native.Tensor) -> Any:
        dtype = native.torch_dtype(native.DTYPE_NAMES[tensor.dtype])
        if tensor.data is not None:
            return self.runner.tensor_at(tensor.data, dtype, tensor.shape[: tensor.rank])
        if dtype.is_floating_point:
            return tensor.scalar
        return bool(tensor.scalar) if dtype == torch.bool else int(tensor.scalar)

    def prepare(self, pointer: Any) -> None:
        call = pointer.contents
        self.returned = []
        self.outputs = [self.argument(call.outputs[i]) for i in range(call.output_count)]
        self.arguments = [self.argument(call.inputs[i]) for i in range(call.input_count)]
        self.arguments += [] if self.returns else self.outputs

    def run(self, results: Any) -> None:
        returned = self.function(*self.arguments)
        if not self.returns:
            return
        values = native.as_outputs(returned, self.names)
        if len(values) != len(self.names):
            raise BadOutputError(Outcome.WRONG_SHAPE, f"Return the outputs {self.names}; {len(values)} came back.")
        for i, value in enumerate(values):
            self.returned.append(plain_tensor(value, self.outputs[i], self.names[i]))
            results[i] = self.returned[i].data_ptr()

    def reporting(self, step: Callable[[Any], None]) -> Callable[[Any], None]:
        def guarded(argument: Any) -> None:
            try:
                step(argument)
            except BadOutputError as error:
                self.runner.library.wf_report(error.outcome, str(error).encode())
            except BaseException:  # sys.exit too
                text = traceback.format_exc(limit=-6)[-4000:]
                self.runner.library.wf_report(Outcome.ERROR, text.encode(errors="replace"))

        return guarded


def plain_tensor(value: Any, expected: torch.Tensor, name: str) -> torch.Tensor:
    """A contiguous tensor on the device, whose memory can be read as it stands."""
    if isinstance(value, int | float):
        value = torch.tensor(value, dtype=expected.dtype)
    if not isinstance(value, torch.Tensor) and hasattr(value, "__dlpack__"):
        value = torch.utils.dlpack.from_dlpack(value)
    if not isinstance(value, torch.Tensor):
        raise BadOutputError(Outcome.ERROR, f"Output '{name}' must be a tensor, not {type(value).__name__}.")
    if type(value) is not torch.Tensor:
        raise BadOutputError(Outcome.NOT_A_TENSOR, f"Output '{name}' is a {type(value).__name__}.")
    if value.shape != expected.shape:
        text = f"Output '{name}' has the shape {list(value.shape)}; it must be {list(expected.shape)}."
        raise BadOutputError(Outcome.WRONG_SHAPE, text)
    if value.dtype != expected.dtype:
        raise BadOutputError(Outcome.WRONG_DTYPE, f"Output '{name}' is {value.dtype}; it must be {expected.dtype}.")
    return value.to(expected.device).contiguous()


def main() -> None:
    device, path, function, binding, style, *names = sys.argv[1:]
    runner = native.Runner(device)
    runner.library.wf_announce()
    loaded = (load_tvm_ffi if binding == "tvm-ffi" else load)(Path(path).absolute(), function)
    caller = Caller(runner, loaded, style == "return", names)
    gc.freeze()  # or a collection walks all of torch inside a timed call
    prepare = native.PrepareFunction(caller.reporting(caller.prepare))
    runner.check(runner.library.wf_serve(prepare, native.TimedFunction(caller.reporting(caller.run))) == 0)
    os._exit(0)


if __name__ == "__main__":
    main()
