"""Times generate() on a full-size model with random weights, with and without warpdecode.

Each result is printed as a line of JSON when it is ready; a table follows. docs/generate.md gives the method.
"""

import argparse
import contextlib
import gc
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import warpdecode
from end_to_end_model import CONFIGS, STOCK, accelerate, layer_errors, random_model, step_reads

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own settings
STOCK_TOKENS = 8  # its steps are alike, and slow
SETTLING_TOKENS = 3  # the prefill and the capture come before these
Row = dict[str, Any]


class Clock(transformers.generation.BaseStreamer):
    """When each token reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def step_ms(self) -> float:
        steady = self.times[SETTLING_TOKENS:]
        return 1e3 * (steady[-1] - steady[0]) / (len(steady) - 1)


def measure(run: Callable[[], Any], device: str) -> tuple[float, int | None]:
    """Wall-clock milliseconds, and the peak of allocated memory."""
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    run()
    if device == "cuda":
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start), torch.cuda.max_memory_allocated() if device == "cuda" else None


def prompt_of(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1, model.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids.to(model.device), "attention_mask": torch.ones_like(ids, device=model.device)}


def stock_figures(model: Any, prompt: dict[str, torch.Tensor], options: argparse.Namespace) -> Row:
    def generate(**settings: Any) -> None:
        model.generate(**prompt, max_new_tokens=STOCK_TOKENS, do_sample=False, **settings)

    clock, length = Clock(), prompt["input_ids"].shape[1] + options.tokens - 1
    generate()  # cuDNN plans attention anew for each length that it has not seen
    generate(streamer=clock)
    static = {"cache_implementation": "static", "max_cache_len": length, "disable_compile": True}
    _, peak = measure(lambda: generate(**static), options.device)
    del model._previous_max_cache_length  # or the next cache would be at least as long
    return {"step_ms": clock.step_ms(), "peak_bytes": peak}


def our_figures(model: Any, prompt: dict[str, torch.Tensor], options: argparse.Namespace) -> Row:
    def generate(tokens: int = options.tokens, **settings: Any) -> Any:
        return model.generate(**prompt, max_new_tokens=tokens, **{"do_sample": False} | settings)

    row: Row = {}
    clock = Clock()
    if options.repeats and prompt["input_ids"].shape == options.cases[0]:
        row["first_call_ms"], _ = measure(generate, options.device)
        row["call_ms"] = statistics.median(measure(generate, options.device)[0] for _ in range(options.repeats))
        generate(options.tokens // 2, streamer=(sampled := Clock()), **SAMPLING)
        row["sampled_step_ms"] = sampled.step_ms()
    outputs = []
    elapsed, peak = measure(
        lambda: outputs.append(generate(streamer=clock, return_dict_in_generate=True)), options.device
    )
    row = {"step_ms": clock.step_ms(), "call_ms": elapsed, "peak_bytes": peak} | row
    row |= step_reads(model, outputs[0], options.tokens)
    return row | {"floor_ms": row["bytes"] / options.rate / 1e9}


def prefill_figures(model: Any, options: argparse.Namespace) -> Row:
    prompt = prompt_of(model, 1, options.prefill)["input_ids"]
    runs = [measure(lambda: model(prompt, use_cache=False, logits_to_keep=1), options.device) for _ in range(6)]
    return {"ms": statistics.median(ms for ms, _ in runs[1:]), "peak_bytes": runs[-1][1]}


def format_rows(model: Any, format: str, options: argparse.Namespace) -> Iterator[Row]:
    figures = stock_figures if format == STOCK else our_figures
    for batch, context in options.cases:
        row = {"section": "decode", "batch": batch, "context": context}
        yield row | figures(model, prompt_of(model, batch, context), options)
    if options.prefill:
        yield {"section": "prefill", "tokens": options.prefill} | prefill_figures(model, options)
    if format in (STOCK, "bf16"):
        yield {"section": "error"} | layer_errors(model)


def all_rows(options: argparse.Namespace) -> Iterator[Row]:
    for format in options.formats:
        gc.collect()  # two copies of the weights do not fit
        model = random_model(options.model, options.device, **options.overrides)
        model.generation_config.prefill_chunk_size = options.chunk
        if format != STOCK:
            accelerate(model, format)
        for row in format_rows(model, format, options):
            yield {"model": options.model, "format": format} | row
        del model


def decode_table(rows: list[Row]) -> str:
    lines = ["| format | context | batch | ms a step | floor | experts a layer | tokens/s |", "|---" + "|--:" * 6 + "|"]
    for row in rows:
        if row["section"] == "decode":
            reads = f"{row['floor_ms']:.2f} | {row['distinct_experts']:.1f}" if "floor_ms" in row else " | "
            figures = f"{row['step_ms']:.2f} | {reads} | {1e3 * row['batch'] / row['step_ms']:.0f}"
            lines.append(f"| {row['format']} | {row['context']} | {row['batch']} | {figures} |")
    return "\n".join(lines)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    def cases(text: str) -> list[tuple[int, int]]:
        return [(int(batch), int(context)) for batch, context in (part.split("x") for part in text.split(","))]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", choices=CONFIGS, default="qwen3-30b", help="the sizes")
    add("--layers", type=int, help="fewer layers, for a smaller GPU")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU only checks this script")
    add("--cases", type=cases, default="1x128,8x128,32x128,1x4096", help="each is BATCHxPROMPT")
    formats = (STOCK, *warpdecode.format_names())
    add("--formats", nargs="+", choices=formats, default=[STOCK, "bf16", "bf16-packed", "fp8"], help="of the weights")
    add("--tokens", type=int, default=256, help="new tokens a call, at least 8")
    add("--repeats", type=int, default=3, help="plain calls of the first case, or 0")
    add("--prefill", type=int, default=2048, help="tokens of a prefill that is timed alone, or 0")
    add("--chunk", type=int, help="generate()'s prefill_chunk_size, for a prompt that does not fit at once")
    add("--rate", type=float, default=3.21, help="TB/s for the floor, as `warpdecode bench` prints it")
    add("--json", type=argparse.FileType("w"), help="also write the lines of JSON here")
    options = parser.parse_args(arguments)
    if options.tokens < STOCK_TOKENS:
        parser.error(f"--tokens must be at least {STOCK_TOKENS}")
    options.overrides = {"num_hidden_layers": options.layers} if options.layers else {}
    return options


def main(arguments: list[str] | None = None) -> list[Row]:
    options = parse_options(arguments)
    output = vars(options).pop("json")
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("end_to_end.py: there is no GPU; `--device cpu --model tiny` checks the script")
    setup = {"section": "setup", "weights": "random", "new_tokens": options.tokens, **options.overrides}
    setup |= {"torch": torch.__version__, "transformers": transformers.__version__}
    setup["device"] = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    rows, start = [], time.monotonic()
    with torch.no_grad(), output or contextlib.nullcontext():
        for row in itertools.chain([setup], all_rows(options)):
            rows.append(row | {"elapsed_s": round(time.monotonic() - start, 1)})
            for stream in filter(None, (sys.stdout, output)):
                print(json.dumps(rows[-1]), file=stream, flush=True)
    print(decode_table(rows))
    return rows


if __name__ == "__main__":
    main()
