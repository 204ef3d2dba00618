"""The README and the manual: their links, and their Python examples on a tiny model in place of the one named."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers

import cpu_prefill
import trained_speed
from warpdecode import quality

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model("qwen3").save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"word{index}": index for index in range(96)}, unk_token="word3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/generate.md"])
def test_the_examples_run(page, model_folder, library_calls):
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert examples
    source = re.sub(r'"(\w+/[\w.-]+)"', lambda _: repr(str(model_folder)), "\n".join(examples))
    exec(source if torch.cuda.is_available() else source.replace('"cuda"', '"cpu"'), {})
    assert any(kind == "block" for kind, _ in library_calls)


def test_the_quality_command_ranks_formats_and_agrees_with_transformers_loss(model_folder, tmp_path, capsys):
    tokens = torch.randint(3, 96, (100,))
    (tmp_path / "text").write_text(" ".join(f"word{token}" for token in tokens))
    found = quality.main(
        [str(model_folder), "--text", str(tmp_path / "text"), "--format", "fp8", "mxfp4", "--device=cpu"]
    )
    loss = tiny_model("qwen3")(tokens[None], labels=tokens[None]).loss
    assert found["stock"].perplexity == pytest.approx(loss.exp().item(), rel=5e-3)
    assert 0 == found["stock"].divergence < found["fp8"].divergence < found["mxfp4"].divergence
    assert "| mxfp4 | " in capsys.readouterr().out


def test_the_speed_script_gives_a_row_for_each_format_and_prompt(model_folder, library_calls, capsys):
    arguments = [str(model_folder), "--formats", "stock", "int4", "--tokens=8", "--repeats=1", "--prompts", "3"]
    assert list(trained_speed.main([*arguments, "5"])) == [("stock", 3), ("stock", 5), ("int4", 3), ("int4", 5)]
    assert "| int4 | 5 | " in capsys.readouterr().out
    assert library_calls
    with pytest.raises(SystemExit):
        trained_speed.main([*arguments, "1000000"])
    assert "--prompts must be from 1 to " in capsys.readouterr().err


def test_the_prefill_script_times_torch_and_each_format(library_calls, capsys):
    arguments = ["--formats", "bf16", "int4", "--tokens", "3", "70", "--repeats=1", "--shape", "64", "32", "4"]
    rows = [cpu_prefill.LAYER, cpu_prefill.MATMULS, "bf16", "int4"]
    assert {tokens: list(times) for tokens, times in cpu_prefill.main([*arguments, "2"]).items()} == {3: rows, 70: rows}
    assert "| int4 | " in capsys.readouterr().out
    assert library_calls
    with pytest.raises(SystemExit):
        cpu_prefill.main([*arguments, "5"])
    assert "K at most E" in capsys.readouterr().err


def without_code(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    """The files and anchors that it names inside the repository."""
    prose = re.sub(r"`[^`]*`", "", without_code(page))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    readme, pages = ROOT.resolve() / "README.md", sorted((ROOT.resolve() / "docs").glob("*.md"))
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in [readme, *pages]
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []
    assert set(pages) <= {target for target, _ in links_of(readme)}
