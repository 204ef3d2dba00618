"""The kernels that can be timed. Each is imported only when it is asked for."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from .cases import Case
from .fetch import FLASHINFER, HUMMING, TVM_FFI, VLLM, Package
from .problem import Scope


@dataclass(frozen=True)
class Peer:
    """Its module has `entries(workload)`, or else the class named `pipeline`.

    That class is made from a workload, and has `run(first, second, index)` for the variants of its two GEMMs. Functions
    of (shape, format, tokens) list those: `variants` and `defaults`, or `lineups` if not every two go together.
    """

    module_name: str
    formats: tuple[str, ...]
    packages: tuple[Package, ...] = ()
    pipeline: str = ""
    compiles_without_gpu: bool = False
    scopes: tuple[Scope, ...] = (Scope.EXPERTS,)
    optional: bool = True  # its failure is reported, and does not fail the run

    def module(self) -> ModuleType:
        return importlib.import_module(f".{self.module_name}", __package__)

    def pipeline_of(self, workload: Any) -> Any:
        return getattr(self.module(), self.pipeline)(workload)

    def takes(self, case: Case) -> bool:
        return case.format in self.formats and case.scope in self.scopes


LIBRARY = "warpdecode"
PEERS = {
    LIBRARY: Peer("library", ("bf16", "fp8", "mxfp4"), scopes=tuple(Scope), optional=False),
    "vllm": Peer(
        "vllm_peer",
        ("bf16", "fp8"),
        (VLLM,),
        "Pipeline",
        compiles_without_gpu=True,
        scopes=(Scope.EXPERTS, Scope.BLOCK),
        optional=False,
    ),
    "flashinfer": Peer("flashinfer_peer", ("bf16",), (FLASHINFER, TVM_FFI), "Pipeline", compiles_without_gpu=True),
    "triton_kernels": Peer("triton_kernels_peer", ("mxfp4",), (VLLM,), "Pipeline", compiles_without_gpu=True),
    "humming": Peer("humming_peer", ("fp8", "mxfp4"), (HUMMING,), "Pipeline"),
    "humming-a8": Peer("humming_peer", ("fp8", "mxfp4"), (HUMMING,), "Fp8InputPipeline"),
    "monomoe": Peer("monomoe_peer", ("fp8",), (FLASHINFER, TVM_FFI), scopes=(Scope.TOP_K,)),
    "transformers": Peer("transformers_peer", ("bf16",)),
}
