"""The serving benchmark, on a tiny model: `vllm serve` with and without the plugin, and cancelled requests."""

import json

import serving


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
