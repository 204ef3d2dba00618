"""generate() on an accelerated model behaves as on a stock one, whichever way it decodes."""

import concurrent.futures
import copy
import logging
import pickle
import types

import pytest
import torch
import transformers
from layers import row_errors
from stepping import (
    ALL_EXPERTS,
    WHOLE_STEPS,
    Script,
    assert_same_cache,
    assert_same_output,
    prompts,
    scripted,
    stock_model,
    twins,
)
from tiny_models import FAMILIES, VISION_BY_LAYERS, WHOLE_BLOCKS, new_model

import warpdecode as wd
from warpdecode.hf.step import decoder, graph, whole

WHOLE, GRAPH, STOCK = "whole steps", "CUDA graph", "transformers' own loop"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def took(monkeypatch, caplog):
    """Tells whether all calls since it was last asked went one way. The CPU does all that a GPU does but capture."""
    monkeypatch.setattr(graph, "has_graphs", lambda _: True)
    caplog.set_level(logging.INFO, "warpdecode")

    def check(*words):
        lines = [record.getMessage() for record in caplog.records if record.name == "warpdecode"]
        caplog.clear()
        assert lines and all(word in line for line in lines for word in words), lines

    return check


@pytest.mark.parametrize("family", WHOLE_STEPS)
@pytest.mark.parametrize("routes", [True, False])
@torch.no_grad()
def test_forced_steps_are_no_further_from_fp32_than_stock_is(device, family, routes, took):
    steps, inputs = 300 if device == "cuda" else 24, prompts(device)
    stock, ours = (stock_model(family, device, **({} if routes else ALL_EXPERTS)) for _ in range(2))
    assert wd.accelerate(ours).step.kind == "whole"
    outputs = [scripted(model, inputs, steps) for model in (ours, stock)]
    took(WHOLE)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
    stock.float().set_experts_implementation("eager")
    exact = stock(outputs[0].sequences[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, -steps:]
    mine, theirs = (row_errors(torch.stack(output.logits, 1), exact) for output in outputs)
    print(f"\n{family}, {routes=}, ours and stock's: median {mine.median():.4f} {theirs.median():.4f}", end=", ")
    print(f"mean {mine.mean():.4f} {theirs.mean():.4f}, most {mine.max():.3f} {theirs.max():.3f}")
    assert mine.median() <= theirs.median()
    # A near-tie in a router sends either run to another expert now and then, and those few steps decide the mean.
    assert routes or mine.mean() <= theirs.mean()


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss", "deepseek-v3", "qwen3-next"])
@pytest.mark.parametrize("samples", [False, True])
def test_callbacks_outputs_and_the_generator_see_what_they_see_in_stock(device, family, samples, took, monkeypatch):
    monkeypatch.setattr(decoder, "GROWTH", 4)

    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    def run(model):
        script, streamer, stops = Script(ends=(9, 17, 99)), Streamer(), []

        def stop(input_ids, scores):
            stops.append((input_ids.tolist(), len(scores)))
            return torch.tensor([False, False, input_ids.shape[1] == 13], device=device)

        torch.manual_seed(3)
        callbacks = {"logits_processor": [script], "stopping_criteria": [stop], "streamer": streamer}
        output = scripted(model, prompts(device), 30, do_sample=samples, top_p=0.9, output_scores=True, **callbacks)
        return output, (script.calls, streamer, stops, torch.rand(1, device=device).item())

    (ours, seen), (stock, seen_in_stock) = map(run, twins(family, device))
    took(WHOLE if family in WHOLE_STEPS else GRAPH)
    assert seen == seen_in_stock and stock.sequences.shape[1] == 17
    assert torch.equal(torch.stack(ours.scores), torch.stack(stock.scores))
    assert_same_output(ours, stock)
    assert_same_cache(ours.past_key_values, stock.past_key_values)


@pytest.mark.parametrize("family", ["granite", "mixtral"])
def test_plain_greedy_text_follows_the_models_own_logits(device, family, took):
    ours, stock = twins(family, device)
    ids = prompts(device, padding=[0])["input_ids"]
    text = ours.generate(ids, max_new_tokens=12, do_sample=False, eos_token_id=None)
    took(WHOLE)
    logits = stock(text[:, :-1]).logits[0, 4:].float()
    assert text.shape == (1, 17)
    assert (logits.max(1).values - logits.gather(1, text[0, 5:, None])[:, 0]).max() <= 0.05 * logits.std()


CACHES = {
    "dynamic": lambda config: transformers.DynamicCache(config=config),
    "bare": lambda _: transformers.DynamicCache(),
    "static": lambda config: transformers.StaticCache(config, 40),
}


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("family", ["qwen2", "gpt-oss"])
def test_a_conversation_goes_on_from_the_users_cache(device, family, kind, took):
    def converse(model, **options):
        cache, inputs, outputs = CACHES[kind](model.config), prompts(device), []
        for steps in (1, 3, 9, 4):
            ends = [inputs["input_ids"].shape[1] + steps] * 3
            outputs.append(scripted(model, inputs, steps + 2, ends, past_key_values=cache, **options))
            assert outputs[-1].past_key_values is cache
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps + 2), value=1)
            inputs = {
                "input_ids": torch.nn.functional.pad(outputs[-1].sequences, (0, 2), value=7),
                "attention_mask": mask,
            }
        return outputs

    ours, stock = twins(family, device)
    for mine, theirs in zip(converse(ours), converse(stock, disable_compile=True), strict=True):
        assert_same_output(mine, theirs)
    took(WHOLE)
    assert_same_cache(mine.past_key_values, theirs.past_key_values)


