"""Saved checkpoints in whole engines, with prefix caching, chunked prefill, mixed batches and padded graphs."""

import dataclasses

import pytest
import torch
from cpu_rig import captured_sizes_and_experts
from engines import VOCABULARY, assert_close_to, engine, generate, save
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.forward_context import override_forward_context
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata, FlashAttentionMetadataBuilder

from warpdecode import _forward, abi
from warpdecode.vllm import step

GRAPHS = (1, 2, 4, 8)
STEPS = "runs whole decode steps"


@pytest.fixture
def steps(monkeypatch):
    """Each whole step, as (rows, rows of padding)."""
    found, run = [], step.run

    def record(plan, context, embeddings, *rest):
        found.append((len(embeddings), int(context.is_padding.sum())))
        return run(plan, context, embeddings, *rest)

    monkeypatch.setattr(step, "run", record)
    return found


@pytest.mark.parametrize(
    ("family", "format", "dense_format"),
    [
        *((family, None, None) for family in ("qwen3", "gpt-oss", "mixtral", "granite", "glm-4.5", "minimax-m2")),
        *(("qwen3", format, None) for format in ("fp8-channel", "fp8-tensor", "mxfp8", "mxfp4", "nvfp4", "int4")),
        ("qwen3", "int4-zp", None),
        ("qwen3", "fp8", "fp8"),
        ("glm-4.5", "fp8", "fp8"),
        ("gpt-oss", "mxfp4", None),
    ],
)
def test_whole_steps(family, format, dense_format, tmp_path, said, steps):
    model = save(tmp_path, family, format, dense_format)
    with engine(tmp_path, GRAPHS) as llm:
        steps.clear()
        assert_close_to(model, generate(llm))
    assert said == [f"warpdecode runs whole MoE blocks in {format or 'bf16'}; {STEPS}"]
    assert {(1, 0), (4, 1), (8, 3)} <= set(steps)


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_whole_steps_beside_tritons_attention(family, tmp_path, steps):
    model = save(tmp_path, family)
    with engine(tmp_path, GRAPHS, attention_backend="TRITON_ATTN") as llm:
        steps.clear()
        assert_close_to(model, generate(llm))
        kinds = llm.apply_model(lambda served: {cache.attn_backend.get_name() for cache in served._plan().caches})
    assert kinds == [{"TRITON_ATTN"}]
    assert {(1, 0), (4, 1), (8, 3)} <= set(steps)


@pytest.mark.parametrize("name", ["experts.down_proj", "gate.weight", "k_norm.weight", "o_proj.weight"])
def test_the_comparison_notices_one_wrong_tensor(name, tmp_path):
    model = save(tmp_path, "qwen3")
    with engine(tmp_path) as llm:
        results = generate(llm)
    assert_close_to(model, results)
    [tensor for key, tensor in model.state_dict().items() if key.endswith(name)][-1].mul_(1.2)
    with pytest.raises(AssertionError):
        assert_close_to(model, results)


@pytest.mark.parametrize(
    ("family", "taken"),
    [("qwen2", "experts"), ("olmoe", "block"), ("ernie-4.5", "block"), ("hunyuan-3", "block"), ("cohere", "block")],
)
def test_families_that_keep_their_own_attention(family, taken, tmp_path, said, library_calls):
    model = save(tmp_path, family)
    with engine(tmp_path) as llm:
        assert_close_to(model, generate(llm))
    (line,) = said
    assert line.startswith(
        f"warpdecode runs {'whole MoE blocks' if taken == 'block' else 'the routed experts'} in bf16"
    )
    assert {kind for kind, _ in library_calls} == {taken}


def _bytes(model):
    return sum(tensor.untyped_storage().nbytes() for name, tensor in model.named_parameters() if "experts" in name)


def _addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.named_parameters()}


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_packing_frees_the_bf16_weights(family, tmp_path, said):
    model = save(tmp_path, family, intermediate_size=256)
    with engine(tmp_path, GRAPHS, additional_config={"warpdecode_format": "bf16-packed"}) as llm:
        assert_close_to(model, generate(llm))
        (packed,) = llm.apply_model(_bytes)
    assert said == [f"warpdecode runs whole MoE blocks in bf16-packed; {STEPS}"]
    assert 0.75 < packed / _bytes(model) < 0.8


@pytest.mark.parametrize(("format", "packs"), [(None, False), ("nvfp4", False), (None, True)])
def test_reloaded_weights_lie_where_graphs_read_them(format, packs, tmp_path):
    save(tmp_path, "qwen3", format)
    with engine(tmp_path, GRAPHS, additional_config={"warpdecode_format": "bf16-packed"} if packs else {}) as llm:
        before = llm.apply_model(_addresses)
        model = save(tmp_path, "qwen3", format, seed=1)
        llm.collective_rpc("reload_weights")
        assert_close_to(model, generate(llm))
        assert llm.apply_model(_addresses) == before


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"additional_config": {"warpdecode": "blocks"}}, "they are switched off"),
        ({"speculative_config": {"method": "draft_model", "num_speculative_tokens": 2}}, "speculative decoding is on"),
    ],
)
def test_blocks_alone(options, reason, tmp_path, said, steps):
    model = save(tmp_path, "qwen3")
    if "speculative_config" in options:
        options = {"speculative_config": options["speculative_config"] | {"model": str(tmp_path)}}
    with engine(tmp_path, **options) as llm:
        assert_close_to(model, generate(llm))
    assert said == [f"warpdecode runs whole MoE blocks in bf16; leaves decode steps to vLLM ({reason})"]
    assert not steps


