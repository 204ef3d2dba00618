"""Times generate() on the CPU for a trained BF16 model, stock and in each format. docs/cpu.md gives the method."""

import argparse
import gc
import statistics
import time
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

import warpdecode
from end_to_end import STOCK_TOKENS, Clock
from end_to_end_model import STOCK


class Times(NamedTuple):
    first_token_ms: float
    step_ms: float


def load(name: str, format: str, quantize_dense: bool) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if format != STOCK:
        report = warpdecode.accelerate(model, format, dense_format=format if quantize_dense else None)
        if any(entry.replaced == "nothing" for entry in report.entries):
            raise RuntimeError(str(report))
    return model


def time_call(model: Any, prompt: torch.Tensor, tokens: int) -> Times:
    clock, start = Clock(), time.perf_counter()
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **settings)
    return Times(1e3 * (clock.times[1] - start), clock.step_ms())  # a streamer gets the prompt first


def median_times(model: Any, prompt: torch.Tensor, options: argparse.Namespace) -> Times:
    calls = [time_call(model, prompt, options.tokens) for _ in range(options.repeats)]
    return Times(*map(statistics.median, zip(*calls, strict=True)))


def main(arguments: list[str] | None = None) -> dict[tuple[str, int], Times]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    formats = (STOCK, *warpdecode.format_names())
    add("model", help="a folder or Hub name")
    add("--formats", nargs="+", choices=formats, default=formats, help="of the experts")
    add("--dense", action="store_true", help="put the dense layers in that format too")
    add("--prompts", nargs="+", type=int, default=[64, 512], help="their lengths, in tokens")
    add("--tokens", type=int, default=32, help=f"new tokens a call, at least {STOCK_TOKENS}")
    add("--repeats", type=int, default=3, help="calls of each prompt")
    options = parser.parse_args(arguments)
    text = transformers.AutoTokenizer.from_pretrained(options.model)(topics["execmodel"], return_tensors="pt").input_ids
    if options.tokens < STOCK_TOKENS or options.repeats < 1:
        parser.error(f"--tokens must be at least {STOCK_TOKENS}, and --repeats at least 1")
    if not all(1 <= length <= text.shape[1] for length in options.prompts):
        parser.error(f"--prompts must be from 1 to {text.shape[1]}, the length of the text")
    rows = {}
    print("| format | prompt | ms to the first token | ms a step |\n|---|--:|--:|--:|")
    for format in options.formats:
        gc.collect()
        model = load(options.model, format, options.dense)
        time_call(model, text[:, : min(options.prompts)], STOCK_TOKENS)  # brings the weights in from the file
        for length in options.prompts:
            rows[format, length] = times = median_times(model, text[:, :length], options)
            print(f"| {format} | {length} | {times.first_token_ms:.0f} | {times.step_ms:.1f} |", flush=True)
        del model
    return rows


if __name__ == "__main__":
    main()
