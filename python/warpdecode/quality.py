"""What each format costs a model: `python -m warpdecode.quality MODEL` compares it with stock transformers in BF16."""

import argparse
import gc
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from . import abi
from .hf import from_pretrained

_CHUNK = 64  # tokens a call, as in decode


class Quality(NamedTuple):
    perplexity: float
    divergence: float  # KL(stock || this), in nats a token
    agreement: float  # the share of tokens for which both rank the same one first


@torch.no_grad()
def log_probabilities(model: Any, tokens: Tensor) -> Tensor:
    """[T - 1, vocabulary]: those of the token after each but the last."""
    rows, cache = [], None
    for chunk in tokens[:-1].split(_CHUNK):
        output = model(chunk[None].to(model.device), past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        rows.append(output.logits[0].float().log_softmax(-1).cpu())
    return torch.cat(rows)


def compare(found: Tensor, stock: Tensor, tokens: Tensor) -> Quality:
    return Quality(
        torch.nn.functional.nll_loss(found, tokens[1:]).exp().item(),
        torch.nn.functional.kl_div(found, stock, reduction="batchmean", log_target=True).item(),
        (found.argmax(-1) == stock.argmax(-1)).float().mean().item(),
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m warpdecode.quality", description=__doc__)
    parser.add_argument("model", help="a BF16 model's folder or Hub name")
    parser.add_argument("--format", nargs="+", choices=abi.format_names(), default=abi.format_names())
    parser.add_argument("--group-size", type=int, default=0, help="for INT4; 128 by default")
    parser.add_argument(
        "--checkpoint", nargs="+", default=(), help="quantised checkpoints of the model, to compare too"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default the Python manual's 'Execution model'")
    parser.add_argument("--tokens", type=int, default=512, help="the most that are read from the text")
    parser.add_argument("--device", default="auto" if torch.cuda.is_available() else "cpu", help="a device_map")
    return parser


def main(arguments: Sequence[str] | None = None) -> dict[str, Quality]:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        text = topics["execmodel"] if options.text is None else options.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"--text: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text).input_ids[: max(options.tokens, 0)])
    if len(tokens) < 2:
        parser.error(f"{len(tokens)} tokens were read from the text; it takes two")

    def run(load: Any, name: str, **more: Any) -> Tensor:
        gc.collect()  # the last model, before the next needs its memory
        return log_probabilities(load(name, dtype=torch.bfloat16, device_map=options.device, **more), tokens)

    stock, results = run(transformers.AutoModelForCausalLM.from_pretrained, options.model), {}

    def report(name: str, found: Tensor) -> None:
        row = results[name] = compare(found, stock, tokens)
        print(f"| {name} | {row.perplexity:.2f} | {row.divergence:.4f} | {row.agreement:.1%} |", flush=True)

    print(f"| experts, {len(tokens)} tokens | perplexity | KL divergence | same first choice |\n|---|--:|--:|--:|")
    report("stock", stock)
    for format in options.format:
        report(format, run(from_pretrained, options.model, format=format, group_size=options.group_size))
    for name in options.checkpoint:
        report(name, run(from_pretrained, name))
    return results


if __name__ == "__main__":
    main()
