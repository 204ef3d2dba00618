"""vLLM's own MoE layer on its CPU platform, with the plugin loaded through its entry point."""

import os

os.environ["VLLM_TARGET_DEVICE"] = "cpu"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"

import dataclasses

import pytest
import torch
from layers import E, H, K, assert_close, random_batch, random_matrices, reference_experts
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.plugins import load_general_plugins

import warpdecode as wd
from warpdecode import vllm as plugin
from warpdecode.vllm.experts import WarpdecodeExperts

WIDTH = 256


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    load_general_plugins()
    store = (tmp_path_factory.mktemp("vllm") / "store").as_uri()
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, store, 0, backend="gloo")
        ensure_model_parallel_initialized(1, 1)


@pytest.fixture
def config():
    config = VllmConfig()
    config.kernel_config.moe_backend = "triton"
    with set_current_vllm_config(config):
        yield config


def softmax_top_k(hidden_states, gating_output, topk, renormalize):
    """vLLM's own top-k kernel is not in a CUDA wheel's CPU platform."""
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights, ids.int()


def build(format="bf16", ours=None, top_k=K, **options):
    """vLLM's layer, filled through its weight loader, and the same experts for the reference."""
    gate, up, down = (random_matrices(*shape, "cpu") for shape in ((WIDTH, H), (WIDTH, H), (H, WIDTH)))
    experts = wd.Experts(gate, up, down, **(ours or {})).quantized(format)
    if format == "fp8":
        options["quant_config"] = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    layer = FusedMoEFactory(
        E, top_k, H, WIDTH, params_dtype=torch.bfloat16, prefix="moe", custom_routing_function=softmax_top_k, **options
    )
    held = layer.routed_experts
    for shard, projection in {"w1": experts.gate, "w3": experts.up, "w2": experts.down}.items():
        name = "w2_weight" if shard == "w2" else "w13_weight"
        planes = {name: projection.weights.view(getattr(held, name).dtype), f"{name}_scale_inv": projection.scales}
        for key, tensor in planes.items():
            for expert in range(0 if tensor is None else E):
                getattr(held, key).weight_loader(getattr(held, key), tensor[expert], key, shard, expert)
    held.quant_method.process_weights_after_loading(held)
    return layer, experts


def check_layer(layer, experts, config, tokens=5):
    x, logits = random_batch(tokens)[0], torch.randn(tokens, E)
    weights, ids = softmax_top_k(x, logits, K, False)
    with set_forward_context(None, config, num_tokens=tokens):
        assert_close(layer(x.clone(), logits), reference_experts(experts, x, ids, weights))


def kernel_of(layer):
    return layer.routed_experts.quant_method.moe_kernel


def apply_kernel(layer, x, ids, weights, w1, w2, activation=MoEActivation.SILU, expert_map=None):
    return kernel_of(layer).apply(
        hidden_states=x,
        w1=w1,
        w2=w2,
        topk_weights=weights,
        topk_ids=ids.int(),
        activation=activation,
        global_num_experts=E,
        expert_map=expert_map,
        apply_router_weight_on_input=False,
    )


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_vllms_layer_reaches_the_operator(config, format, library_calls):
    layer, experts = build(format)
    assert type(kernel_of(layer).fused_experts) is WarpdecodeExperts
    check_layer(layer, experts, config)
    assert library_calls == [("experts", 5)]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"activation": "gelu_tanh"}, "geglu_tanh"),
        ({"swiglu_limit": 0.5}, wd.Activation(limit=0.5)),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
            wd.Activation(alpha=1.702, beta=1.0, limit=0.5),
        ),
    ],
)
def test_activations(config, theirs, ours):
    check_layer(*build(ours={"activation": ours}, **theirs), config)


def test_interleaved_rows_with_biases(config):
    layer, _ = build(activation="swigluoai", has_bias=True)
    held = layer.routed_experts
    fused, bias, down_bias = held.w13_weight.data.mul_(5), held.w13_bias.data.normal_(), held.w2_bias.data.normal_()
    gate, up = (wd.Projection(fused[:, first::2], bias=bias[:, first::2]) for first in (0, 1))
    activation = wd.Activation(alpha=1.702, beta=1.0, limit=7.0)
    check_layer(
        layer, wd.Experts(gate, up, wd.Projection(held.w2_weight, bias=down_bias), activation=activation), config
    )


