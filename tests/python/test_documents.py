"""Runs the Python examples of the README and the manual, on a tiny model in place of the one that they name."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model("qwen3").save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"word{index}": index for index in range(96)}, unk_token="word3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_run(page, model_folder, library_calls):
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert examples
    source = re.sub(r'"(\w+/[\w.-]+)"', lambda _: repr(str(model_folder)), "\n".join(examples))
    exec(source if torch.cuda.is_available() else source.replace('"cuda"', '"cpu"'), {})
    assert any(kind == "block" for kind, _ in library_calls)
