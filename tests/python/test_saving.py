"""A quantised model is saved in its format's own layout. tests/cli has the owners' libraries read it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import generated_logits, tiny_model

import warpdecode as wd

LOSSY = [name for name in wd.format_names() if not name.startswith("bf16")]
FAMILIES = ["mixtral", "granite", "deepseek-v3", "nemotron-h", "llama4", "gpt-oss", "step-3.7", "minimax-m3", "gemma4"]


def assert_same_bits(loaded, model):
    found, wanted = loaded.state_dict(), model.state_dict()
    assert found.keys() == wanted.keys()
    assert [name for name in wanted if not torch.equal(found[name], wanted[name])] == []


@pytest.mark.parametrize(
    ("family", "format"),
    [*(("qwen2", name) for name in LOSSY), *((name, "nvfp4") for name in FAMILIES), ("gpt-oss", "mxfp4")],
)
def test_a_saved_model_loads_with_the_same_bits(family, format, tmp_path):
    model = tiny_model(family)
    wd.accelerate(model, format, 32)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    loaded = wd.from_pretrained(tmp_path)
    assert {entry.format for entry in loaded.warpdecode_report.entries} == {format}
    assert loaded.warpdecode_report.notes == ()
    assert_same_bits(loaded, model)


def test_layers_in_different_formats_are_saved_again_and_again(tmp_path):
    model = tiny_model("qwen3", num_hidden_layers=3)
    first, _, last = (layer.mlp.experts for layer in model.model.layers)
    for experts, format in ((last, "int4-zp"), (first, "mxfp8")):
        others = [layer.mlp.experts for layer in model.model.layers if layer.mlp.experts is not experts]
        for other in others:
            other.extra = torch.nn.Identity()  # which keeps it as it is
        wd.accelerate(model, format, -1)
        for other in others:
            del other.extra
    model.save_pretrained(tmp_path / "once")
    wd.from_pretrained(tmp_path / "once").save_pretrained(tmp_path / "twice")
    loaded = wd.from_pretrained(tmp_path / "twice")
    assert [entry.format for entry in loaded.warpdecode_report.entries] == ["mxfp8", "bf16", "int4-zp"]
    assert loaded.warpdecode_report.notes == ()
    assert_same_bits(loaded, model)


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
@pytest.mark.parametrize("format", ["bf16", "bf16-packed"])
def test_packed_bf16_is_saved_as_the_stock_model_is(family, format, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "stock")
    wd.from_pretrained(tmp_path / "stock", format=format).save_pretrained(tmp_path / "ours")
    stock, ours = (load_file(tmp_path / name / "model.safetensors") for name in ("stock", "ours"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    stock, ours = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("stock", "ours"))
    assert ours == stock


def test_a_restored_model_is_saved_plain(tmp_path):
    model = tiny_model("qwen3")
    wd.accelerate(model, "fp8")
    model.save_pretrained(tmp_path)
    wd.restore(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(generated_logits(loaded), generated_logits(model))
