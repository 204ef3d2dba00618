"""vLLM's fused grouped top-k, called as its router calls it. Needs `vllm` (measured: 0.35.0)."""

import importlib.util
from pathlib import Path

import torch

# Importing vLLM takes long, and needs a hundred other packages.
vllm = importlib.util.find_spec("vllm")
if vllm is None or vllm.origin is None:
    raise ModuleNotFoundError("this baseline needs vLLM: pip install --no-deps vllm==0.35.0")
torch.ops.load_library(Path(vllm.origin).with_name("_moe_C_stable_libtorch.abi3.so"))

GROUPS, KEPT_GROUPS, TOP, ROUTED_SCALE, SIGMOID = 8, 4, 8, 2.5, 1


def run(logits: torch.Tensor, correction: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    route = torch.ops._moe_C.grouped_topk
    weights, ids = route(logits, GROUPS, KEPT_GROUPS, TOP, True, ROUTED_SCALE, correction, SIGMOID, None)
    return weights, ids
