"""Saved checkpoints in whole engines on a GPU, with vLLM's own kernels and real CUDA graphs."""

import copy
import functools
import os

import pytest
import torch
from engines import assert_close_to, engine, generate, repeated_and_afresh, save
from layers import planned_designs

from warpdecode.vllm import captured as captured_work
from warpdecode.vllm import step

SIZES = {"max_model_len": 640, "max_num_seqs": 80, "max_num_batched_tokens": 384, "kv_cache_memory_bytes": 1 << 26}
SIZES |= {"gpu_memory_utilization": 0.02}
GRAPHS = (1, 2, 4, 8, 16, 40, 64, 72)
COMPILED = {
    "decode_cudagraph_capture_request_sizes": list(GRAPHS),
    "prefill_cudagraph_capture_token_sizes": [8, 64, 128],
}
STEPS = "runs whole decode steps"
# Such as "qwen3-int4", for a build of vLLM without Marlin. These are compared with transformers in BF16.
STOCK_CANNOT_RUN = os.getenv("WD_STOCK_CANNOT_RUN", "").split()
CHECKPOINTS = [
    *((family, None) for family in ("qwen3", "gpt-oss", "mixtral", "granite", "glm-4.5", "minimax-m2")),
    *(("qwen3", format) for format in ("fp8", "fp8-channel", "fp8-tensor", "mxfp8", "mxfp4", "nvfp4", "int4")),
    ("qwen3", "int4-zp"),
    ("gpt-oss", "mxfp4"),
]


@pytest.fixture
def captured(monkeypatch):
    """The sizes of the graphs that hold a whole step."""
    sizes, run = set(), step.run

    def record(plan, context, embeddings, *rest):
        if torch.cuda.is_current_stream_capturing():
            sizes.add(len(embeddings))
        return run(plan, context, embeddings, *rest)

    monkeypatch.setattr(step, "run", record)
    return sizes


def serve(folder, **options):
    """Long sequences alone, a few together, and a batch that shrinks through every size from 70 to 1.

    Seeded noise chooses the tokens, so engines get nearly the same ones. A tiny model's greedy text is one short loop.
    Each case has many prompts, since one near-tie of the router in a prompt shifts the error of all that follows it.
    With a dozen long ones, chance moves their median by 2%, which is all that separates some BF16 engines.
    """
    with engine(folder, GRAPHS, **(SIZES | options)) as llm:
        sample = functools.partial(generate, llm, temperature=2)
        crowd = {"lengths": [3 + 7 * row % 23 for row in range(70)], "shortest": 1, "stagger": 1, "prefixes": 35}
        return (
            [one for seed in range(96) for one in sample(lengths=(400,), seed=seed, shortest=12 + seed % 8)],
            [one for seed in range(12, 18) for one in sample(seed=seed, shortest=seed)],
            [one for seed in range(30, 33) for one in sample(seed=seed, **crowd)],
        )


def assert_no_further_than_stock(model, folder, **options):
    ours, stock = serve(folder, **options), serve(folder, **options | {"additional_config": {"warpdecode": "off"}})
    for results, theirs in zip(ours, stock, strict=True):
        assert_close_to(model, results, theirs)


@pytest.mark.parametrize(("family", "format"), CHECKPOINTS)
def test_whole_steps(family, format, tmp_path, said, captured):
    model = save(tmp_path, family, format)
    if f"{family}-{format}" in STOCK_CANNOT_RUN:
        for results in serve(tmp_path):
            assert_close_to(model, results)
    else:
        assert_no_further_than_stock(model, tmp_path)
    assert said[0] == f"warpdecode runs whole MoE blocks in {format or 'bf16'}; {STEPS}"
    assert captured >= set(GRAPHS[:-1])


