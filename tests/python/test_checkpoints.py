import gc
import json

import pytest
import torch
import transformers
from layers import assert_close
from safetensors.torch import load_file, save_file
from stepping import ALL_EXPERTS
from tiny_models import assert_same_logits, generated_logits, tiny_model

import warpdecode as wd

SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
FP8 = torch.float8_e4m3fn


def compressed_tensors(format, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


# format: (quantization_config, one matrix's tensors on disk)
ON_DISK = {
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"},
        lambda p: {"weight": p.weights[0].view(FP8), "weight_scale_inv": p.scales[0]},
    ),
    "fp8-channel": (
        compressed_tensors("float-quantized", type="float", num_bits=8, strategy="channel"),
        lambda p: {"weight": p.weights[0].view(FP8), "weight_scale": p.scales[0]},
    ),
    "mxfp8": (
        compressed_tensors("mxfp8-quantized", type="float", num_bits=8, strategy="group", group_size=32),
        lambda p: {"weight": p.weights[0].view(FP8), "weight_scale": p.scales[0]},
    ),
    "mxfp4": (
        compressed_tensors("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32),
        lambda p: {"weight_packed": p.weights[0], "weight_scale": p.scales[0]},
    ),
    "nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        lambda p: {
            "weight": p.weights[0],
            "weight_scale": p.scales[0].view(FP8),
            "weight_scale_2": p.global_scales[0],
            "input_scale": torch.tensor(1.0),
        },
    ),
    "int4": (
        compressed_tensors("pack-quantized", type="int", num_bits=4, strategy="group", group_size=32),
        lambda p: {
            "weight_packed": p.weights[0].view(torch.int32),
            "weight_scale": p.scales[0],
            "weight_shape": torch.tensor([p.weights.shape[1], 2 * p.weights.shape[2]]),
        },
    ),
}


def pack_linear(name, tensor, format):
    """Attention and shared experts are packed too, as in most published checkpoints."""
    if not name.endswith("_proj.weight"):
        return {name: tensor}, tensor
    packed = wd.quantize(tensor[None], format, 32)
    stored = {name.removesuffix("weight") + leaf: part for leaf, part in ON_DISK[format][1](packed).items()}
    return stored, wd.dequantize(packed, format, 32)[0]


def pack_gpt_oss(name, tensor, format):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}, tensor
    packed = wd.quantize(tensor.mT, format)
    stored = {f"{name}_blocks": packed.weights.unflatten(2, (-1, 16)), f"{name}_scales": packed.scales}
    return stored, wd.dequantize(packed, format).mT.contiguous()


def write_checkpoints(root, family, format):
    """A packed checkpoint, and a BF16 one with the same values."""
    model = tiny_model(
        family, **SIZES, **ALL_EXPERTS, **({"shared_expert_intermediate_size": 128} if family == "qwen2" else {})
    )
    model.generation_config.repetition_penalty = 1.25
    packed, plain = root / "packed", root / "plain"
    for folder in (packed, plain):
        model.save_pretrained(folder)
    pack = pack_gpt_oss if family == "gpt-oss" else pack_linear
    parts = {name: pack(name, tensor, format) for name, tensor in load_file(plain / "model.safetensors").items()}
    save_file(
        {name: t.clone() for stored, _ in parts.values() for name, t in stored.items()}, packed / "model.safetensors"
    )
    save_file({name: rounded.clone() for name, (_, rounded) in parts.items()}, plain / "model.safetensors")
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"} if family == "gpt-oss" else ON_DISK[format][0]
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain


def expert_bytes(model):
    return sum(
        tensor.nbytes for name, tensor in (*model.named_parameters(), *model.named_buffers()) if ".experts." in name
    )


