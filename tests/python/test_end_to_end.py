import pytest

import end_to_end


def test_every_format_gets_its_rows_and_its_floor(capsys):
    arguments = "--model tiny --device cpu --cases 1x4,3x8 --tokens 8 --repeats 1 --prefill 70"
    rows = {(row["format"], row["section"], row.get("batch")): row for row in end_to_end.main(arguments.split())[1:]}
    formats = ("stock", "bf16", "bf16-packed", "fp8")
    assert all(rows[format, "decode", 3]["step_ms"] > 0 < rows[format, "prefill", None]["ms"] for format in formats)
    assert "| fp8 | 8 | 3 |" in capsys.readouterr().out

    one = rows["bf16", "decode", 1]
    attention, experts, router, cache = 256 * (256 + 64 + 64 + 256), 2 * 3 * 256 * 256, 4 * 256, 2 * 8 * 64
    assert one["distinct_experts"] == 2
    assert one["bytes"] == pytest.approx(2 * (2 * (attention + experts + router + cache) + 128 * 256), rel=3e-3)
    assert rows["bf16-packed", "decode", 1]["bytes"] == pytest.approx(0.77 * one["bytes"], rel=3e-2)
    assert 0 < rows["bf16", "error", None]["largest_error"] < 1e-2 * rows["bf16", "error", None]["largest_value"]