@pytest.mark.parametrize("repeats_the_text", [False, True])
def test_a_conversation_without_padding_goes_on_too(device, repeats_the_text, took):
    def converse(model):
        output = scripted(model, prompts(device, padding=[0, 0]), 3)
        text = torch.nn.functional.pad(output.sequences, (0, 2), value=7)
        inputs = {"input_ids": text if repeats_the_text else text[:, -3:], "attention_mask": torch.ones_like(text)}
        return scripted(model, inputs, 3, past_key_values=output.past_key_values)

    assert_same_output(*map(converse, twins("qwen3", device)))
    took(WHOLE)


def with_a_gap(model, inputs):
    return inputs | {"attention_mask": inputs["attention_mask"].index_fill(1, torch.tensor([3]).to(model.device), 0)}


CALLS = {
    "long prompt": (WHOLE, lambda model, inputs: prompts(model.device, 350)),
    "one token": (WHOLE, lambda model, inputs: prompts(model.device, 1, [0])),
    "over 64 rows": (WHOLE, lambda model, inputs: prompts(model.device, 2, [0, 1] * 35)),
    "embeddings": (
        WHOLE,
        lambda model, inputs: {"inputs_embeds": model.model.embed_tokens(inputs.pop("input_ids")), **inputs},
    ),
    "positions": (WHOLE, lambda model, inputs: inputs | {"position_ids": inputs["input_ids"].sort().values * 9}),
    "chunks": (WHOLE, lambda model, inputs: inputs | {"prefill_chunk_size": 2}),
    "several sequences": (WHOLE, lambda model, inputs: inputs | {"num_return_sequences": 2, "do_sample": True}),
    "a gap in the mask": (GRAPH, with_a_gap),
    "no cache": (STOCK, lambda model, inputs: inputs | {"use_cache": False}),
    "hidden states": (STOCK, lambda model, inputs: inputs | {"output_hidden_states": True}),
    "disable_compile": (STOCK, lambda model, inputs: inputs | {"disable_compile": True}),
}


@pytest.mark.parametrize("call", CALLS)
def test_other_calls(device, call, took):
    way, arguments = CALLS[call]
    ours, stock = twins("qwen3", device)

    def run(model):
        torch.manual_seed(2)
        return scripted(model, {}, 4, **arguments(model, prompts(device)))

    assert_same_output(run(ours), run(stock))
    took(way)
    scripted(ours, prompts(device), 2)
    took(WHOLE)


