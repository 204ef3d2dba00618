import copy
import inspect

import accelerate
import pytest
import torch
import transformers
from layers import H, assert_close, random_batch, random_matrices, reference_experts, row_errors
from tiny_models import FAMILIES, TOLERANCE, WHOLE_BLOCKS, assert_same_logits, generated_logits, tiny_model
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts

import warpdecode as wd


def kinds(calls):
    found = {kind for kind, _ in calls}
    calls.clear()
    return found


def tokens(count, device="cpu"):
    return torch.randint(3, 96, (1, count), generator=torch.Generator().manual_seed(2)).to(device)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_matches_with_the_hook_and_with_whole_blocks(device, family, library_calls):
    model = tiny_model(family, device)
    expected = generated_logits(model)
    weights = copy.deepcopy(model.state_dict())

    if family not in ("llama4", "step-3.7"):  # transformers gives them no hook
        model.set_experts_implementation("warpdecode")
        assert_same_logits(generated_logits(model), expected)
        assert kinds(library_calls) == {"experts"}

    report, replaced = wd.accelerate(model), "block" if family in WHOLE_BLOCKS else "experts"
    assert {entry.replaced for entry in report.entries} == {replaced}, report
    library_calls.clear()
    assert_same_logits(generated_logits(model), expected)
    assert kinds(library_calls) == {replaced}
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)

    for name, tensor in model.named_parameters():  # the comparison would notice wrong experts
        if name.endswith(".experts.down_proj"):
            tensor.data.mul_(-1)
    assert row_errors(generated_logits(model), expected).median() > 5 * TOLERANCE


def test_the_hook_is_a_loading_option_and_keeps_the_weights_in_place(device, tmp_path, library_calls):
    tiny_model("qwen3").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="warpdecode", device_map=device
    )
    addresses = [tensor.data_ptr() for tensor in model.parameters()]
    generated_logits(model)
    assert kinds(library_calls) == {"experts"}
    wd.accelerate(model)
    assert addresses == [tensor.data_ptr() for tensor in model.parameters()]


@pytest.mark.parametrize("suits", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "gpt-oss"])
def test_prefill_is_the_hosts_own_only_on_a_cpu_that_suits_it(device, family, suits, library_calls, monkeypatch):
    monkeypatch.setattr("warpdecode.hf.experts._TORCH_MAY_HAVE_BETTER_INSTRUCTIONS", suits)
    model, prompt = tiny_model(family, device), tokens(65, device)
    with torch.no_grad():
        expected = model(prompt).logits
        wd.accelerate(model)
        library_calls.clear()
        assert_same_logits(model(prompt).logits, expected)
    assert bool(library_calls) == (prompt.is_cuda or not suits)


def test_training_gets_the_hosts_gradients():
    stock, model = tiny_model("qwen2"), tiny_model("qwen2")
    wd.accelerate(model)
    for each in (stock, model):
        each(tokens(4), labels=tokens(4)).loss.backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.any()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@pytest.mark.parametrize(("family", "format"), [("qwen3", None), ("gpt-oss", "mxfp4")])
def test_router_logits_are_still_recorded(family, format):
    model = tiny_model(family)
    wd.accelerate(model, format)
    with torch.no_grad():
        recorded = model(tokens(3), output_router_logits=True).router_logits
    assert [logits.shape for logits in recorded] == [(3, 8)] * 2


def test_blocks_under_a_device_maps_hooks_are_still_replaced(library_calls):
    model = tiny_model("qwen2")
    expected = generated_logits(model)
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert hasattr(model.model.layers[0].mlp, "_hf_hook")
    wd.accelerate(model)
    library_calls.clear()
    assert_same_logits(generated_logits(model), expected)
    assert kinds(library_calls) == {"block"}


