"""Decode tokens a second of Qwen3-30B-A3B in transformers, with and without warpdecode. The weights are random.

Each result is printed as a line of JSON when it is ready; a table follows. docs/python.md gives the method.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import json
import math
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch._inductor import config as inductor_config

import warpdecode
from end_to_end_model import (
    CONFIGS,
    HOOK,
    STOCK_BACKENDS,
    Decoder,
    attention_half,
    compiled,
    moe_half,
    random_model,
    use_backend,
    with_backend,
    without_moe_half,
)

NO_MOE = "none"
IN_PLACE = (*STOCK_BACKENDS, HOOK, "bf16")
SECTIONS = ("decode", "prefill", "crossover")
Row = dict[str, Any]

# Each of inductor's compile workers would open a CUDA context, and the largest row has no memory to spare.
inductor_config.compile_threads = 1


def milliseconds(run: Callable[[], Any], device: str, repeats: int) -> list[float]:
    """Wall-clock times of single runs, after two to warm up."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = []
    for _ in range(repeats + 2):
        synchronize()
        start = time.perf_counter()
        run()
        synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return times[2:]


def graphed(run: Callable[[], Any], device: str) -> Callable[[], Any]:
    run()
    if device != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


@functools.cache
def compiled_attention(_batch: int, _context: int) -> Callable[..., Any]:
    return compiled(attention_half)


@functools.cache
def compiled_moe(backend: str, _batch: int) -> Callable[..., Any]:
    return compiled(without_moe_half if backend == NO_MOE else moe_half)


def distinct_experts(model: Any, decoder: Decoder) -> float:
    """The mean number of experts that a layer reads in a step, which decides its bytes."""
    counts = []
    hooks = [
        layer.mlp.gate.register_forward_hook(lambda _module, _input, output: counts.append(len(output[2].unique())))
        for layer in model.model.layers
    ]
    decoder.step(model, attention_half, moe_half)
    for hook in hooks:
        hook.remove()
    return statistics.mean(counts)


def decode_figures(model: Any, decoder: Decoder, backend: str, options: argparse.Namespace) -> Row:
    batch, _, _, context = decoder.mask.shape
    halves = compiled_attention(batch, context), compiled_moe(backend, batch)
    step = graphed(functools.partial(decoder.step, model, *halves), options.device)
    decoder.tokens.copy_(decoder.first_tokens)
    times = milliseconds(step, options.device, options.steps)
    row = {"ms": statistics.median(times), "ms_min": min(times), "ms_max": max(times)}
    if (context, batch) == (options.contexts[0], options.batches[0]):
        eager_step = functools.partial(decoder.step, model, attention_half, moe_half)
        row["eager_ms"] = statistics.median(milliseconds(eager_step, options.device, 5))
    if backend == "bf16":
        row["distinct_experts"] = distinct_experts(model, decoder)
    return row


def decode_rows(models: dict[str, Any], options: argparse.Namespace) -> Iterator[Row]:
    for context, batch in itertools.product(options.contexts, options.batches):
        decoder = Decoder(next(iter(models.values())), batch, context)
        for backend, model in models.items():
            row = {"section": "decode", "backend": backend, "context": context, "batch": batch}
            try:
                row |= decode_figures(model, decoder, backend, options)
            except RuntimeError as error:  # such as running out of memory; the other rows still count
                traceback.print_exc()
                row["error"] = str(error)[:100]
            yield row
        del decoder


def prefill_rows(models: dict[str, Any], options: argparse.Namespace) -> Iterator[Row]:
    """Eager, as generate() runs it. The back ends take turns, so that a drift of the clocks hits them alike."""
    prompt = torch.randint(CONFIGS[options.model]["vocab_size"], (1, options.prefill), device=options.device)
    times: dict[str, list[float]] = {name: [] for name in models if name not in (NO_MOE, "batched_mm")}
    peaks = {}
    for _, backend in itertools.product(range(2), times):
        run = functools.partial(models[backend], prompt, use_cache=False, logits_to_keep=1)
        if options.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        times[backend] += milliseconds(run, options.device, 3)
        peaks[backend] = torch.cuda.max_memory_allocated() if options.device == "cuda" else None
    for backend, found in times.items():
        row = {"section": "prefill", "backend": backend, "tokens": options.prefill}
        yield row | {"ms": statistics.median(found), "peak_bytes": peaks[backend]}