@pytest.mark.parametrize("format", [None, "fp8"])
def test_experts_wide_enough_to_meet_each_design(format, tmp_path):
    model = save(tmp_path, "qwen3", format, moe_intermediate_size=1536)
    batches = GRAPHS[0], GRAPHS[-2], GRAPHS[-1], SIZES["max_num_batched_tokens"]
    assert planned_designs(model.config, format or "bf16", batches) == ["tile", "ring", "ring", "grouped"]
    assert_no_further_than_stock(model, tmp_path)


@pytest.mark.parametrize(("family", "format"), [("qwen3", None), ("qwen3", "fp8"), ("glm-4.5", "fp8")])
def test_compiled_models_with_piecewise_graphs(family, format, tmp_path, captured):
    """These are vLLM's defaults. In FP8 the projections are quantised too, as in the released checkpoints."""
    assert_no_further_than_stock(save(tmp_path, family, format, format), tmp_path, compilation_config=COMPILED)
    assert captured >= set(GRAPHS[:-1])


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_a_repeated_step_has_the_bits_of_one_that_vllm_prepares(family, tmp_path, monkeypatch, repeats):
    graphs, capture = [], captured_work._Recorder.capture
    monkeypatch.setattr(captured_work._Recorder, "capture", lambda *call: graphs.append(1) or capture(*call))
    save(tmp_path, family, "mxfp4")
    with engine(tmp_path, GRAPHS, **SIZES, enable_prefix_caching=False) as llm:
        repeated, afresh = repeated_and_afresh(llm)
    assert repeated == afresh
    assert len(repeats) > 30
    assert len(graphs) >= 9, "each of six batches has one for its inputs, and three have one for their sampler"


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next", "olmoe", "ernie-4.5"])
def test_families_that_keep_their_own_attention(family, tmp_path, said):
    model = save(tmp_path, family)
    assert_no_further_than_stock(model, tmp_path, enable_prefix_caching=False, max_num_batched_tokens=640)
    assert said[0] == "warpdecode runs whole MoE blocks in bf16"


@pytest.mark.parametrize(
    "options",
    [
        {"additional_config": {"warpdecode_format": "bf16-packed"}},
        {"additional_config": {"warpdecode": "blocks"}},
        {"attention_backend": "TRITON_ATTN"},
        {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 2}},
    ],
    ids=["packed", "blocks", "triton-attention", "speculative"],
)
def test_settings(options, tmp_path, said):
    if "speculative_config" in options:
        options = {"speculative_config": options["speculative_config"] | {"model": str(tmp_path)}}
        options["max_num_batched_tokens"] = 2048  # with a draft model, stock's MoE workspace fails on a full batch
    assert_no_further_than_stock(save(tmp_path, "qwen3"), tmp_path, **options)
    assert said[0].startswith("warpdecode runs whole MoE blocks")


def test_the_comparison_notices_one_wrong_tensor(tmp_path):
    model = save(tmp_path, "qwen3")
    stock = serve(tmp_path, additional_config={"warpdecode": "off"})
    wrong = copy.deepcopy(model)
    wrong.model.layers[-1].mlp.experts.down_proj.data.mul_(1.2)
    wrong.save_pretrained(tmp_path)
    for results, theirs in zip(serve(tmp_path), stock, strict=True):
        with pytest.raises(AssertionError):
            assert_close_to(model, results, theirs)


def test_with_batch_invariance_a_sequence_has_the_same_bits_in_any_batch(tmp_path, monkeypatch, said):
    """Last, since vLLM cannot leave this mode."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    save(tmp_path, "qwen3")
    with engine(tmp_path, GRAPHS, **SIZES, enable_prefix_caching=False, attention_backend="FLASH_ATTN") as llm:
        ((tokens, alone),) = generate(llm, lengths=(20,), shortest=30)
        same_tokens, among_others = generate(llm, lengths=(20, *range(3, 72)), shortest=30, stagger=1)[0]
    assert tokens == same_tokens
    assert torch.equal(alone, among_others)
    assert said[0].startswith("warpdecode runs whole MoE blocks")