def test_a_module_swapped_in_later_is_not_bypassed():
    class Adapter(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    stock, model = tiny_model("qwen2"), tiny_model("qwen2")
    wd.accelerate(model)
    for each in (stock, model):
        each.model.layers[0].mlp.shared_expert.down_proj.__class__ = Adapter
    assert_same_logits(generated_logits(model), generated_logits(stock))


@pytest.mark.parametrize(
    ("family", "format"), [*(("qwen3", name) for name in wd.format_names()), ("llama4", "fp8"), ("gemma4", "nvfp4")]
)
def test_quantising_matches_the_host_on_the_same_rounded_weights(device, family, format):
    stock, model = tiny_model(family, device), tiny_model(family, device)
    report = wd.accelerate(model, format, group_size=32)
    assert {entry.format for entry in report.entries} == {format}
    for name, experts in model.named_modules():
        if isinstance(experts, wd.Experts):
            gate, up, down = (wd.dequantize(part, format, 32) for part in (experts.gate, experts.up, experts.down))
            turn = torch.Tensor.clone if family != "llama4" else lambda tensor: tensor.mT.contiguous()
            stock.get_submodule(name).gate_up_proj.data = turn(torch.cat([gate, up], 1))
            stock.get_submodule(name).down_proj.data = turn(down)
    assert any(".experts." in name for name, _ in model.named_parameters()) == (format == "bf16")
    assert_same_logits(generated_logits(model), generated_logits(stock))
    with torch.no_grad():
        prompt = tokens(513, device)
        assert_same_logits(model(prompt).logits, stock(prompt).logits)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_model_in_another_dtype_is_taken_when_a_format_is_named(device, dtype):
    model = tiny_model("mixtral", device, dtype)
    expected = generated_logits(model)
    report = wd.accelerate(model, "bf16")
    assert {entry.replaced for entry in report.entries} == {"block"}
    assert f"rounded from {dtype} to BF16" in str(report)
    assert_same_logits(generated_logits(model), expected)


def test_an_accelerated_model_saves_and_copies_as_before(tmp_path):
    model = tiny_model("gpt-oss")
    expected = generated_logits(model)
    wd.accelerate(model)
    assert_same_logits(generated_logits(copy.deepcopy(model)), expected)
    model.save_pretrained(tmp_path)
    assert torch.equal(generated_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"hidden_act": "relu"}, "lacks this activation"),
        ({"hidden_act": "gelu"}, "lacks this activation"),
        ({"dtype": torch.float32}, "not BF16"),
        ({"dtype": torch.float32, "moe_intermediate_size": 36}, "multiples of 8"),
    ],
)
def test_what_the_library_cannot_do_is_left_with_the_reason(overrides, reason, library_calls):
    model = tiny_model("qwen3", **overrides)
    expected = generated_logits(model)
    report = str(wd.accelerate(model))
    assert report.startswith("warpdecode left 2 blocks, model.layers.0.mlp to model.layers.1.mlp")
    assert reason in report
    model.set_experts_implementation("warpdecode")
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(generated_logits(model), expected)
    assert not library_calls


