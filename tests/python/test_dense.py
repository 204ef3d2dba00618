"""Attention's projections, dense MLPs and the head, packed or quantised."""

import pytest
import torch
from stepping import assert_same_output, prompts, scripted, stock_model, twins
from transformers.integrations.finegrained_fp8 import FP8Linear

import warpdecode as wd
from warpdecode.hf.dense import PackedLinear


def dense_formats(model):
    return {
        name.rpartition(".")[2]: module.stored.format
        for name, module in model.named_modules()
        if isinstance(module, PackedLinear)
    }


ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.mark.parametrize("family", ["gpt-oss", "granite"])
def test_packing_takes_attention_and_an_untied_head_and_loses_nothing(device, family, tmp_path):
    ours, stock = twins(family, device, "bf16-packed")
    names = ATTENTION if family == "granite" else {*ATTENTION, "lm_head"}
    assert dense_formats(ours) == dict.fromkeys(names, "bf16-packed")
    for length in (5, 200):
        assert_same_output(*(scripted(model, prompts(device, length), 3) for model in (ours, stock)))
    ours.save_pretrained(tmp_path)
    assert set(dense_formats(ours)) == names
    saved, expected = ours.state_dict(), stock.state_dict()
    assert all(torch.equal(saved[name], expected[name]) for name in expected if "_proj.w" in name or "head" in name)
    assert not any("packed" in name or "_form" in name for name in saved)
    saved["model.layers.0.self_attn.o_proj.weight"].zero_()
    assert not ours.model.layers[0].self_attn.o_proj.weight.any()


def test_a_lossy_format_reaches_them_only_when_asked(device):
    ours, stock = twins("qwen3", device, "fp8")
    assert dense_formats(ours) == {}
    report = wd.accelerate(ours, dense_format="mxfp8")
    assert report.dense_formats == ("mxfp8",) and report.step.kind == "whole" and "mxfp8" in str(report)
    assert set(dense_formats(ours)) == {*ATTENTION, "gate_proj", "up_proj", "down_proj", "lm_head"}
    wd.accelerate(stock, "fp8")
    output = scripted(ours, prompts(device))
    stock.load_state_dict(ours.state_dict())
    assert_same_output(output, scripted(stock, prompts(device), disable_compile=True))


def test_bf16_keeps_them_from_being_packed(device):
    model = stock_model("olmoe", device)
    assert wd.accelerate(model, "bf16-packed", dense_format="bf16").dense_formats == ()


def test_a_packed_layer_is_a_linear_layer_to_whoever_uses_it(device):
    ours, stock = twins("olmoe", device, "bf16-packed")
    x = torch.randn(2, 256).to(device, torch.bfloat16).requires_grad_()
    gradients = [torch.autograd.grad(model.lm_head(x).square().sum(), x)[0] for model in (ours, stock)]
    assert torch.equal(*gradients)

    attention, expected = ours.model.layers[0].self_attn, stock.model.layers[0].self_attn
    attention.q_proj.load_state_dict(expected.o_proj.state_dict())
    assert torch.equal(attention.q_proj.weight, expected.o_proj.weight)
    attention.k_proj.weight = expected.v_proj.weight
    assert attention.k_proj.weight is expected.v_proj.weight and type(attention.k_proj) is torch.nn.Linear
    assert torch.equal(attention.o_proj.float()(x.float()), expected.o_proj.float()(x.float()))
    assert ours.resize_token_embeddings(80) and torch.equal(ours.lm_head.weight, stock.lm_head.weight[:80])


def test_transformers_own_fp8_layers_are_read_in_place(device):
    ours, stock = twins("olmoe", device)
    for name, layer in list(stock.named_modules()):
        if name.rpartition(".")[2] in ATTENTION:
            codes = wd.quantize(layer.weight[None], "fp8")
            layer.weight.data = wd.dequantize(codes, "fp8")[0]
            fp8 = FP8Linear(layer.in_features, layer.out_features, (128, 128)).to(device)
            fp8.weight.data, fp8.weight_scale_inv.data = codes.weights[0].view(torch.float8_e4m3fn), codes.scales[0]
            ours.set_submodule(name, fp8)
    assert_same_output(*(scripted(model, prompts(device), 3) for model in (ours, stock)))
