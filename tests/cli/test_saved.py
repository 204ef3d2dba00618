"""What `save_pretrained` writes for a quantised model is read by its format's owner."""

import json

import cases
import packers
import pytest
import torch
from safetensors.torch import load_file
from tiny_models import tiny_model
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import warpdecode as wd

FORMATS = [(name, 32) for name in wd.format_names() if not name.startswith("bf16")] + [("int4", -1)]


def saved(family, format, group_size, folder):
    model = tiny_model(family, num_hidden_layers=1, hidden_size=256, intermediate_size=128)
    wd.accelerate(model, format, group_size)
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return model.model.layers[0].mlp.experts, config, load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("format", "group_size"), FORMATS)
def test_compressed_tensors_reads_each_format(format, group_size, tmp_path):
    experts, config, tensors = saved("mixtral", format, group_size, tmp_path)
    for leaf, projection in (("w1", experts.gate), ("w3", experts.up), ("w2", experts.down)):
        name, ours = f"model.layers.0.block_sparse_moe.experts.5.{leaf}", experts.dense(projection)[5]
        stored = {key.removeprefix(f"{name}."): tensor for key, tensor in tensors.items() if key.startswith(name)}
        try:
            theirs = packers.read_compressed_tensors(config, name, stored, ours.shape)
        except cases.UnavailableError as error:
            pytest.skip(str(error))
        torch.testing.assert_close(theirs.bfloat16(), ours, rtol=2**-7, atol=0)  # it may round twice
    if format == "nvfp4":  # vLLM keeps one of the two
        assert torch.equal(experts.gate.global_scales, experts.up.global_scales)


def test_transformers_reads_gpt_oss_in_mxfp4(tmp_path):
    experts, config, tensors = saved("gpt-oss", "mxfp4", 0, tmp_path)
    assert config["quant_method"] == "mxfp4"
    for name, ours in experts.host_tensors().items():
        key = f"model.layers.0.mlp.experts.{name}"
        theirs = (
            tensors[key]
            if "bias" in name
            else convert_moe_packed_tensors(tensors[f"{key}_blocks"], tensors[f"{key}_scales"])
        )
        assert torch.equal(theirs, ours)