def crossover_rows(model: Any, options: argparse.Namespace) -> Iterator[Row]:
    """One layer's experts, eager: the library against the grouped GEMM that takes over from it."""
    block = model.model.layers[0].mlp
    gate, up = block.experts.gate_up_proj.chunk(2, 1)
    plain = warpdecode.Experts(gate, up, block.experts.down_proj)
    for format in ("bf16", *options.formats):
        layer = plain if format == "bf16" else plain.quantized(format)
        ways = {"library": layer.with_kernel("tile")}
        ways["grouped"] = block.experts if format == "bf16" else layer.with_kernel("grouped")
        for tokens in options.crossover:
            x = torch.randn(tokens, model.config.hidden_size, dtype=torch.bfloat16, device=options.device)
            _, weights, ids = block.gate(x)
            row: Row = {"section": "crossover", "backend": format, "tokens": tokens}
            for way, experts in ways.items():
                run = functools.partial(experts, x, ids, weights)
                row[f"{way}_ms"] = statistics.median(milliseconds(run, options.device, 5))
            yield row


def model_rows(models: dict[str, Any], options: argparse.Namespace) -> Iterator[Row]:
    if "prefill" in options.sections:
        yield from prefill_rows(models, options)
    if "decode" in options.sections:
        yield from decode_rows(models, options)


def all_rows(options: argparse.Namespace) -> Iterator[Row]:
    model = random_model(options.model, options.device, **options.overrides)
    yield from model_rows({NO_MOE: model} | {name: with_backend(model, name) for name in options.in_place}, options)
    if "crossover" in options.sections:
        yield from crossover_rows(model, options)
    for format in options.formats:
        del model  # two copies of the weights do not fit
        gc.collect()
        model = random_model(options.model, options.device, **options.overrides)
        use_backend(model, format)
        yield from model_rows({format: model}, options)


@torch.no_grad()
def fill_compile_cache(options: argparse.Namespace, backend: str, batch: int) -> None:
    """In a process of its own, on one layer. The timed process finds the kernels compiled, and tunes them alone."""
    inductor_config.autotune_local_cache = False
    model = random_model(options.model, options.device, num_hidden_layers=1, vocab_size=128)
    if backend != NO_MOE:
        use_backend(model, backend)
    for context in options.contexts if backend == NO_MOE else options.contexts[:1]:
        attention = compiled_attention(batch, context) if backend == NO_MOE else attention_half
        Decoder(model, batch, context).step(model, attention, compiled_moe(backend, batch))


def compile_in_parallel(options: argparse.Namespace) -> None:
    jobs = itertools.product([options], (NO_MOE, *options.in_place, *options.formats), options.batches)
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        pool.starmap(fill_compile_cache, jobs, chunksize=1)


def decode_table(rows: list[Row]) -> str:
    lines = ["| context | batch | back end | ms a step | tokens/s | x best stock | MoE share |", "|--:" * 7 + "|"]
    decodes = [row for row in rows if row["section"] == "decode"]
    steps = {(row["context"], row["batch"], row["backend"]): row.get("ms", math.inf) for row in decodes}
    for (context, batch, backend), ms in sorted(steps.items(), key=lambda item: item[0][:2]):
        stock = min(steps.get((context, batch, name), math.inf) for name in STOCK_BACKENDS)
        share = 1 - steps[context, batch, NO_MOE] / ms
        figures = f"{ms:.2f} | {1e3 * batch / ms:.0f} | {stock / ms:.2f} | {share:.0%}"
        lines.append(f"| {context} | {batch} | {backend} | {'failed' if ms == math.inf else figures} |")
    return "\n".join(lines)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", choices=CONFIGS, default="qwen3-30b", help="the sizes")
    add("--layers", type=int, help="fewer layers, for a smaller GPU")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU only checks this script")
    add("--batches", type=numbers, default="1,8,32", help="sequences a step")
    add("--contexts", type=numbers, default="128,4096", help="cached tokens a sequence")
    add("--in-place", nargs="+", choices=IN_PLACE, default=IN_PLACE, help="the back ends that read the BF16 weights")
    add(
        "--formats",
        nargs="*",
        choices=warpdecode.format_names()[1:],
        default=["bf16-packed", "fp8", "nvfp4", "mxfp4", "int4"],
    )
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="what to measure")
    add("--steps", type=int, default=20, help="timed decode steps a row")
    add("--prefill", type=int, default=2048, help="prompt tokens")
    add("--crossover", type=numbers, default="32,64,96,128,192,256,384,512,768,1024,2048", help="token counts")
    add("--jobs", type=int, default=0, help="processes that compile ahead of the timing")
    add("--json", type=argparse.FileType("w"), help="also write the lines of JSON here")
    options = parser.parse_args(arguments)
    if not set(options.in_place) & set(STOCK_BACKENDS):
        parser.error(f"--in-place needs one of {' and '.join(STOCK_BACKENDS)} to compare with")
    options.overrides = {"num_hidden_layers": options.layers} if options.layers else {}
    return options


def main(arguments: list[str] | None = None) -> list[Row]:
    options = parse_options(arguments)
    output = vars(options).pop("json")
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("end_to_end.py: there is no GPU; `--device cpu --model tiny` checks the script")
    if options.jobs:
        compile_in_parallel(options)
    setup = {"section": "setup", "weights": "random", "model": options.model, **options.overrides}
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
    sys.exit(any("error" in row for row in main()))
