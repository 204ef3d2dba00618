"""The kernels that can be timed. Each is imported only when it is asked for."""

import importlib
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Peer:
    """Its module has `entries(workload)`; if it is `swept`, also `variants(shape, format, tokens)` and `Pipeline`."""

    module_name: str
    formats: tuple[str, ...]
    swept: bool = False
    optional: bool = False  # its failure is reported, and does not fail the run

    def module(self) -> ModuleType:
        return importlib.import_module(f".{self.module_name}", __package__)


LIBRARY = "warpdecode"
PEERS = {
    LIBRARY: Peer("library", ("bf16", "fp8", "mxfp4")),
    "vllm": Peer("vllm_peer", ("bf16", "fp8"), swept=True),
    "triton_kernels": Peer("triton_kernels_peer", ("mxfp4",), swept=True, optional=True),
    "transformers": Peer("transformers_peer", ("bf16",), optional=True),
}