def test_sequences_that_are_preempted_and_resumed(tmp_path):
    model = save(tmp_path, "qwen3")
    with engine(tmp_path, GRAPHS, num_gpu_blocks_override=9, disable_log_stats=False) as llm:
        assert_close_to(model, generate(llm, lengths=(30, 31, 29, 28)))
        assert {metric.name: metric for metric in llm.get_metrics()}["vllm:num_preemptions"].value > 0


def test_a_hook_that_is_added_later_sees_every_step(tmp_path, steps):
    save(tmp_path, "qwen3")
    seen, prompt = [], {"prompt_token_ids": [5, 6, 7]}
    rule = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, detokenize=False)
    with engine(tmp_path) as llm:
        llm.generate(prompt, rule)
        assert len(steps) == 3
        llm.apply_model(
            lambda model: model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda *_: seen.append(1))
        )
        llm.generate(prompt, rule)
    assert (len(steps), len(seen)) == (3, 4)


def test_a_rope_that_makes_its_table_in_another_way_keeps_its_steps(tmp_path, monkeypatch, steps):
    model = save(tmp_path, "qwen3")
    with engine(tmp_path) as llm:
        (kind,) = llm.apply_model(lambda served: type(served.model.layers[0].self_attn.rotary_emb))
        for owner in kind.__mro__:
            if "_compute_cos_sin_cache" in vars(owner):
                monkeypatch.delattr(owner, "_compute_cos_sin_cache")
        steps.clear()
        assert_close_to(model, generate(llm))
    assert not steps


@pytest.mark.parametrize("field", ["max_query_len", "seq_lens", "block_table"])
def test_a_back_end_whose_batches_lack_a_field_keeps_its_steps(field, tmp_path, monkeypatch, said, steps):
    others = [name for name in FlashAttentionMetadata.__dataclass_fields__ if name != field]
    renamed = dataclasses.make_dataclass("Renamed", others)
    monkeypatch.setitem(FlashAttentionMetadataBuilder.build.__annotations__, "return", renamed)
    model = save(tmp_path, "qwen3")
    with engine(tmp_path) as llm:
        assert_close_to(model, generate(llm))
    assert said[0].endswith(f"leaves decode steps to vLLM (the batches of FLASH_ATTN have no {field})")
    assert not steps


def test_padding_reads_no_expert_of_its_own_and_stays_out_of_the_cache(tmp_path, monkeypatch, steps):
    save(tmp_path, "qwen3")
    routings, block = [], _forward.block

    def record(*arguments, **keywords):
        routings.append((result := block(*arguments, **keywords))[1])
        return result

    monkeypatch.setattr(_forward, "block", record)
    prompts = [{"prompt_token_ids": [VOCABULARY - 1 - row] * 3} for row in range(5)]
    with engine(tmp_path, GRAPHS) as llm:
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, detokenize=False))
        (null_pages,) = llm.apply_model(
            lambda model: [layer.self_attn.attn.kv_cache[0] for layer in model.model.layers]
        )
        assert not torch.stack(null_pages).any()
    assert steps[-1] == (8, 3)
    assert (routings[-1][5:] == routings[-1][0]).all()
    assert (routings[-1][1:5] != routings[-1][0]).any()


def test_only_full_graphs_hold_whole_steps(tmp_path, monkeypatch):
    """A piecewise graph is captured on such a batch too, and is then replayed for any other."""
    save(tmp_path, "qwen3")
    calls, run = [], step.run
    monkeypatch.setattr(step, "run", lambda *call: (calls.append(call), run(*call))[1])

    def takes(model, mode):
        _, context, _, positions, _ = calls[-1]
        with override_forward_context(dataclasses.replace(context, cudagraph_runtime_mode=mode)), torch.no_grad():
            before = len(calls)
            model(torch.zeros_like(positions), positions)
        return len(calls) > before

    modes = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE
    with engine(tmp_path, GRAPHS) as llm:
        assert llm.apply_model(lambda model: [takes(model, mode) for mode in modes]) == [[True, False, False]]


def test_a_compiled_model(tmp_path, monkeypatch, library_calls):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # traces the model, and runs the graph without Inductor
    model = save(tmp_path, "glm-4.5")
    with engine(tmp_path, compilation_config={"mode": 3, "cudagraph_mode": "NONE"}) as llm:
        assert_close_to(model, generate(llm))
        assert llm.apply_model(lambda model: model.model.compiled or model.model.aot_compiled_fn is not None) == [True]
    assert ("block", 48) in library_calls


def test_a_setting_that_is_misspelt(tmp_path):
    save(tmp_path, "qwen3")
    message = "warpdecode is 'of'; it must be one of steps, blocks, off"
    with (
        pytest.raises(abi.InvalidArgumentError, match=message),
        engine(tmp_path, additional_config={"warpdecode": "of"}),
    ):
        pass


@pytest.mark.parametrize(
    ("family", "format", "splits_experts"),
    [("glm-4.5", None, False), ("glm-4.5", None, True), ("gpt-oss", "mxfp4", False), ("qwen3", "fp8", False)],
)
def test_two_ranks_in_two_processes(family, format, splits_experts, tmp_path):
    model = save(tmp_path, family, format, format if format == "fp8" else None)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}
    with engine(tmp_path, GRAPHS, **options) as llm:
        assert_close_to(model, generate(llm))
        facts = llm.apply_model(captured_sizes_and_experts)
    assert [(list(sizes), experts) for sizes, experts in facts] == [(list(GRAPHS), 4 if splits_experts else 8)] * 2