def test_beam_search_is_transformers_own(device):
    ours, stock = twins("qwen3", device)
    assert_same_output(*(scripted(model, prompts(device), 1, num_beams=2) for model in (ours, stock)))


def doubled(function):
    return lambda *arguments, **keywords: 2 * function(*arguments, **keywords)


def first(model):
    return model.model.layers[0]


class Adapter(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) + x[..., :1]


CHANGES = {
    "weights in place": (WHOLE, lambda model: first(model).self_attn.v_proj.weight.data.neg_()),
    "new weights": (WHOLE, lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.flip(0))),
    "scaling": (WHOLE, lambda model: setattr(first(model).self_attn, "scaling", 0.02)),
    "epsilon": (WHOLE, lambda model: setattr(model.model.norm, "variance_epsilon", 9.0)),
    "rope": (WHOLE, lambda model: model.model.rotary_emb.inv_freq.mul_(3)),
    "a stock module": (GRAPH, lambda model: setattr(first(model), "input_layernorm", torch.nn.Identity())),
    "a window in the config alone": (STOCK, lambda model: setattr(model.config, "sliding_window", 3)),
    "a hook": (STOCK, lambda model: first(model).register_forward_hook(lambda _module, _inputs, y: -y)),
    "a hook before": (STOCK, lambda model: model.lm_head.register_forward_pre_hook(lambda _module, x: -x[0])),
    "an adapter": (STOCK, lambda model: setattr(model, "lm_head", Adapter(model.lm_head))),
    "a method": (STOCK, lambda model: setattr(model.model.norm, "forward", doubled(model.model.norm.forward))),
}


