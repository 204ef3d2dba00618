import json
import subprocess
from xml.etree import ElementTree

import pytest

from report.__main__ import render
from report.plot import LogAxis, plot
from report.table import tables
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
