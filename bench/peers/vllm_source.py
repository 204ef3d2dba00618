"""vLLM's Triton kernel, its launcher and its choice of tiles, run from the fetched files without importing vLLM."""

import ast
import functools
import json
import logging
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from .fetch import VLLM
from .method import Shape
from .problem import FP8_BLOCK

_FUNCTIONS = {
    "utils.py": {"enable_swap_ab"},
    "fused_moe.py": {
        "write_zeros_to_output",
        "fused_moe_kernel",
        "invoke_fused_moe_triton_kernel",
        "get_default_config",
    },
}


@functools.cache
def _capability() -> int:
    interpreting = triton.knobs.runtime.interpret
    return 90 if interpreting else int(triton.runtime.driver.active.get_current_target().arch)


def _surroundings() -> dict[str, Any]:
    """What those functions use of the rest of vLLM, as it is on an NVIDIA GPU with default settings."""
    platform = SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_device_capability=lambda wanted: _capability() == wanted,
        is_device_capability_family=lambda wanted: _capability() // 10 == wanted // 10,
    )
    return {
        "__name__": "vllm_fused_moe",
        "Any": Any,
        "functools": functools,
        "torch": torch,
        "triton": triton,
        "tl": tl,
        "current_platform": platform,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "logger": logging.getLogger("vllm"),
        "resolve_moe_use_td": lambda: False,
        "warn_if_moe_use_td_ineffective": lambda *_, **__: None,
        "set_triton_allocator": lambda device: triton.set_allocator(
            lambda size, *_: torch.empty(size, dtype=torch.int8, device=device)
        ),
    }


@functools.cache
def functions() -> SimpleNamespace:
    namespace = _surroundings()
    for name, wanted in _FUNCTIONS.items():
        path = VLLM.folder / name
        module = ast.parse(path.read_text())
        module.body = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name in wanted]
        # Under its real file name, where Triton looks for a kernel's text.
        exec(compile(module, str(path), "exec"), namespace)
    return SimpleNamespace(**namespace)


def _is_for(path: Path, format: str) -> bool:
    fp8 = f"dtype=fp8_w8a8,block_shape=[{FP8_BLOCK},{FP8_BLOCK}]"
    if path.stem.endswith("_down"):  # for the path on sorted activations
        return False
    return fp8 in path.name if format == "fp8" else "dtype=" not in path.name


@functools.cache
def shipped_configs(shape: Shape, format: str, tokens: int) -> list[dict[str, int]]:
    """vLLM's default for this call, and what it ships for this shape on an H100 or an H200."""
    quantization = ("fp8_w8a8", [FP8_BLOCK, FP8_BLOCK]) if format == "fp8" else (None, None)
    sizes = (tokens, shape.experts, shape.intermediate, shape.hidden, shape.top_k)
    configs = [functions().get_default_config(*sizes, *quantization)]
    for path in sorted(
        VLLM.folder.glob(f"configs/E={shape.experts},N={shape.intermediate},device_name=NVIDIA_H[12]00*")
    ):
        if _is_for(path, format):
            table = {int(batch): config for batch, config in json.loads(path.read_text()).items() if batch.isdigit()}
            configs.append(table[min(table, key=lambda batch: abs(batch - tokens))])
    return configs
