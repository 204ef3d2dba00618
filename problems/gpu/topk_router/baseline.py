"""vLLM's fused softmax and top-k, called as its router calls it. Needs `vllm` (measured: 0.35.0)."""

import importlib.util
from pathlib import Path

import torch

# Importing vLLM takes long, and needs a hundred other packages.
vllm = importlib.util.find_spec("vllm")
if vllm is None or vllm.origin is None:
    raise ModuleNotFoundError("this baseline needs vLLM: pip install --no-deps vllm==0.35.0")
torch.ops.load_library(Path(vllm.origin).with_name("_moe_C_stable_libtorch.abi3.so"))


def run(logits: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> None:
    # It also writes each choice's source row. Then: renormalise, no bias, no padding.
    torch.ops._moe_C.topk_softmax(weights, ids, torch.empty_like(ids), logits, True, None, None)
