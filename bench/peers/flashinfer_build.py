"""Exports FlashInfer's two CuTe-DSL GEMMs for Hopper, as a shared library for each tactic. This needs no GPU."""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from .fetch import CUTE_DSL, FLASHINFER, TVM_FFI, nvcc

_KERNELS = "flashinfer.fused_moe.cute_dsl.hopper"
# The kernels' files import these, and call nothing of them.
_LEFT_OUT = ("flashinfer.api_logging", "flashinfer.utils", "flashinfer.jit.moe_utils")


@dataclass(frozen=True)
class Tactic:
    gemm: str  # gate_up or down
    m: int
    n: int
    swizzle: int = 1
    cluster: int = 1
    along_m: bool = False

    def __str__(self) -> str:
        text = f"{self.m}x{self.n} swizzle={self.swizzle} cluster={self.cluster}"
        return text + (" along-m" if self.along_m else "")


def _export(tactic: Tactic, top_k: int, clusters: int, target: Path) -> None:
    sys.path[:0] = [str(FLASHINFER.folder), str(CUTE_DSL.folder / "nvidia_cutlass_dsl" / "dsl_packages")]
    CUTE_DSL.make_importable()
    sys.modules.update({name: mock.MagicMock() for name in _LEFT_OUT})
    cutlass, cute = (importlib.import_module(name) for name in ("cutlass", "cutlass.cute"))
    settings = {"swizzle_size": tactic.swizzle, "raster_along_m": tactic.along_m, "enable_pdl": True}
    pointers = [(cutlass.BFloat16, 16)] * 3 + [(cutlass.Int32, 4)] * 4
    if tactic.gemm == "gate_up":
        module = importlib.import_module(f"{_KERNELS}.contiguous_gather_grouped_gemm_act_fusion")
        kind, sizes = module.Sm90ContiguousGatherGroupedGemmActFusionKernel, 5
    else:
        module = importlib.import_module(f"{_KERNELS}.contiguous_grouped_gemm_finalize_fusion")
        kind, sizes = module.Sm90ContiguousGroupedGemmFinalizeFusionKernel, 6
        settings["use_fused_finalize"] = False
        pointers.append((cutlass.Float32, 4))
    gemm = kind(cutlass.Float32, (tactic.m, tactic.n), top_k, cluster_shape_mn=(1, tactic.cluster), **settings)
    # Only the examples' types are compiled in.
    examples = [
        cute.runtime.make_ptr(dtype, 0, cutlass.AddressSpace.gmem, assumed_align=align) for dtype, align in pointers
    ]
    cute.compile(
        gemm.wrapper,
        *examples,
        *[1024] * sizes,
        max_active_clusters=clusters,
        stream=cute.runtime.make_fake_stream(),
        options="--enable-tvm-ffi --gpu-arch sm_90a",
    ).export_to_c(str(target), function_name="gemm")


@functools.cache
def kernel(tactic: Tactic, top_k: int) -> Any:
    """Takes addresses, then sizes, then a stream."""
    os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")  # or its import compiles an extension for tensors
    TVM_FFI.make_importable()
    tvm_ffi = importlib.import_module("tvm_ffi")
    clusters = torch.cuda.get_device_properties(0).multi_processor_count // tactic.cluster
    library = FLASHINFER.folder / "built" / f"{tactic.gemm} {tactic} k={top_k} grid={clusters}.so".replace(" ", "_")
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        # CuTe DSL warns of every old name that FlashInfer uses.
        with tempfile.TemporaryDirectory(dir=library.parent) as name, warnings.catch_warnings(record=True):
            exported, linked = Path(name) / "gemm.o", Path(name) / "gemm.so"
            _export(tactic, top_k, clusters, exported)
            runtime = CUTE_DSL.folder / "nvidia_cutlass_dsl" / "cu13" / "lib" / "libcuda_dialect_runtime_static.a"
            subprocess.run([nvcc(), "-shared", "-cudart=shared", exported, runtime, "-o", linked], check=True)
            linked.replace(library)
    return tvm_ffi.load_module(str(library)).gemm
