"""Calls a built solution in this process, keeping the promises that the judge made to it."""

import ctypes
import importlib
import importlib.util
import math
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from . import Error, _abi

ALIGNMENT = 256  # warpforge.h
Kernel = Callable[[Sequence[Any], Sequence[torch.Tensor]], None]  # fills the outputs from the inputs


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return torch.empty(shape, dtype=dtype, device=device)
    # torch aligns host memory to 64 bytes. A slice of the storage has no offset, which torch.compile counts on.
    size = math.prod(shape) * dtype.itemsize
    storage = torch.UntypedStorage(size + ALIGNMENT, device=device)
    start = -storage.data_ptr() % ALIGNMENT
    return torch.empty(0, dtype=dtype, device=device).set_(storage[start : start + size], 0, shape, ())


def aligned(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or (value.data_ptr() % ALIGNMENT == 0 and value.is_contiguous()):
        return value
    return empty(value.shape, value.dtype, value.device).copy_(value)


def import_file(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    if path.suffix == ".py":
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _import_solution(package: str, sources: Path, entry: Path) -> ModuleType:
    """Its other files may be imported by their plain names, which another winner's files may have too."""
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(sources)]
    path, known = list(sys.path), set(sys.modules)
    sys.path[:0] = [str((sources / entry).parent), str(sources)]
    try:
        return import_file(".".join([package, *entry.parent.parts, entry.stem.replace(".", "_")]), sources / entry)
    finally:
        sys.path[:] = path
        for name in set(sys.modules) - known:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or "/"
            if not name.startswith(package) and Path(file).is_relative_to(sources):
                del sys.modules[name]


class _Plain:
    """The C entry point. Its arguments are kept for each set of shapes, since filling them takes longer than a norm."""

    def __init__(self, file: Path, function: str, dtypes: list[str], cuda: bool) -> None:
        library = ctypes.CDLL(str(file))
        self.function = getattr(library, function)
        self.function.restype = None
        self.launch_error = library.wf_launch_error if cuda else None
        if self.launch_error:
            self.launch_error.restype = ctypes.c_char_p
        self.dtypes = [_abi.DTYPE_NAMES.index(name) for name in dtypes]

    def bind(self, shapes: Sequence[Sequence[int] | None], input_count: int) -> Kernel:
        array = (_abi.Tensor * len(shapes))()
        tensors = list(array)
        for tensor, shape, dtype in zip(tensors, shapes, self.dtypes, strict=True):
            tensor.size, tensor.dtype = ctypes.sizeof(tensor), dtype
            tensor.rank, tensor.elements = len(shape or ()), math.prod(shape or ())
            tensor.shape[: tensor.rank] = shape or ()
        pointers = ctypes.pointer(tensors[0]), ctypes.pointer(tensors[input_count])
        call = _abi.Call(ctypes.sizeof(_abi.Call), *pointers, input_count, len(shapes) - input_count)
        argument = ctypes.pointer(call)

        def kernel(inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
            for tensor, value in zip(tensors, (*inputs, *outputs), strict=True):
                if isinstance(value, torch.Tensor):
                    tensor.data = value.data_ptr()
                else:
                    tensor.scalar = value
            if self.launch_error:
                call.stream = torch.cuda.current_stream().cuda_stream
            self.function(argument)
            if self.launch_error and (error := self.launch_error()):
                raise Error(f"a kernel's launch failed: {error.decode()}")

        return kernel


class Solution:
    def __init__(self, folder: Path, spec: dict[str, Any], definition: dict[str, Any], name: str, cuda: bool) -> None:
        self.lock = threading.Lock()  # it was judged one call at a time, and may keep scratch memory
        self.cuda = cuda
        self.returns = not spec["destination_passing_style"]
        self.output_names = list(definition["outputs"])
        self.input_count = len(definition["inputs"])
        file, function = spec["entry_point"].rsplit("::", 1)
        library, binding = folder / "kernel.so", spec.get("binding")
        if cuda:
            ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # a build leaves the driver to its host
        self.plain: _Plain | None = None
        if binding == "c":
            dtypes = [tensor["dtype"] for side in ("inputs", "outputs") for tensor in definition[side].values()]
            self.plain = _Plain(library, function, dtypes, cuda)
            return
        if binding == "tvm-ffi":
            self.module = importlib.import_module("tvm_ffi").load_module(str(library))
        elif binding == "torch":
            self.module = import_file(f"{name}.benchmark_kernel", library)
        else:
            self.module = _import_solution(f"warpforge_solution_{name}", folder / "src", Path(file))
        self.function = getattr(self.module, function)

    def _call_with_tensors(self, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        if not self.returns:
            self.function(*inputs, *outputs)
            return
        # The judge copies too, so what comes back may be an input, or a buffer that the next call overwrites.
        for output, value in zip(outputs, _abi.as_outputs(self.function(*inputs), self.output_names), strict=True):
            output[...] = value if isinstance(value, torch.Tensor | int | float) else torch.from_dlpack(value)

    def bind(self, shapes: Sequence[Sequence[int] | None]) -> Kernel:
        """For inputs and then outputs of these shapes; a scalar has none."""
        call = self.plain.bind(shapes, self.input_count) if self.plain else self._call_with_tensors

        def kernel(inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
            inputs = [aligned(value) for value in inputs]
            with self.lock:
                if self.cuda:
                    with torch.cuda.device(outputs[0].device):
                        call(inputs, outputs)
                else:
                    call(inputs, outputs)

        return kernel
