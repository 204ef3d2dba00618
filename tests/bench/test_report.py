import json
import subprocess
from xml.etree import ElementTree

import pytest

from report.__main__ import render
from report.designs import runs
from report.plot import LogAxis, plot
from report.summary import peers_section, targets_section
from report.table import tables
from report.targets import standings
from warpdecode import abi


def row(kernel, tokens=1, **fields):
    common = {"model": "m", "format": "fp8", "routing": "uniform", "bytes": 4e7, "floor_microseconds": 14}
    return common | {"kernel": kernel, "tokens": tokens} | fields


def test_a_peer_shows_its_ratio_and_a_loss_stands_out():
    rows = [
        row("warpdecode", microseconds=20, relative_l2=0.0024),
        row("vllm", microseconds=26, relative_l2=0.045, tuning="a"),
        row("warpdecode", 8, microseconds=100),
        row("vllm", 8, microseconds=90, tuning="b"),
    ]
    assert tables(rows).splitlines()[2:] == [
        "| routing | tokens | MB | floor | warpdecode | TB/s | vllm |",
        "| --- | --: | --: | --: | --: | --: | --: |",
        "| uniform | 1 | 40.0 | 14.0 | 20.0 | 2.00 | 26.0 (1.30x) |",
        "| uniform | 8 | 40.0 | 14.0 | 100.0 | 0.40 | 90.0 (**0.90x**) |",
        "",
        "Largest relative L2 error: warpdecode 0.0024, vllm 0.045.",
    ]


def test_a_wrong_or_refused_kernel_gets_no_time():
    rows = [row("warpdecode", microseconds=3, passed=False), row("vllm", refused="no | <room>")]
    text = tables(rows)
    assert "| wrong |  | did not run |" in text
    assert r"vllm did not run: no \| \<room\>" in text
    assert len(ElementTree.fromstring(plot(rows)).findall("{*}g")) == 0


def verdicts_of(*reports):
    return [(one.target.name, one.verdict()) for one in standings([{"device": "NVIDIA H100"} | r for r in reports])]


@pytest.mark.parametrize(
    ("format", "time", "verdict"),
    [
        ("fp8", 105.9, "aim"),
        ("bf16", 106.1, "required"),
        ("bf16-packed", 112.9, "required"),
        ("mxfp8", 115, "**2.0 over**"),
        ("nvfp4", 113.9, "aim"),
        ("int4-zp", 130.9, "required"),
        ("mxfp4", 131.01, "**0.1 over**"),
    ],
)
def test_a_row_stands_against_the_target_of_its_width(format, time, verdict):
    rows = [row("auto", format=format, microseconds=time, floor_microseconds=100)]
    assert [found for _, found in verdicts_of({"rows": rows})] == [verdict]
    assert tables(rows, standings([{"device": "H100", "rows": rows}])).endswith(f"| {verdict} |")


def test_targets_are_only_for_right_answers_at_default_settings_on_an_h100():
    others = [row("scalar"), row("auto", 128), row("auto", tuning="warps=1"), row("auto", passed=False)]
    assert verdicts_of({"rows": [other | {"microseconds": 1} for other in others]}) == []
    assert verdicts_of({"device": "NVIDIA H200", "rows": [row("auto", microseconds=1)]}) == []


def test_the_router_is_judged_alone_and_a_block_shows_its_share():
    alone = {"route": True, "rows": [row("auto", microseconds=5.5, floor_microseconds=2)]}
    assert verdicts_of(alone) == [("the router and top-k", "required")]
    block = {"block": True, "rows": [row("auto", microseconds=24, router_microseconds=3.04)]}
    assert verdicts_of(block) == []
    assert tables(block["rows"]).endswith("| 24.0 | 1.67 | 3.0 |")


def test_a_whole_block_stands_against_vllms_whole_block_and_has_only_an_aim():
    rows = [row("vllm", model="qwen3-30b", microseconds=99)]
    rows += [
        row(name, model="qwen3-30b", block=True, microseconds=t) for name, t in (("warpdecode", 21), ("vllm", 36.8))
    ]
    line = targets_section(standings([{"device": "H100", "rows": rows}]))[-1].splitlines()[-1]
    assert line.startswith("| the same with the router |  | 1.84x as fast as vLLM: 0 of 1 |")
    assert line.endswith("whole block, uniform, batch of 1: **1.0 over** |")


