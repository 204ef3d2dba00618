"""SGLang's own MoE layers and blocks on a GPU, before and after the library takes them."""

import dataclasses
import functools
import logging
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from layers import row_errors
from sglang.srt import distributed
from sglang.srt.layers.moe import initialize_moe_config, topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import granitemoe, mixtral, olmoe, qwen2_moe, qwen3_moe
from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

import warpdecode as wd
from warpdecode import sglang as plugin
from warpdecode._reviews import digest_of

DEVICE = "cuda"
EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 8, 3, 256, 128, 70
SIZES = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
FORMATS = {"bf16": None, "fp8": Fp8Config(True, weight_block_size=[128, 128]), "fp8-tensor": Fp8Config(True)}
BLOCKS = {
    "qwen3": lambda: qwen3_moe.Qwen3MoeSparseMoeBlock(0, transformers.Qwen3MoeConfig(**SIZES, norm_topk_prob=True)),
    "qwen2": lambda: qwen2_moe.Qwen2MoeSparseMoeBlock(
        0, transformers.Qwen2MoeConfig(**SIZES, shared_expert_intermediate_size=WIDTH)
    ),
    "mixtral": lambda: mixtral.MixtralMoE(EXPERTS, TOP_K, HIDDEN, WIDTH, 0),
    "olmoe": lambda: olmoe.OlmoeMoE(EXPERTS, TOP_K, HIDDEN, WIDTH),
    "granite": lambda: granitemoe.GraniteMoeMoE(EXPERTS, TOP_K, HIDDEN, WIDTH, 0),
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    transformers.Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    settings = ServerArgs(model_path=str(folder), skip_tokenizer_init=True)
    set_global_server_args_for_scheduler(settings)
    initialize_moe_config(settings)
    distributed.init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, backend="gloo")
    distributed.initialize_model_parallel(1)
    with torch.no_grad():
        yield settings
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def take(settings, caplog):
    """Does to a model what the plugin does after loading. Returns its one line in the log."""

    def take(model, **changes):
        with caplog.at_level(logging.INFO, plugin.logger.name):
            plugin._after_loading(
                None, SimpleNamespace(model=model, server_args=SimpleNamespace(**vars(settings) | changes))
            )
        (line,) = (record.getMessage() for record in caplog.records if record.name == plugin.logger.name)
        return line

    return take


def build(make):
    with torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16):
        model = make()
    for name, weights in model.named_parameters():
        noise = torch.randn(weights.shape, device=DEVICE)
        if "scale" in name:
            weights.copy_((0.5 + torch.rand_like(noise)) / 256)
        else:
            weights.copy_(noise * (32 if weights.dtype == torch.float8_e4m3fn else 0.125))
    for module in model.modules():
        if method := getattr(module, "quant_method", None):
            method.process_weights_after_loading(module)
    return model


def bare_layer(format="bf16", **options):
    return build(
        lambda: torch.nn.Sequential(FusedMoE(EXPERTS, HIDDEN, WIDTH, 0, TOP_K, quant_config=FORMATS[format], **options))
    )


def inputs(tokens=TOKENS):
    return torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device=DEVICE)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in FORMATS),
        ("fp8", {"routed_scaling_factor": 2.5}),
        ("bf16", {"apply_router_weight_on_input": True}),
        ("bf16", {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 2.0, "with_bias": True}),
        ("bf16", {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False}),
        ("bf16", {"gemm1_clamp_limit": 1.0}),
        ("bf16", {"activation": "relu2", "is_gated": False}),
    ],
    ids=str,
)
def test_experts_do_what_tritons_did(format, options, take, library_calls):
    model, x = bare_layer(format, **options), inputs()
    shares, ids = torch.rand(TOKENS, EXPERTS, device=DEVICE).topk(TOP_K)
    chosen = topk.StandardTopKOutput(shares, ids.int(), None)
    wanted = model[0](x.clone(), chosen)
    assert take(model).startswith(f"warpdecode runs routed experts in {format}, and leaves their routers")
    # Triton rounds the activations to FP8 too.
    assert row_errors(model[0](x, chosen), wanted).max() < (0.015 if format == "bf16" else 0.1)
    assert library_calls == [("experts", TOKENS)]


@pytest.mark.parametrize("family", BLOCKS)
def test_blocks_route_as_they_did(family, take, library_calls):
    block, x = build(BLOCKS[family]), inputs()
    wanted, memory = block(x.clone()), torch.cuda.memory_allocated()
    assert take(block) == "warpdecode runs routers and routed experts in bf16"
    assert torch.cuda.memory_allocated() <= memory
    # SGLang rounds the logits to BF16, which changes a few choices.
    assert row_errors(block(x), wanted).quantile(0.9) < 0.02
    assert library_calls == [("block", TOKENS)]


