"""vLLM's own layer reads what `save_pretrained` wrote. Only its choice of a GPU kernel is stood in for."""

import importlib
import json

import pytest
import torch
from safetensors.torch import load_file
from test_vllm import _one_rank, config  # noqa: F401
from tiny_models import tiny_model
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, compressed_tensors_moe

import warpdecode as wd

PREFIX = "model.layers.0.mlp.experts"

# format: (the module of vLLM's that must take it, the function by which that picks a kernel)
METHODS = {
    "fp8": ("w8a8_fp8", "select_fp8_moe_backend"),
    "fp8-channel": ("w8a8_fp8", "select_fp8_moe_backend"),
    "fp8-tensor": ("w8a8_fp8", "select_fp8_moe_backend"),
    "mxfp8": ("w8a8_mxfp8", "select_mxfp8_moe_backend"),
    "mxfp4": ("w4a4_mxfp4", "select_mxfp4_moe_backend"),
    "nvfp4": ("w4a4_nvfp4", "select_nvfp4_moe_backend"),
    "int4": ("wna16", "select_wna16_moe_backend"),
    "int4-zp": ("wna16", "select_wna16_moe_backend"),
}


@pytest.mark.usefixtures("config")
@pytest.mark.parametrize("format", METHODS)
def test_vllm_loads_saved_experts(format, tmp_path, monkeypatch):
    model = tiny_model("qwen3", num_hidden_layers=1, hidden_size=256, moe_intermediate_size=128)
    wd.accelerate(model, format, 32)
    model.save_pretrained(tmp_path)
    method = importlib.import_module(f"{compressed_tensors_moe.__name__}.compressed_tensors_moe_{METHODS[format][0]}")
    monkeypatch.setattr(method, METHODS[format][1], lambda *_, **__: (None, None))
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    quantization = compressed_tensors.CompressedTensorsConfig.from_config(saved)
    held = FusedMoEFactory(
        8, 2, 256, 128, params_dtype=torch.bfloat16, prefix=PREFIX, quant_config=quantization
    ).routed_experts
    assert type(held.quant_method).__module__ == method.__name__

    tensors = load_file(tmp_path / "model.safetensors")
    filled = set(
        held.load_weights(
            (name.removeprefix(f"{PREFIX}."), tensor) for name, tensor in tensors.items() if PREFIX in name
        )
    )
    assert filled == {name for name, _ in held.named_parameters() if "input" not in name}

    ours = model.get_submodule(PREFIX)
    for name, parts in (("w13", (ours.gate, ours.up)), ("w2", (ours.down,))):
        codes = getattr(held, f"{name}_weight" if "fp8" in format else f"{name}_weight_packed")
        assert torch.equal(codes.view(torch.uint8), torch.cat([part.weights for part in parts], 1))
        scales, wanted = getattr(held, f"{name}_weight_scale").data, torch.cat([part.scales for part in parts], 1)
        wanted = wanted.view(scales.dtype) if wanted.itemsize == 1 else wanted.to(scales.dtype)
        assert torch.equal(scales.flatten().view(torch.uint8), wanted.flatten().view(torch.uint8))
