"""The serving benchmark, on a tiny model: `vllm serve` with and without the plugin, and cancelled requests."""

import json

import pytest
from engines import engine, generate, save

import serving
from warpdecode import Experts
from warpdecode.options import decode_experts


def test_the_benchmark_runs_real_servers(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    sizes = "--model tiny --batches 1 3 --prompt 8 --long-prompt 64 --tokens 4 --repeats 1 --soak 5 --clients 8"
    flags = "--enforce-eager --kv-cache-memory-bytes 8388608 --block-size 16 --distributed-executor-backend uni"
    warm_up = ["--kernel-config", json.dumps({"enable_jit_warmup": False})]
    rows = serving.main([*sizes.split(), "--", *flags.split(), *warm_up])
    said = {row["server"]: row["plugin"] for row in rows if row["section"] == "server"}
    assert said == {"stock": None, "steps": "warpdecode runs whole MoE blocks in bf16; runs whole decode steps"}
    assert rows[-1]["requests"] >= 8
    assert rows[-1]["cancelled"] > 0
    assert capsys.readouterr().out.count("x |") == 6


@pytest.mark.parametrize(("family", "format"), [("qwen3", None), ("qwen3", "fp8"), ("gpt-oss", "mxfp4")])
def test_the_benchmarks_weights_have_a_trained_models_scale(family, format, tmp_path):
    import serving_weights  # noqa: F401 (it registers the load format)
    import trained_scale

    def spread(model):
        tensors, options = model._runners[0].routed_experts.operands()
        experts = Experts.from_tensors(tensors, decode_experts(options))
        return experts.dense(experts.down).float().std().item()

    save(tmp_path, family, format)
    with engine(tmp_path, load_format="trained_scale") as llm:
        assert llm.apply_model(spread) == [pytest.approx(trained_scale.SPREAD, rel=0.2)]
        assert all(rows.isfinite().all() for _, rows in generate(llm, lengths=(5,)))