def test_experts_with_no_gate(config):
    """vLLM builds no such layer on a CPU, so this drives its modular kernel."""
    (layer, gated), batch = build(), random_batch(3)
    y = apply_kernel(layer, *batch, gated.up.weights, gated.down.weights, MoEActivation.RELU2_NO_MUL)
    assert_close(y, reference_experts(wd.Experts(None, gated.up, gated.down, activation="relu2"), *batch))


def test_a_weight_on_the_input_is_applied_once(config):
    layer, experts = build(top_k=1, apply_router_weight_on_input=True)
    x, logits = random_batch(5)[0], torch.randn(5, E)
    weights, ids = softmax_top_k(x, logits, 1, False)
    expected = reference_experts(experts, x * weights.bfloat16(), ids, torch.ones_like(weights))  # as vLLM rounds it
    with set_forward_context(None, config, num_tokens=5):
        assert_close(layer(x, logits), expected)


def test_padding_rows_and_expert_maps(config):
    (layer, experts), (x, ids, weights) = build(), random_batch(6)
    ids[4:] = -1
    total = 0
    for rank in range(2):
        expert_map = experts.expert_shard(rank, 2).expert_map
        w1, w2 = (whole.chunk(2)[rank] for whole in (layer.routed_experts.w13_weight, layer.routed_experts.w2_weight))
        total = total + apply_kernel(layer, x, ids, weights, w1, w2, expert_map=expert_map).float()
    assert not total[4:].any()
    assert_close(total, reference_experts(experts, x, ids, weights))


def test_on_a_gpu_no_batch_goes_back_to_triton_for_its_size(config, monkeypatch):
    """Fake CUDA tensors stand for the GPU's, and Triton's `apply` is only observed."""
    layer, handed_back = build()[0], []
    monkeypatch.setattr(TritonExperts, "apply", lambda _, **call: handed_back.append(len(call["hidden_states"])))
    monkeypatch.setattr(wd.ops, "experts_out", lambda *_: None)
    held, experts = layer.routed_experts, kernel_of(layer).fused_experts
    for tokens in (64, 65, 8192):
        with torch._subclasses.FakeTensorMode():
            x = torch.empty(tokens, H, dtype=torch.bfloat16, device="cuda")
        call = dict.fromkeys(("output", "topk_ids", "topk_weights", "expert_map", "apply_router_weight_on_input"))
        experts.apply(hidden_states=x, w1=held.w13_weight, w2=held.w2_weight, activation=held.activation, **call)
    assert handed_back == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"is_lora_enabled": True}, "LoRA"),
        ({"in_dtype": torch.float16}, "not BF16"),
        ({"activation": MoEActivation.GELU}, "activation"),
        ({"activation": MoEActivation.SWIGLUSTEP}, "activation"),
        ({"hidden_dim": H + 4}, "multiples of 8"),
        ({"experts_per_token": 33}, "top-k"),
    ],
)
def test_what_cannot_be_honoured_is_declined(config, change, reason):
    moe = dataclasses.replace(build()[0].routed_experts.moe_config, **change)
    supported, given = WarpdecodeExperts.is_supported_config(WarpdecodeExperts, moe, None, None, moe.activation_format)
    assert not supported
    assert reason in given


def test_other_quantisation_is_declined(config):
    with pytest.raises(ValueError, match="does not support"):
        FusedMoEFactory(E, K, H, WIDTH, params_dtype=torch.bfloat16, quant_config=Fp8Config(True), prefix="moe")


def test_registering_twice_offers_the_experts_once_and_keeps_triton():
    plugin.register()
    offered = unquantized.backend_to_kernel_cls(unquantized.UnquantizedMoeBackend.TRITON)
    assert offered == [WarpdecodeExperts, TritonExperts]


def test_another_release_is_left_alone(monkeypatch):
    stock = unquantized.backend_to_kernel_cls.__wrapped__
    monkeypatch.setattr(unquantized, "backend_to_kernel_cls", stock)
    monkeypatch.setattr(plugin, "SUPPORTED_RELEASE", "0.0.1")
    plugin.register()
    assert unquantized.backend_to_kernel_cls is stock