def test_a_long_fp8_prefill_stays_in_the_library(take, library_calls):
    block = build(lambda: qwen3_moe.Qwen3MoeSparseMoeBlock(0, transformers.Qwen3MoeConfig(**SIZES), FORMATS["fp8"]))
    wanted = block((x := inputs(2050)).clone())
    assert take(block) == "warpdecode runs routers and routed experts in fp8"
    assert row_errors(block(x), wanted).quantile(0.9) < 0.1
    assert library_calls == [("block", len(x))]


def test_a_rank_with_no_tokens_gets_no_rows(take):
    take(block := build(BLOCKS["qwen3"]))
    assert block(inputs(0)).shape == (0, HIDDEN)


def test_deterministic_inference_keeps_a_tokens_bits_in_any_batch(take, monkeypatch):
    monkeypatch.setattr(wd.options, "_batch_invariant", False)
    take(block := build(BLOCKS["qwen3"]), enable_deterministic_inference=True)
    x = inputs()
    assert all(torch.equal(block(x[:tokens])[0], block(x)[0]) for tokens in (1, 5))


@pytest.mark.parametrize(
    ("changes", "reason", "calls"),
    [
        ({"enable_lora": True}, "LoRA is on", []),
        ({"enable_torch_compile": True}, "--enable-torch-compile is set", []),
        ({"cpu_offload_gb": 1}, "weights are offloaded", []),
        ({"enable_return_routed_experts": True}, "the choice of experts is recorded", [("experts", TOKENS)]),
    ],
)
def test_what_the_library_cannot_honour_stays_with_sglang(changes, reason, calls, take, library_calls):
    block, x = build(BLOCKS["qwen3"]), inputs()
    wanted = block(x.clone())
    assert take(block, **changes).endswith(f"to SGLang ({reason})")
    assert row_errors(block(x), wanted).max() < 0.015
    assert library_calls == calls


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"activation": "gelu"}, "the library lacks the activation gelu"), ({"no_combine": True}, "no_combine is set")],
)
def test_a_layer_that_the_library_cannot_run_stays_with_sglang(options, reason, take):
    assert take(bare_layer(**options)) == f"warpdecode leaves MoE blocks to SGLang ({reason})"


def test_an_option_of_a_later_release_stays_with_sglang(take):
    model = bare_layer()
    runner = model[0].quant_method.runner
    later = dataclasses.make_dataclass("Later", [("fuse_swiglu", bool, False)], bases=(type(runner.config),))
    runner.config = later(**vars(runner.config), fuse_swiglu=True)
    assert take(model) == "warpdecode leaves MoE blocks to SGLang (fuse_swiglu is set)"


@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [
        (fused_moe, "_fused_moe_kernel_sequence", []),
        (topk, "select_experts", [("experts", TOKENS)]),
        (qwen3_moe.Qwen3MoeSparseMoeBlock, "forward_normal", [("experts", TOKENS)]),
    ],
)
def test_changed_code_keeps_running(owner, name, calls, take, monkeypatch, library_calls):
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(stock)(lambda *given, **named: stock(*given, **named)))
    assert f".{name} is not code that the plugin knows" in take(block := build(BLOCKS["qwen3"]))
    assert block(inputs()).isfinite().all()
    assert library_calls == calls


def test_a_bad_setting_is_named(take, monkeypatch):
    monkeypatch.setenv("WARPDECODE_SGLANG", "off")
    with pytest.raises(wd.InvalidArgumentError, match="WARPDECODE_SGLANG is 'off'; it must be 0 or 1"):
        take(bare_layer())


def test_what_the_plugin_stands_in_for_has_been_reviewed():
    """For a new release: read each function that this names, and add its digest to reviewed.json."""
    found = {}
    for module in [module for name, module in sys.modules.items() if name.startswith("sglang.srt.")]:
        for name in plugin.reviews.digests:
            function = functools.reduce(lambda owner, part: vars(owner or object).get(part), name.split("."), module)
            if getattr(function, "__module__", None) == module.__name__:
                found.setdefault(name, set()).add(digest_of(function))
    assert found.keys() == plugin.reviews.digests.keys()
    assert {name: digests for name, digests in found.items() if not digests & {*plugin.reviews.digests[name]}} == {}