@pytest.mark.parametrize(
    ("family", "format"), [*(("qwen3", name) for name in ON_DISK), ("gpt-oss", "mxfp4"), ("qwen2", "int4")]
)
def test_a_packed_checkpoint_generates_with_its_experts_packed(device, family, format, tmp_path, record_property):
    packed, plain = write_checkpoints(tmp_path, family, format)
    gc.collect()
    before = torch.cuda.memory_allocated() if device == "cuda" else 0
    model = wd.from_pretrained(packed, device_map=device)
    if device == "cuda":
        record_property("gpu_bytes", torch.cuda.memory_allocated() - before)
    stock = transformers.AutoModelForCausalLM.from_pretrained(plain, device_map=device)
    record_property("expert_bytes", expert_bytes(model))
    record_property("bf16_expert_bytes", expert_bytes(stock))

    assert {(entry.replaced, entry.format) for entry in model.warpdecode_report.entries} == {("block", format)}
    assert expert_bytes(model) < expert_bytes(stock) * (0.53 if "8" in format else 0.32)
    assert model.generation_config.repetition_penalty == 1.25
    for name, tensor in model.named_parameters():
        assert torch.equal(tensor, stock.get_parameter(name)), name
    if family != "gpt-oss":
        projections = [module for name, module in model.named_modules() if name.endswith("_proj")]
        assert {module.stored.format for module in projections} == {format}
        assert model.warpdecode_report.dense_formats == (format,) and model.warpdecode_report.notes == ()
    stock.float().set_experts_implementation("eager")  # in BF16 it is further from the truth than a whole step is
    assert_same_logits(generated_logits(model), generated_logits(stock))
    assert family == "gpt-oss" or all(type(module) is not torch.nn.Linear for module in projections)


@pytest.mark.parametrize("family", ["mixtral", "granite", "deepseek-v3", "nemotron-h", "llama4", "gemma4"])
def test_quantising_while_loading_shards_equals_quantising_afterwards(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    wd.accelerate(model, "mxfp8")
    assert_same_logits(generated_logits(wd.from_pretrained(tmp_path, format="mxfp8")), generated_logits(model))


def test_a_device_map_leaves_room_for_packed_experts_and_refuses_to_offload_them(tmp_path):
    packed, _ = write_checkpoints(tmp_path, "qwen3", "fp8")
    model = wd.from_pretrained(packed, device_map="auto", max_memory={"cpu": "1GB"})
    # Ample for all but the experts.
    tight = {"cpu": 2 * sum(tensor.nbytes for tensor in model.parameters())}
    with pytest.raises(wd.UnsupportedError, match="offloading"):
        wd.from_pretrained(packed, device_map="auto", max_memory=tight, offload_folder=tmp_path / "offload")


def test_the_language_model_inside_a_multimodal_one(tmp_path):
    text = tiny_model("qwen3.5").config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    stock = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    stock.save_pretrained(tmp_path)
    model = wd.from_pretrained(tmp_path)
    assert [entry.replaced for entry in model.warpdecode_report.entries] == ["block"] * 2
    assert_same_logits(generated_logits(model), generated_logits(stock))


def test_kimi_k2_loads_although_transformers_lacks_its_model_type(tmp_path):
    stock = tiny_model("kimi-k2")
    stock.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"deepseek_v3"', '"kimi_k2"'))
    assert_same_logits(generated_logits(wd.from_pretrained(tmp_path)), generated_logits(stock))


def test_one_block_from_a_checkpoint(device, tmp_path):
    model = tiny_model("deepseek-v3")
    model.save_pretrained(tmp_path)
    assert wd.Checkpoint(tmp_path).moe_layers == (1,)
    block, x = wd.load_block(tmp_path, 1, device), torch.randn(1, 4, 64).bfloat16()
    gc.collect()
    with torch.no_grad():
        assert_close(block(x.to(device)), model.model.layers[1].mlp(x), 1e-2)
    for layer in (0, 2, 2**32 + 1):
        with pytest.raises(wd.Error, match=f"layer {layer}"):
            wd.load_block(tmp_path, layer)


def test_bad_checkpoints_are_named(tmp_path):
    with pytest.raises(wd.BadFileError, match="absent is not a folder"):
        wd.from_pretrained(tmp_path / "absent")
    packed, _ = write_checkpoints(tmp_path, "qwen3", "fp8")
    tensors, lost = load_file(packed / "model.safetensors"), "model.layers.1.mlp.experts.3.up_proj.weight_scale_inv"
    save_file({name: tensor.clone() for name, tensor in tensors.items() if name != lost}, packed / "model.safetensors")
    with pytest.raises(wd.Error, match=r"layers\.1\.mlp\.experts\.3\.up_proj"):
        wd.from_pretrained(packed)


@torch.no_grad()
def test_quantised_attention_and_shared_experts_compile_whole(tmp_path):
    model = wd.from_pretrained(write_checkpoints(tmp_path, "qwen2", "int4")[0])
    block, x = model.model.layers[0].mlp, torch.randn(1, 3, 128).bfloat16()
    for module in (block, model.model.layers[0].self_attn.o_proj):
        assert torch.equal(torch.compile(module, fullgraph=True, backend="eager")(x), module(x))
    assert block.shared_expert.up_proj.stored.format == "int4"
