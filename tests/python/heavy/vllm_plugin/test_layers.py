"""vLLM's own MoE layer, filled by its own weight loader, against float64."""

import pytest
import torch
from layers import E, H, K, assert_close, random_batch, random_matrices, reference_experts
from torch.nn import Parameter
from vllm.config import LoRAConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.platforms import current_platform

import warpdecode as wd
from warpdecode import options as library_options

WIDTH = 256
pytestmark = pytest.mark.usefixtures("config")


def new_layer(top_k=K, **options):
    options = {"params_dtype": torch.bfloat16, "hidden_size": H, "intermediate_size": WIDTH} | options
    return FusedMoEFactory(E, top_k, prefix="moe", **options)


def finish(layer):
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    finalize_model_weights(layer)


def build(format="bf16", ours=None, scales="weight_scale", **options):
    """The layer, and the same experts for the reference."""
    gate, up, down = (random_matrices(*shape, "cpu") for shape in ((WIDTH, H), (WIDTH, H), (H, WIDTH)))
    experts = wd.Experts(gate, up, down, **(ours or {})).quantized(format)
    layer = new_layer(**options)
    held = layer.routed_experts
    for shard, part in {"w1": experts.gate, "w3": experts.up, "w2": experts.down}.items():
        for name, plane in {"weight": part.weights, scales: part.scales, "weight_scale_2": part.global_scales}.items():
            key = f"w2_{name}" if shard == "w2" else f"w13_{name}"
            for expert in range(0 if plane is None else E):
                target = getattr(held, key)
                target.weight_loader(target, plane[expert].view(target.dtype), key, shard, expert)
    finish(layer)
    return layer, experts


def call(layer, config, x, logits):
    with set_forward_context(None, config, num_tokens=len(x)):
        return layer(x.clone(), logits)


def check_layer(layer, experts, config, top_k=K):
    x, logits = random_batch(5)[0], torch.randn(5, E)
    weights, ids = logits.softmax(-1).topk(top_k)
    assert_close(call(layer, config, x, logits), reference_experts(experts, x, ids, weights / weights.sum(1, True)))


def modelopt_config(method):
    kinds = {"FP8": modelopt.ModelOptFp8Config, "NVFP4": modelopt.ModelOptNvFp4Config}
    fields = {"quant_algo": method, "kv_cache_quant_algo": None, "exclude_modules": [], "group_size": 16}
    return kinds.get(method, modelopt.ModelOptMxFp8Config).from_config({"quantization": fields})


@pytest.mark.parametrize(
    ("format", "scales", "quantization"),
    [
        ("bf16", "", lambda: None),
        ("fp8", "weight_scale_inv", lambda: Fp8Config(True, weight_block_size=[128, 128])),
        ("fp8-tensor", "weight_scale", lambda: Fp8Config(True, "static")),
        ("fp8-tensor", "weight_scale", lambda: modelopt_config("FP8")),
        ("mxfp8", "weight_scale", lambda: modelopt_config("MXFP8")),
        ("nvfp4", "weight_scale", lambda: modelopt_config("NVFP4")),
    ],
)
def test_other_makers_checkpoints(config, format, scales, quantization, library_calls):
    check_layer(*build(format, scales=scales, quant_config=quantization()), config)
    assert library_calls == [("block", 5)]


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


def test_experts_with_no_gate(config, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(current_platform), "is_cuda_alike", lambda _: True)  # vLLM builds no such layer on a CPU
        layer = new_layer(activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None))
    held = layer.routed_experts
    up, down = (weights.data.copy_(random_matrices(*weights.shape[1:], "cpu")) for weights in held.parameters())
    finish(layer)
    check_layer(layer, wd.Experts(None, up, down, activation="relu2"), config)


def test_a_weight_on_the_input_is_applied_once(config):
    layer, experts = build(ours={"weight_on_input": True}, apply_router_weight_on_input=True)
    check_layer(layer, experts, config)


_GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}


@pytest.mark.parametrize("mode", [RoutedScaleMode.ROUTER, RoutedScaleMode.OUTPUT])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("groups", "is_biased"), [(_GROUPS, False), (_GROUPS, True), ({}, True)])
def test_routing_rules_agree_with_vllms_reference(config, groups, is_biased, scoring, renormalize, mode):
    rule = {"renormalize": renormalize, "scoring_func": scoring, "routed_scaling_factor": 2.5}
    rule["e_score_correction_bias"] = Parameter(torch.randn(E) / 4, False) if is_biased else None
    layer, experts = build(routed_scale_mode=mode, **rule, **groups)
    assert layer.obstacle is None
    x, logits = random_batch(40)[0], torch.randn(40, E)
    one_group = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
    weights, ids = select_experts(x, logits, K, **rule, **(groups or one_group))
    assert_close(call(layer, config, x, logits), reference_experts(experts, x, ids, weights))


def shared_expert(gated, kind=Qwen3MoeMLP):
    gate = ReplicatedLinear(H, 1, bias=False) if gated else None
    return filled(kind(H, 128, "silu", reduce_results=False, expert_gate=gate).bfloat16())


