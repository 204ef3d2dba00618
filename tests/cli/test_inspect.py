"""`inspect` on a config alone, and on a checkpoint's headers."""

import json
import shutil

import command
import pytest
from safetensors.torch import load_file, save_file

CONFIG = {
    "model_type": "deepseek_v3",
    "hidden_size": 1024,
    "moe_intermediate_size": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 6,
    "first_k_dense_replace": 2,
    "routed_scaling_factor": 2.827,
    "quantization_config": {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["model.layers.5.mlp.shared_experts"],
    },
}
FP8_EXPERT = 3 * (1024 * 256 + 8 * 2 * 4)
ROUTER = 64 * (1024 * 2 + 4)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def test_text(folder):
    assert command.call("inspect", folder).stdout == (
        "family         DeepSeek-V3\n"
        "MoE layers     2-5 (4 of 6)\n"
        "shape          hidden 1024, intermediate 256, 64 experts, top 4\n"
        "routing        sigmoid, selection bias, 4 of 8 groups by top2-sum, renormalised, scaled by 2.827\n"
        "activation     swiglu\n"
        "shared expert  intermediate 256\n"
        "tensors        none read; the formats are the config's\n"
        "\n"
        "layers         2-4\n"
        "format         fp8; shared expert fp8\n"
        "bytes a token  4.1 MB a layer (experts 3.1 MB, shared 786.6 kB, router 131.3 kB)\n"
        "floor          3.1 us a layer at one token (1.8 us + bytes at 3.21 TB/s)\n"
        "\n"
        "layers         5\n"
        "format         fp8; shared expert bf16\n"
        "bytes a token  4.9 MB a layer (experts 3.1 MB, shared 1.6 MB, router 131.3 kB)\n"
        "floor          3.3 us a layer at one token (1.8 us + bytes at 3.21 TB/s)\n"
    )


def test_json(folder):
    report = command.inspect(folder, "--read-rate", "0.5")
    group = report["layer_groups"][0]
    total = 5 * FP8_EXPERT + ROUTER
    assert (report["version"], report["moe_layers"], report["routing"]["scale"]) == (1, [2, 3, 4, 5], 2.827)
    assert group["bytes_per_token"] == {
        "experts": 4 * FP8_EXPERT,
        "shared": FP8_EXPERT,
        "router": ROUTER,
        "total": total,
    }
    assert group["floor_us"] == pytest.approx(1.8 + total / 0.5e6)


def test_what_is_unsupported_is_named(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": {"quant_method": "hqq"}}))
    command.assert_refused(command.call("inspect", folder), "config.json", "quant_method", "hqq")


@pytest.mark.parametrize("rate", ["0", "nan", "fast"])
def test_a_bad_read_rate_is_named(folder, rate):
    command.assert_refused(command.call("inspect", folder, "--read-rate", rate), "--read-rate")


@pytest.mark.parametrize("name", ["qwen2", "compressed-int4", "modelopt-nvfp4", "gpt-oss-mxfp4", "awq"])
def test_bytes_from_the_config_are_those_of_the_tensors(case_folder, name):
    checkpoint = case_folder(name) / "checkpoint"
    reports = [command.inspect(path)["layer_groups"] for path in (checkpoint, checkpoint / "config.json")]
    for part in ("experts", "shared"):
        assert reports[0][0]["bytes_per_token"][part] == reports[1][0]["bytes_per_token"][part]


def test_a_missing_tensor_is_named(case_folder, tmp_path):
    checkpoint = shutil.copytree(case_folder("mixtral") / "checkpoint", tmp_path / "model")
    name = "model.layers.1.block_sparse_moe.experts.0.w3.weight"
    tensors = {key: value.clone() for key, value in load_file(checkpoint / "model.safetensors").items() if key != name}
    save_file(tensors, checkpoint / "model.safetensors")
    command.assert_refused(command.call("inspect", checkpoint), name, "missing")


def test_what_modelopt_leaves_of_an_fp8_model_is_fp8(folder):
    quantization = CONFIG["quantization_config"] | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}
    quantization |= {"ignore": ["*.attn.*", "*.ffn.shared_experts.*"], "modules_to_not_convert": []}
    changes = {"model_type": "deepseek_v4", "expert_dtype": "fp4", "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    groups = command.inspect(folder)["layer_groups"]
    assert {(group["format"]["name"], group["shared_format"]["name"]) for group in groups} == {("nvfp4", "fp8")}


def test_layers_that_depart_from_the_first_say_how(case_folder):
    assert "shape          hidden 64, intermediate 32, 8 experts, top 2\nformat" in inspected(case_folder("hunyuan"))
    assert "limit          0.5; shared expert 0.25\n" in inspected(case_folder("step-3.7"))


def inspected(case):
    return command.call("inspect", case / "checkpoint").stdout