@pytest.mark.parametrize("format", [None, "bf16-packed"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_honoured(device, change, format, took):
    way, apply = CHANGES[change]
    ours, stock = twins("qwen3", device, format)
    before = scripted(ours, prompts(device), 3)
    took(WHOLE)
    apply(ours), apply(stock)
    after = scripted(ours, prompts(device), 3)
    took(way)
    assert_same_output(after, scripted(stock, prompts(device), 3))
    assert row_errors(after.logits[-1], before.logits[-1]).max() > 0.05


@pytest.mark.parametrize("name", ["rotate_half", "Qwen3MoeRMSNorm.forward"])
def test_a_patch_of_transformers_is_honoured(device, name, took, monkeypatch):
    ours, stock = twins("qwen3", device)
    owner, (*classes, name) = transformers.models.qwen3_moe.modeling_qwen3_moe, name.split(".")
    owner = getattr(owner, classes[0]) if classes else owner
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: original(*arguments) / 2)
    assert_same_output(*(scripted(model, prompts(device), 3) for model in (ours, stock)))
    took(STOCK, "has been replaced")


def test_the_wrappers_of_the_kernels_package_are_stock_until_a_kernel_is_put_in(device, took):
    pytest.importorskip("kernels")
    ours, stock = twins("qwen3", device)
    scripted(ours, prompts(device), 2)
    took(WHOLE)
    with pytest.MonkeyPatch.context() as patch:
        for model in (ours, stock):
            (rope,) = first(model).self_attn._kernel_funcs.values()
            patch.setitem(vars(rope), "forward", types.MethodType(lambda _, q, k, *_angles: (q, -k), rope))
        assert_same_output(*(scripted(model, prompts(device), 3) for model in (ours, stock)))
    took(STOCK, "calls a kernel")


def test_an_error_in_a_callback_leaves_the_users_cache_as_in_stock(device):
    def fail(input_ids, _scores):
        if input_ids.shape[1] == 16:
            raise KeyError("stop")
        return False

    caches = []
    for model in twins("gpt-oss", device):
        caches.append(transformers.DynamicCache(config=model.config))
        with pytest.raises(KeyError):
            scripted(model, prompts(device), 20, past_key_values=caches[-1], stopping_criteria=[fail])
    assert_same_cache(*caches)


@pytest.mark.parametrize("family", sorted(WHOLE_BLOCKS.keys() - WHOLE_STEPS.keys()))
def test_other_families_take_the_path_that_the_report_names(device, family, took):
    ours, stock = stock_model(family, device), stock_model(family, device)
    report = wd.accelerate(ours)
    assert report.step.reason and str(report.step) in str(report)
    outputs = [torch.stack(scripted(model, prompts(device), 6).logits) for model in (ours, stock)]
    took(str(report.step))
    assert row_errors(*outputs).median() <= 2e-2


@pytest.mark.parametrize("family", ["glm-4.5v", "qwen3-omni"])
def test_a_multimodal_models_own_positions_are_told_from_a_users_patch(family, monkeypatch):
    model, name = stock_model(family, "cpu"), "_prepare_position_ids_for_generation"
    assert model._prepare_position_ids_for_generation(prompts("cpu")["input_ids"], {}).dim() == 3
    owner = type(model)
    assert wd.accelerate(model).step.reason == "multimodal RoPE gives each token several positions"
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert wd.accelerate(model).step.reason == f"{name} has been replaced"


def test_a_wrapper_around_a_family_with_whole_steps_is_named_as_the_reason(took):
    wrapper = "llava", {"vision_config": VISION_BY_LAYERS | {"model_type": "clip_vision_model"}}
    model = new_model(*FAMILIES["qwen3"], wrapper, dtype=torch.bfloat16)
    assert wd.accelerate(model).step.reason == "the language model is wrapped in a LlavaForConditionalGeneration"
    scripted(model, prompts("cpu"), 2)
    took(GRAPH, "is wrapped in")


def test_modules_that_need_the_host_are_not_captured(device, caplog):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    models = [stock_model("olmoe", device, max_position_embeddings=6, num_experts_per_tok=8) for _ in range(2)]
    for model in models:
        model.config.rope_parameters = rope
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    assert "RoPE changes with the length" in wd.accelerate(models[0]).step.reason
    assert_same_output(*(scripted(model, prompts(device), 6) for model in models))
    assert "without a graph" in caplog.text


def test_copies_threads_and_inference_mode_give_the_same_bits(device, took):
    ours, _ = twins("gpt-oss", device, "bf16-packed")

    def run(model):
        return torch.stack(scripted(model, prompts(device), 6).logits)

    with torch.inference_mode():
        expected = run(ours)
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        found = threads.map(run, [ours, ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))])
        assert all(torch.equal(logits, expected) for logits in found)
    took(WHOLE)


@needs_gpu
@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3"])
def test_calls_leave_no_memory_behind_and_a_high_limit_takes_none(family):
    ours, _ = twins(family, "cuda")
    held = []
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        ours.generate(**prompts("cuda"), max_new_tokens=10**8, logits_processor=[Script(ends=(9, 9, 9))])
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[1] == held[3]
    assert torch.cuda.max_memory_allocated() < held[3][0] + 2**26


@needs_gpu
def test_a_capture_that_runs_out_of_memory_is_tried_again(monkeypatch):
    ours, _ = twins("qwen3", "cuda")
    expected, attention, failures = scripted(ours, prompts("cuda")), whole.attention, [torch.OutOfMemoryError()]

    def fails_once(*arguments):
        if failures and torch.cuda.is_current_stream_capturing():
            raise failures.pop()
        return attention(*arguments)

    monkeypatch.setattr(whole, "attention", fails_once)
    assert_same_output(scripted(ours, prompts("cuda")), expected, 0)
    assert not failures


@needs_gpu
@pytest.mark.parametrize("family", WHOLE_BLOCKS)
def test_the_graph_gives_the_bits_of_the_step_that_it_records(family, monkeypatch):
    ours = stock_model(family, "cuda")
    if wd.accelerate(ours).step.kind == "transformers":
        pytest.skip("this family gets no graph")
    replayed = scripted(ours, prompts("cuda"), 14)
    monkeypatch.setattr(graph.Replay, "__call__", lambda self, tokens: self._step(tokens))
    assert_same_output(replayed, scripted(ours, prompts("cuda"), 14), 0)