@pytest.mark.parametrize(
    "apply_gate",
    [
        lambda self, fused: self.act_fn(fused[:, : fused.shape[1] // 2]).clamp(max=self.limit) * fused.chunk(2, -1)[1],
        lambda self, fused: self.act_fn(fused.chunk(2, -1)[1]) * fused.chunk(2, -1)[0],
        lambda self, fused: self.act_fn(fused.chunk(2, -1)[0]) * fused.chunk(2, -1)[1] * getattr(self, "gain", 1),
    ],
    ids=["clamp after the activation", "up before gate", "an unknown constant"],
)
def test_a_gate_that_only_looks_like_swiglu_is_left(apply_gate):
    model = tiny_model("qwen3", num_hidden_layers=1)
    experts = model.model.layers[0].mlp.experts
    experts.__class__ = type("Odd", (type(experts),), {"_apply_gate": apply_gate, "limit": 50.0, "gain": 2})
    assert wd.accelerate(model).entries[0].reason == "the library lacks this activation"


def test_experts_with_a_part_that_the_library_would_skip_are_left():
    model = tiny_model("qwen3")
    model.model.layers[1].mlp.experts.output_norm = torch.nn.RMSNorm(64)
    entries = wd.accelerate(model).entries
    assert [entry.replaced for entry in entries] == ["block", "nothing"]
    assert entries[1].reason == "the experts also use output_norm"


def test_each_block_is_checked_against_its_config():
    model = tiny_model("deepseek-v3", num_hidden_layers=4)
    model.model.layers[2].mlp.gate.routed_scaling_factor *= 1.01
    model.model.layers[3].mlp.gate.top_k = 3
    expected = generated_logits(model)
    entries = wd.accelerate(model).entries
    assert [entry.replaced for entry in entries] == ["block", "experts", "block"]
    assert entries[1].reason == "gate has another routed_scaling_factor than its config gives"
    assert_same_logits(generated_logits(model), expected)


def test_a_block_that_departs_from_its_family_keeps_its_router(monkeypatch):
    model = tiny_model("qwen3")
    monkeypatch.setattr(torch.nn.functional, "softmax", lambda logits, **_: logits.float().sigmoid() ** -4)
    assert "gives another answer" in str(wd.accelerate(model))


@pytest.mark.parametrize(
    ("format", "block_size"), [("fp8", (128, 128)), ("fp8-tensor", None), ("mxfp8", (1, 32)), ("mxfp4", (128, 128))]
)
def test_the_hook_reads_the_hosts_fp8_experts(device, format, block_size):
    fp4 = {"expert_dtype": "fp4"} if format == "mxfp4" else {}
    config = transformers.Qwen3MoeConfig(hidden_size=H, moe_intermediate_size=128, num_experts=8, **fp4)
    options = fp4 if "expert_dtype" in inspect.signature(FP8Experts).parameters else {}
    host = FP8Experts(config, block_size, scale_fmt="ue8m0" if "mx" in format else "float", **options).to(device)
    ours = wd.Experts(*(random_matrices(*shape, device) for shape in ((128, H), (128, H), (H, 128)))).quantized(format)
    for name, parts in (("gate_up_proj", (ours.gate, ours.up)), ("down_proj", (ours.down,))):
        getattr(host, name).data.view(torch.uint8).copy_(torch.cat([part.weights for part in parts], 1))
        scales = torch.cat([part.scales for part in parts], 1)
        getattr(host, f"{name}_scale_inv").data.view(scales.dtype).copy_(scales)
    batch = random_batch(3, device)
    with torch.no_grad():
        assert_close(ALL_FP8_EXPERTS_FUNCTIONS["warpdecode"](host, *batch), reference_experts(ours, *batch))


@pytest.mark.parametrize(
    ("family", "how"), [("qwen3", "hook"), ("deepseek-v4", "hook"), ("qwen2", None), ("gpt-oss", "mxfp4")]
)
def test_blocks_compile_whole_on_their_first_call(device, family, how, library_calls):
    torch.compiler.reset()
    model = tiny_model(family, device)
    model.set_experts_implementation("warpdecode") if how == "hook" else wd.accelerate(model, how)
    block, x = model.model.layers[1].mlp, torch.randn(3, 1, 64).to(device, torch.bfloat16)
    library_calls.clear()
    with torch.no_grad():
        compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")(x)
        assert kinds(library_calls) == {"experts" if how == "hook" else "block"}
        torch.testing.assert_close(compiled, block(x))


@pytest.mark.parametrize("format", [None, "fp8"])
def test_generate_compiles_with_a_static_cache(device, format):
    torch.compiler.reset()
    model = tiny_model("qwen3", device, num_hidden_layers=1)
    wd.accelerate(model, format)
    # On a GPU this is inductor with CUDA graphs, as users get it.
    options = {} if device == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True
    compiled = generated_logits(model, cache_implementation="static", compile_config=config)
    assert hasattr(model, "_compiled_call")
    assert_same_logits(compiled, generated_logits(model))
