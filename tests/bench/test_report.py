import json
from xml.etree import ElementTree

import pytest

from report.__main__ import PLOT, render
from report.table import overview, tables

PAGE = "Before\n\n<!-- make bench-render writes from here -->\nold\n<!-- to here -->\n\nAfter\n"


def row(kernel, tokens=1, **fields):
    common = {"model": "m", "format": "fp8", "routing": "uniform", "bytes": 4e7, "floor_microseconds": 14}
    return common | {"kernel": kernel, "tokens": tokens} | fields


def test_a_peer_shows_its_ratio_and_a_loss_stands_out():
    rows = [
        row("warpdecode", microseconds=20, relative_l2=0.0024),
        row("vllm", microseconds=26, relative_l2=0.045, tuning="a"),
        row("warpdecode", 8, microseconds=100),
        row("vllm", 8, microseconds=99.9, tuning="b"),
    ]
    assert tables(rows).splitlines()[2:] == [
        "| routing | tokens | MB | floor | warpdecode | vllm |",
        "| --- | --: | --: | --: | --: | --: |",
        "| uniform | 1 | 40.0 | 14.0 | 20.0 | 26.0 (1.30) |",
        "| uniform | 8 | 40.0 | 14.0 | 100.0 | 99.9 (**0.99**) |",
        "",
        "Largest relative L2 error: warpdecode 0.0024, vllm 0.045.",
    ]


def test_a_wrong_or_refused_kernel_gets_no_time():
    rows = [row("warpdecode", microseconds=3, passed=False), row("vllm", refused="no | <room>")]
    text = tables(rows)
    assert "| wrong | did not run |" in text
    assert r"vllm did not run: no \| \<room\>" in text
    with pytest.raises(ValueError, match="no time"):
        overview(rows)


def test_the_overview_holds_us_against_the_fastest_peer_that_was_right():
    times = {"warpdecode": 2000, "warpdecode-packed": 1000, "vllm": 2400, "flashinfer": 1800, "vllm-gemms-alone": 1}
    rows = [row(kernel, 8192, microseconds=time) for kernel, time in times.items()]
    rows += [row("warpdecode", microseconds=20), row("vllm", microseconds=1, passed=False)]
    rows += [row(kernel, routing="skewed", microseconds=time) for kernel, time in times.items()]
    rows += [row("vllm", block=True, microseconds=1)]
    assert overview(rows).splitlines() == [
        "| layer | tokens | 1 | 8,192 |",
        "| --- | --- | --: | --: |",
        "| m, fp8 | floor, us | 14.0 | 14.0 |",
        "|  | warpdecode, us | 20.0 | 2,000 |",
        "|  | vLLM's Triton kernel |  | 1.20 |",
        "|  | FlashInfer CuTe DSL |  | **0.90** |",
        "|  | fastest peer, skewed | **0.90** |  |",
        "|  | packed, us |  | 1,000 |",
        "|  | fastest peer over packed |  | 1.80 |",
        "|  | the same, skewed | 1.80 |  |",
    ]


def test_a_report_becomes_a_plot_and_the_marked_part_of_a_page(tmp_path):
    rows = [row(kernel, n, model="<a&$b$>", microseconds=20 * n) for kernel in ("warpdecode", "vllm") for n in (1, 4)]
    source, page = tmp_path / "a b.json", tmp_path / "page.md"
    source.write_text("\ufeff" + json.dumps({"version": 1, "device": "H100", "rows": rows}), encoding="utf-8")
    page.write_text(PAGE)
    render(source, page)
    text = page.read_text()
    assert text.startswith(PAGE.split("old")[0]) and text.endswith(PAGE.split("old")[1])
    assert "old" not in text and "| warpdecode, us | 20.0 | 80.0 |" in text and "(a%20b.json)" in text
    assert "Not timed: warpdecode, packed; FlashInfer CuTe DSL; triton_kernels;" in text
    texts = {text.text for text in ElementTree.parse(tmp_path / PLOT).findall(".//{*}text")}
    assert {"<a&$b$>, fp8, uniform", "read floor", "warpdecode", "vLLM's Triton kernel", "we lose"} <= texts


@pytest.mark.parametrize("text", ["", "[]", json.dumps({"version": 2, "rows": [1]}), '{"version": 1, "rows": [{}]}'])
def test_a_bad_report_is_named_and_nothing_is_written(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    (tmp_path / "page.md").write_text(PAGE)
    with pytest.raises(ValueError, match=r"bad\.json"):
        render(tmp_path / "bad.json", tmp_path / "page.md")
    assert (tmp_path / "page.md").read_text() == PAGE and not (tmp_path / PLOT).exists()