def test_speed_ups_over_vllm_are_counted():
    rows = [
        row("warpdecode", model="qwen3-30b", microseconds=17),
        row("vllm", model="qwen3-30b", microseconds=23.8),
        row("warpdecode-packed", model="qwen3-30b", format="bf16", microseconds=110),
        row("vllm", model="qwen3-30b", format="bf16", microseconds=128),
    ]
    one_token, packed = targets_section(standings([{"device": "H100", "rows": rows}]))[-1].splitlines()[-2:]
    assert "| 1.35x as fast as vLLM: 1 of 1 | 1.55x as fast as vLLM: 0 of 1 |  |" in one_token
    assert packed.endswith("| qwen3-30b, bf16, uniform, batch of 1: **10.0 over** |")


def test_invariance_stands_against_the_default_of_its_batch():
    rows = [row("auto", microseconds=17), row("auto", batch_invariant=True, microseconds=19.7)]
    assert verdicts_of({"rows": rows}) == [("8- and 16-bit experts", "aim"), ("batch invariance", "**1.0 over**")]
    text = tables(rows, standings([{"device": "H100", "rows": rows}]))
    assert "| warpdecode invariant |" in text and text.endswith("| aim; invariance +15.9%: **1.0 over** |")


def test_a_batch_of_a_target_model_counts_once_and_at_its_worst():
    rows = [row("auto", model="mixtral", microseconds=time) for time in (15, 21.12, 16)]
    rows += [row("auto", 2, model="mixtral", microseconds=15), row("auto", microseconds=99)]
    line = targets_section(standings([{"device": "H100", "rows": rows}]))[-1].splitlines()[-1]
    assert "+ 5 us: 1 of 2 |" in line and line.endswith("| mixtral, fp8, uniform, batch of 1: **1.0 over** |")


def test_designs_are_timed_where_a_target_is_missed_or_a_peer_wins():
    rows = [row("auto", tokens, model="mixtral", microseconds=time) for tokens, time in ((1, 30), (2, 20), (4, 21))]
    rows += [row("auto", model="other", microseconds=99)]
    for tokens in (8, 65):
        rows += [row(name, tokens, format="mxfp4", microseconds=t) for name, t in (("warpdecode", 15), ("a", 14))]
    lost, missed = runs([{"device": "H100", "rows": rows}])
    assert missed[:7] == ["mixtral", "--format", "fp8", "--routing", "uniform", "--tokens", "1,4"]
    assert lost[:7] == ["m", "--format", "mxfp4", "--routing", "uniform", "--tokens", "8"]
    assert (missed.count("--tuning"), lost.count("--tuning")) == (4, 5)


def test_every_loss_is_listed_and_the_crossover_is_where_they_no_longer_stop():
    rows = [row("warpdecode", tokens, microseconds=100) for tokens in (1, 2, 4, 8)]
    rows += [row("a", tokens, microseconds=time) for tokens, time in ((1, 90), (2, 120), (4, 110), (8, 80))]
    rows += [
        row("b", 4, microseconds=95),
        row("a-gemms-alone", 2, microseconds=1),
        row("c", 2, microseconds=1, passed=False),
    ]
    expected = "| m, fp8, uniform | 0.80 to 1.20x | 1: a (0.90x); 4: b (0.95x); 8: a (0.80x) | 4 tokens |"
    assert peers_section(rows)[-1].splitlines()[-1] == expected
    assert peers_section(rows[1:2] + rows[5:6])[-1].endswith("| none | no size up to 2 |")


def test_the_axis_is_logarithmic():
    axis = LogAxis(8, 800, 200, 0)
    assert [axis(value) for value in (8, 80, 800)] == [200, 100, 0]
    assert axis.ticks() == [10, 20, 50, 100, 200, 500]


def test_the_commands_json_becomes_a_page_and_a_plot(tmp_path):
    sizes = ["--hidden=256", "--intermediate=128", "--experts=8", "--top-k=2", "--format=bf16,mxfp4", "--tokens=1,4"]
    command = [abi.library_path().parent / "warpdecode", "bench", *sizes, "--device=cpu", "--replays=1", "--json"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    (tmp_path / "cpu.json").write_text("\ufeff" + output.replace("custom", "<a&b>"), encoding="utf-8")
    render(tmp_path)
    assert (tmp_path / "README.md").read_text().count("| uniform | 4 |") == 2
    texts = [text.text for text in ElementTree.parse(tmp_path / "cpu.svg").findall(".//{*}text")]
    assert {"<a&b>, bf16", "<a&b>, mxfp4", "floor", "warpdecode"} <= set(texts)


@pytest.mark.parametrize("text", ["", "[]", json.dumps({"version": 2, "rows": [1]}), '{"version": 1, "rows": [{}]}'])
def test_a_bad_report_is_named_and_nothing_is_written(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.json"):
        render(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["bad.json"]
