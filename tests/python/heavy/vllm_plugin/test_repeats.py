"""Steps that reuse the inputs of the step before."""

import pytest
from engines import engine, repeated_and_afresh, save
from test_releases import patch
from vllm import SamplingParams
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

GRAPHS = (1, 2, 4)
PROMPT = {"prompt_token_ids": [5, 6, 7]}
RULE = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, detokenize=False)


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_a_repeated_step_has_the_bits_of_one_that_vllm_prepares(family, tmp_path, repeats):
    save(tmp_path, family)
    with engine(tmp_path, GRAPHS, enable_prefix_caching=False) as llm:
        repeated, afresh = repeated_and_afresh(llm)
    assert repeated == afresh
    assert set(repeats) == {1, 2, 3}
    assert len(repeats) > 30


def test_a_batch_that_no_graph_holds_is_not_repeated(tmp_path, repeats):
    save(tmp_path, "qwen3")
    with engine(tmp_path, (1,)) as llm:
        repeats.clear()
        llm.generate([PROMPT] * 2, RULE)
        assert not repeats
        llm.generate(PROMPT, RULE)
    assert repeats == [1] * 4


@pytest.mark.parametrize("method", ["execute_model", "prepare_inputs"])
def test_a_changed_runner_prepares_every_step(method, tmp_path, monkeypatch, said, repeats):
    save(tmp_path, "qwen3")
    patch(monkeypatch, GPUModelRunner, method)
    with engine(tmp_path, GRAPHS) as llm:
        llm.generate(PROMPT, RULE)
    assert said[1].startswith("warpdecode leaves each step's inputs to vLLM (")
    assert f".{method} is not code that the plugin knows" in said[1]
    assert not repeats
