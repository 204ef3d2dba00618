"""`from_pretrained` takes the files, classes, overrides and adapters that transformers takes."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import _COMMON, FAMILIES, OMNI_ENCODERS, assert_same_logits, generated_logits, tiny_model

import warpdecode as wd

each_way = pytest.mark.parametrize("format", [None, "bf16-packed"])  # transformers reads the experts, or the library


def other_model():
    model = tiny_model("qwen3")
    for parameter in model.parameters():
        parameter.data = parameter.data.flip(0)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_weights(model, stock):
    wd.restore(model)
    assert type(model) is type(stock)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def beside_stale_shards(folder):
    tiny_model("qwen3").save_pretrained(folder / "new")
    other_model().save_pretrained(folder, max_shard_size="60KB")
    shutil.move(folder / "new/model.safetensors", folder)
    return {}


def as_a_variant(folder):
    other_model().save_pretrained(folder)
    tiny_model("qwen3").save_pretrained(folder, variant="new", max_shard_size="60KB")
    return {"variant": "new"}


def in_a_subfolder(folder):
    other_model().save_pretrained(folder)
    tiny_model("qwen3").save_pretrained(folder / "new")
    return {"subfolder": "new"}


def named_by_the_config(folder):
    in_a_subfolder(folder)
    shutil.move(folder / "new/model.safetensors", folder / "named.safetensors")
    edit_json(folder / "config.json", transformers_weights="named.safetensors")
    return {}


def with_a_sidecar(folder):
    tiny_model("qwen3").save_pretrained(folder, max_shard_size="60KB")
    save_file({"mtp.fc.weight": torch.zeros(8, 8)}, folder / "mtp.safetensors")
    index = folder / "model.safetensors.index.json"
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | {"mtp.fc.weight": "mtp.safetensors"})
    return {}


def as_a_pickle(folder):
    other_model().save_pretrained(folder)
    torch.save(tiny_model("qwen3").state_dict(), folder / "pytorch_model.bin")
    return {"use_safetensors": False}


LAYOUTS = [beside_stale_shards, as_a_variant, in_a_subfolder, named_by_the_config, with_a_sidecar, as_a_pickle]


@each_way
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_files_are_those_that_transformers_chooses(layout, format, tmp_path):
    options = layout(tmp_path)
    assert_same_weights(wd.from_pretrained(tmp_path, format=format, **options), tiny_model("qwen3"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_those_files_are_downloaded(layout, tmp_path, monkeypatch):
    remote, local = tmp_path / "remote", tmp_path / "local"
    options = layout(remote)
    save_file({"other": torch.zeros(1)}, remote / "consolidated.safetensors")

    def download(name, allow_patterns, revision):
        assert (name, revision) == ("owner/model", "v2")
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            (local / path.relative_to(remote)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, local / path.relative_to(remote))
        return str(local)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model = wd.from_pretrained("owner/model", revision="v2", **options)
    assert model.name_or_path == "owner/model"
    assert_same_weights(model, tiny_model("qwen3"))
    weights = [path for path in local.rglob("*") if path.suffix in (".safetensors", ".bin")]
    assert sum(path.stat().st_size for path in weights) < 1.2 * model.get_memory_footprint()


def test_a_name_in_the_local_cache_needs_no_network(tmp_path):
    cached = tmp_path / "models--owner--model"
    tiny_model("qwen3").save_pretrained(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    model = wd.from_pretrained("owner/model", cache_dir=tmp_path, local_files_only=True)
    assert_same_weights(model, tiny_model("qwen3"))


@each_way
def test_keywords_override_the_config_and_reach_transformers(format, tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path)
    options = {
        "num_experts_per_tok": 5,
        "norm_topk_prob": False,
        "num_hidden_layers": 1,
        "attn_implementation": "eager",
    }
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    for given in (options, {"config": stock.config}):
        model, info = wd.from_pretrained(tmp_path, format=format, output_loading_info=True, **given)
        assert not info["missing_keys"] and model.config._attn_implementation == "eager"
        assert [entry.replaced for entry in model.warpdecode_report.entries] == ["block"]
        assert_same_logits(generated_logits(model), generated_logits(stock))


def test_a_dtype_is_honoured_and_rounding_is_reported(tmp_path):
    stock = tiny_model("qwen3", dtype=torch.float32)
    stock.save_pretrained(tmp_path)
    for options in ({"dtype": "auto"}, {"torch_dtype": torch.float32}):
        assert_same_weights(wd.from_pretrained(tmp_path, **options), stock)
    assert "rounded from float32 to BF16" in str(wd.from_pretrained(tmp_path).warpdecode_report)


def test_the_class_is_the_one_that_was_saved(tmp_path):
    config = tiny_model("qwen3").config
    stock = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
    stock.save_pretrained(tmp_path)
    assert_same_weights(wd.from_pretrained(tmp_path, format="bf16-packed"), stock)


def test_an_architecture_that_transformers_lacks_goes_by_its_model_type(tmp_path):
    stock = tiny_model("glm-4.5v")
    stock.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["AsReleasedForConditionalGeneration"])
    assert_same_weights(wd.from_pretrained(tmp_path, format="bf16-packed"), stock)


def test_both_language_models_of_qwen3_omni_are_packed(tmp_path):
    text = _COMMON | FAMILIES["qwen3-omni"][1]
    talker = {"text_config": text | {"shared_expert_intermediate_size": 32}, "thinker_hidden_size": 64}
    talker |= {"code_predictor_config": _COMMON | {"num_code_groups": 2}, "num_code_groups": 2, "spatial_merge_size": 2}
    sound = _COMMON | {"codebook_size": 8, "num_quantizers": 2, "decoder_dim": 16, "upsample_rates": (2,)}
    config = transformers.Qwen3OmniMoeConfig(
        thinker_config={"text_config": text, **OMNI_ENCODERS}, talker_config=talker, code2wav_config=sound
    )
    model = transformers.Qwen3OmniMoeForConditionalGeneration._from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.talker.named_parameters():
        if ".mlp." in name:
            parameter.data.normal_(std=0.1)  # transformers leaves them as it found them
    wd.accelerate(model, "mxfp8")
    model.save_pretrained(tmp_path)
    loaded = wd.from_pretrained(tmp_path)
    assert [(entry.reason, entry.format) for entry in loaded.warpdecode_report.entries] == [(None, "mxfp8")] * 4
    assert str(loaded.warpdecode_report.step).endswith("loop: this model hands generate() on to the models inside it")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@each_way
@pytest.mark.parametrize("beside_the_model", [False, True])
def test_an_adapter_is_loaded(beside_the_model, format, tmp_path):
    peft = pytest.importorskip("peft")
    base, adapter = tmp_path / "base", tmp_path / ("base" if beside_the_model else "adapter")
    tiny_model("qwen3").save_pretrained(base)
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, lora_alpha=32)
    stock = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    stock.save_pretrained(adapter)
    model = wd.from_pretrained(adapter, format=format)
    assert {entry.replaced for entry in model.warpdecode_report.entries} == {"block"}
    assert_same_logits(generated_logits(model), generated_logits(stock))


def test_an_adapter_is_never_dropped_for_want_of_peft(tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").write_text("{}")
    monkeypatch.setattr(transformers.utils, "is_peft_available", lambda: False)
    with pytest.raises(wd.UnsupportedError, match="holds an adapter, which needs the package peft"):
        wd.from_pretrained(tmp_path)


def as_int8(folder, chosen, **more):
    """Rewrites the chosen matrices as compressed-tensors' INT8, and returns the values that they then have."""
    tensors = load_file(folder / "model.safetensors")
    stored = dict(tensors)
    for name in [name for name in tensors if chosen(name) and tensors[name].dim() == 2]:
        scales = tensors[name].float().abs().amax(1, keepdim=True) / 127
        codes = (tensors[name] / scales).round()
        stored |= {name: codes.to(torch.int8), f"{name}_scale": scales}
        stored |= {name.removesuffix("weight") + key: tensor.clone() for key, tensor in more.items()}
        tensors[name] = (codes * scales).bfloat16()
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "packed.safetensors")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, disable_mmap=True)
    shutil.move(folder / "packed.safetensors", folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "a new one"})
    return stock


def test_what_no_kernel_takes_is_widened_with_its_cost(tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path)
    stock = as_int8(tmp_path, lambda name: ".layers.1." in name)
    with pytest.warns(UserWarning, match="layer 1's experts are widened to BF16.*8-bit.*98.3 kB in place of 53.2 kB"):
        model = wd.from_pretrained(tmp_path)
    assert "9 quantised linear layers were widened" in str(model.warpdecode_report)
    assert_same_weights(model, stock)


def test_a_tensor_that_widening_would_drop_is_named(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path)
    as_int8(tmp_path, lambda name: "q_proj" in name, pre_quant_scale=torch.ones(64))
    with pytest.raises(wd.UnsupportedError, match=r"q_proj\.pre_quant_scale has no place"):
        wd.from_pretrained(tmp_path)
