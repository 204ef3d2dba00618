"""FlashInfer's MonoMoE: top-k and the experts in one launch, for one shape in block FP8.

Its sources are built with the flags of FlashInfer's own JIT, and called through its binding.
"""

import functools
import importlib
import subprocess
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .fetch import FLASHINFER, TVM_FFI, nvcc
from .problem import Layers, Workload
from .timing import Entry

_SOFTMAX = 1
_FLAGS = (
    *("-std=c++17", "-O3", "-use_fast_math", "-DNDEBUG", "-gencode=arch=compute_90a,code=sm_90a"),
    *("--expt-relaxed-constexpr", "-static-global-template-stub=false", "-Xcompiler=-fPIC", "-shared"),
    *("-DFLASHINFER_ENABLE_BF16", "-DFLASHINFER_ENABLE_FP8_E4M3", "-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"),
)


def build() -> Path:
    """Needs nvcc, and no GPU."""
    library = FLASHINFER.folder / "monomoe.so"
    if not library.exists():
        sources = [FLASHINFER.folder / "monomoe" / name for name in ("monomoe_binding.cu", "src/moe_tma.cu")]
        includes = [f"-I{FLASHINFER.folder}/include", f"-I{TVM_FFI.folder}/tvm_ffi/include"]
        partial = library.with_suffix(".partial")
        subprocess.run([nvcc(), *_FLAGS, *includes, *sources, "-lcuda", "-o", partial], check=True)
        partial.replace(library)
    return library


@functools.cache
def _kernel() -> Any:
    TVM_FFI.make_importable()
    return importlib.import_module("tvm_ffi").load_module(str(build()))


def interleaved(gate_up: Tensor) -> Tensor:
    """Eight gate rows, then their eight up rows, and so on. The scales keep their order."""
    return gate_up.view(torch.uint8).unflatten(1, (2, -1, 8)).transpose(1, 2).flatten(1, 3).view(gate_up.dtype)


_INTERLEAVED: weakref.WeakKeyDictionary[Layers, list[Tensor]] = weakref.WeakKeyDictionary()


def entries(workload: Workload) -> Iterator[Entry]:
    layers, kernel = workload.layers, _kernel()
    if layers not in _INTERLEAVED:
        _INTERLEAVED[layers] = [interleaved(layer.gate_up.weights) for layer in layers.copies]
    scratch = torch.zeros(kernel.monomoe_scratchpad_size(), dtype=torch.uint8, device=layers.device)
    outputs = [torch.empty_like(x) for x in workload.x]

    def call(index: int) -> Tensor:
        layer, gate_up = workload.layer(index), _INTERLEAVED[layers][workload.copy_of(index)]
        inputs = (workload.x[index], workload.logits[index])
        weights = (gate_up, layer.gate_up.scales, layer.down.weights, layer.down.scales)
        kernel.monomoe_topk(*inputs, *weights, outputs[index], scratch, layers.shape.top_k, _SOFTMAX, True)
        return outputs[index]

    yield Entry("monomoe", call)