def filled(module):
    for part in module.modules():
        if hasattr(part, "weight"):
            part.weight.data.normal_(std=H**-0.5)
            part.quant_method.process_weights_after_loading(part)
    return module


class DoubledMlp(Qwen3MoeMLP):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("holds_router", [False, True])
@pytest.mark.parametrize(("gated", "kind"), [(False, Qwen3MoeMLP), (True, Qwen3MoeMLP), (False, DoubledMlp)])
def test_shared_experts(config, gated, kind, holds_router, library_calls):
    shared, router = shared_expert(gated, kind), filled(GateLinear(H, E, params_dtype=torch.bfloat16))
    scale = {"routed_scaling_factor": 1.5, "routed_scale_mode": RoutedScaleMode.OUTPUT}
    layer, experts = build(shared_experts=shared, gate=router if holds_router else None, **scale)
    x = random_batch(5)[0]
    logits = x.float() @ router.weight.float().T
    weights, ids = logits.softmax(-1).topk(K)
    expected = 1.5 * reference_experts(experts, x, ids, weights / weights.sum(1, True)) + shared(x)
    assert_close(call(layer, config, x, x if holds_router else logits), expected, 1e-2)  # vLLM's MLP rounds more often
    assert library_calls == [("experts" if kind is DoubledMlp else "block", 5)]


def test_a_shared_expert_that_gets_a_hook_or_an_input_of_its_own(config):
    shared, (x, other), logits = shared_expert(False), random_batch(10)[0].chunk(2), torch.randn(5, E)
    layer, experts = build(shared_experts=shared, routed_scaling_factor=1.5, routed_scale_mode=RoutedScaleMode.OUTPUT)
    weights, ids = logits.softmax(-1).topk(K)
    routed = 1.5 * reference_experts(experts, x, ids, weights / weights.sum(1, True))
    with set_forward_context(None, config, num_tokens=5):
        assert_close(layer(x, logits, shared_experts_input=other), routed + shared(other), 1e-2)
    shared.down_proj.register_forward_pre_hook(lambda _, given: 3 * given[0])
    assert_close(call(layer, config, x, logits), routed + shared(x), 1e-2)


def test_a_models_own_routing_function_is_called(config, library_calls):
    x, ids, weights = random_batch(5)
    ids[3:] = -1
    layer, experts = build(custom_routing_function=lambda **_: (weights, ids))
    y = call(layer, config, x, torch.randn(5, E))
    assert not y[3:].any()
    assert_close(y, reference_experts(experts, x, ids, weights))
    assert library_calls == [("experts", 5)]


def test_experts_that_cannot_be_packed_stay_as_they_are(config, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    config.additional_config["warpdecode_format"] = "bf16-packed"
    layer = new_layer(intermediate_size=24)
    fused, down = (one.data.copy_(random_matrices(*one.shape[1:], "cpu")) for one in layer.routed_experts.parameters())
    finish(layer)
    assert layer.routed_experts.format == "bf16"
    check_layer(layer, wd.Experts(*fused.chunk(2, 1), down), config)


def test_the_chosen_experts_can_be_recorded(config):
    (layer, _), seen, logits = build(), [], torch.randn(5, E)
    layer.router.set_capture_fn(seen.append)
    call(layer, config, random_batch(5)[0], logits)
    assert torch.equal(torch.cat(seen), logits.topk(K)[1].int())


def test_vllms_batch_invariance_is_the_librarys(config, monkeypatch):
    monkeypatch.setattr(library_options, "_batch_invariant", False)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer, x, logits = build()[0], random_batch(300)[0], torch.randn(300, E)
    assert wd.is_batch_invariant()
    assert torch.equal(call(layer, config, x[7:8], logits[7:8]), call(layer, config, x, logits)[7:8])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"params_dtype": torch.float16}, "not BF16"),
        ({"activation": "gelu"}, "lacks the activation gelu"),
        ({"hidden_size": H + 4}, "multiples of 8"),
        ({"top_k": 33}, "top-k"),
        ({"activation_situ_beta": 2.0}, "activation_situ_beta is set"),
        ({"quant_config": Fp8Config(True, weight_block_size=[64, 64])}, "not 128 by 128"),
    ],
)
def test_layers_that_are_left_to_vllm(options, reason):
    held = new_layer(**options).routed_experts
    assert reason in held.obstacle
    assert type(held.quant_method).__module__.startswith("vllm.")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda config: config.additional_config.update(warpdecode="off"), "switched off"),
        (lambda config: setattr(config, "lora_config", LoRAConfig()), "LoRA"),
        (lambda config: setattr(config.kernel_config, "moe_backend", "flashinfer_cutlass"), "flashinfer_cutlass"),
        (lambda config: setattr(config.offload_config.uva, "cpu_offload_gb", 1), "offloaded"),
        (lambda config: setattr(config, "offload_config", object()), "this release of vLLM differs"),
    ],
)
def test_engines_that_are_left_to_vllm(config, change, reason):
    change(config)
    assert reason in new_layer().routed_experts.obstacle


def test_the_flag_of_earlier_releases_is_no_obstacle(config):
    config.kernel_config.moe_backend = "triton"
    assert new_layer().routed_experts.obstacle is None
