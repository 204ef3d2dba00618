"""Checkpoints packed by each format's own library. transformers' block runs on what that library unpacks."""

import json
import re
import tempfile
from pathlib import Path

import packers
import tiny_models
import torch
import transformers
from family_cases import LAYER, tiny_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from reference import random_states, write_block_case

TOKENS = 12
EXPERT_MATRIX = re.compile(r"(experts\.\d+|shared_experts?)\.\w+\.weight$")

# name: (family, a function that gives the packer and the quantization_config)
RECIPES = {
    "transformers-fp8-block": ("qwen3", packers.transformers_fp8),
    "transformers-fp8-ue8m0": ("qwen3", lambda: packers.transformers_fp8(scale_fmt="ue8m0")),
    "transformers-mxfp8": ("qwen3", lambda: packers.transformers_fp8(weight_block_size=(1, 32), scale_fmt="ue8m0")),
    "compressed-fp8-block": ("qwen3", lambda: packers.compressed_tensors("FP8_BLOCK")),
    "compressed-fp8-channel": ("glm-4.5", lambda: packers.compressed_tensors("FP8_DYNAMIC")),
    "compressed-fp8-tensor": ("mixtral", lambda: packers.compressed_tensors("FP8")),
    "compressed-mxfp8": ("qwen3", lambda: packers.compressed_tensors("MXFP8A16")),
    "compressed-mxfp4": ("qwen3", lambda: packers.compressed_tensors("MXFP4A16")),
    "compressed-nvfp4": ("qwen3", lambda: packers.compressed_tensors("NVFP4")),
    "compressed-int4": ("kimi-k2", lambda: packers.compressed_tensors("W4A16", ["re:.*shared_exp"], group_size=32)),
    "compressed-int4-zp": ("qwen3", lambda: packers.compressed_tensors("W4A16_ASYM", group_size=64)),
    "modelopt-fp8-tensor": ("qwen3", lambda: packers.modelopt("FP8")),
    "modelopt-fp8-channel": ("qwen3", lambda: packers.modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt-mxfp8": ("qwen3", lambda: packers.modelopt("MXFP8")),
    "modelopt-nvfp4": ("nemotron-h", lambda: packers.modelopt("NVFP4")),
    "gptq-symmetric": ("qwen3", lambda: packers.gptq(128, symmetric=True)),
    "gptq-asymmetric": ("qwen2", lambda: packers.gptq(32, symmetric=False)),
    "awq": ("mixtral", lambda: packers.awq(64)),
    "modelopt-fp8-block": ("qwen3", lambda: packers.modelopt("FP8_PB_WO")),
    "auto-round": ("qwen3", packers.auto_round),
    "quark-fp8": ("qwen3", lambda: packers.quark("fp8_e4m3", qscheme="per_channel")),
    "quark-mxfp4": ("qwen3", lambda: packers.quark("fp4", group_size=32)),
    "quark-int4": ("qwen3", lambda: packers.quark("int4", group_size=64)),
    "compressed-int8": ("qwen2", lambda: packers.compressed_tensors("W8A8")),
    "compressed-int8-packed": ("qwen3", lambda: packers.compressed_tensors("W8A16")),
    "compressed-int3-zp": ("qwen3", lambda: packers.compressed_tensors("W4A16_ASYM", num_bits=3)),
    "compressed-int4-groups-of-16": ("qwen3", lambda: packers.compressed_tensors("W4A16", group_size=16)),
    "transformers-fp8-block-64": ("qwen3", lambda: packers.transformers_fp8(weight_block_size=(64, 64))),
    "gptq-int8": ("qwen3", lambda: packers.gptq(64, symmetric=False, bits=8)),
    "gptq-int2": ("qwen3", lambda: packers.gptq(32, symmetric=True, bits=2)),
    "gptq-act-order": ("mixtral", lambda: packers.gptq(32, symmetric=False, reordered=True)),
}


def _sizes(family, hidden, width):
    """Three experts in one group, with every width set, whatever the family calls it."""
    sizes = {"hidden_size": hidden, "intermediate_size": width}
    for key in tiny_models.FAMILIES[family][1]:
        if key.endswith("intermediate_size"):
            sizes[key] = width
        elif key in ("num_experts", "num_local_experts", "n_routed_experts"):
            sizes[key] = 3
        elif key in ("n_group", "topk_group"):
            sizes[key] = 1
    return sizes


def _uneven(weights):
    """Gives each matrix, row and run of columns a size of its own, so that no scale can pass for another."""
    rows, columns = weights.shape[-2:]

    def factors(count, run):
        return (2 ** (torch.rand(-(-count // run)) - 0.5)).repeat_interleave(run)[:count]

    by_row = factors(rows, 1) * factors(rows, 128)
    return (weights * by_row[:, None] * factors(columns, 16) * factors(columns, 128) * factors(1, 1)).bfloat16()


def _matrix_by_matrix(pack_routed, pack_shared):
    def pack(name, weights):
        packer = pack_shared if "shared" in name else pack_routed
        if packer is None or not EXPERT_MATRIX.search(name):
            return {name: weights}, weights
        stored, values = packer(_uneven(weights))
        return {name.removesuffix("weight") + ending: tensor for ending, tensor in stored.items()}, values

    return pack


def _gpt_oss(name, weights):
    if not name.endswith(("gate_up_proj", "down_proj")):
        return {name: weights}, weights
    codes, scales = packers.mxfp4_codes(_uneven(weights.mT).contiguous())
    blocks = codes.unflatten(-1, (-1, 16))
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {name + "_blocks": blocks, name + "_scales": scales}, values


def _recipe(name):
    """The family, a function that packs any tensor by its name, and what to add to the config."""
    if name == "gpt-oss-mxfp4":
        return "gpt-oss", _gpt_oss, {"quantization_config": transformers.Mxfp4Config().to_dict()}
    if name == "deepseek-v4-mxfp4":
        pack_fp8, config = packers.transformers_fp8(scale_fmt="ue8m0")
        pack = _matrix_by_matrix(packers.deepseek_v4_fp4, pack_fp8)
        return "deepseek-v4", pack, {"quantization_config": config, "expert_dtype": "fp4"}
    if name in ("down-in-fp8", "one-expert-in-bf16"):
        (usual, config), (fp8, _) = packers.compressed_tensors("NVFP4"), packers.compressed_tensors("FP8_DYNAMIC")
        part, odd = ("down_proj", fp8) if name == "down-in-fp8" else ("experts.1.", None)
        return (
            "qwen3",
            lambda key, weights: _matrix_by_matrix(odd if part in key else usual, None)(key, weights),
            {"quantization_config": config},
        )
    family, recipe = RECIPES[name]
    pack, config = recipe()
    return family, _matrix_by_matrix(pack, None if config.get("ignore") else pack), {"quantization_config": config}


def _write_config(checkpoint, config):
    if "quant_algo" in config["quantization_config"]:
        companion = {"producer": {"name": "modelopt"}, "quantization": config.pop("quantization_config")}
        (checkpoint / "hf_quant_config.json").write_text(json.dumps(companion))
    (checkpoint / "config.json").write_text(json.dumps(config))


def make(name, folder):
    family, pack, additions = _recipe(name)
    hidden, width = (384, 256) if name.endswith("-block") else (256, 128)
    model = tiny_model(family, **_sizes(family, hidden, width))
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch)
        model.save_pretrained(plain)
        config = json.loads((plain / "config.json").read_text())
        tensors, stored = load_file(plain / "model.safetensors"), {}
        for key in tensors:
            if re.search(rf"layers\.{LAYER}\.(mlp|ffn|mixer|block_sparse_moe)\.", key):
                packed, tensors[key] = pack(key, tensors[key])
                stored |= packed
        save_file({key: value.contiguous().clone() for key, value in tensors.items()}, plain / "model.safetensors")
        unpacked = type(model).from_pretrained(plain, dtype=torch.float32, experts_implementation="eager")
        write_block_case(folder, unpacked, LAYER, random_states(TOKENS, hidden))

    checkpoint = folder / "checkpoint"
    checkpoint.mkdir()
    save_file({key: value.contiguous().clone() for key, value in stored.items()}, checkpoint / "model.safetensors")
    _write_config(checkpoint, config | additions)
