"""Times `vllm serve` on loopback, with and without the plugin, on a full-size model with random weights.

Each result is printed as a line of JSON when it is ready; a table follows. docs/vllm.md gives the method.
"""

import argparse
import contextlib
import importlib.metadata
import json
import random
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from end_to_end_model import CONFIGS
from serving_server import QUANTIZATIONS, SERVERS, Server, serve

SETTLING_TOKENS = 8
NOISY_BATCH = 8  # up to here a call is short enough for the server's jitter to show
LARGE_REPEATS = 3  # beyond it, enough to outvote a call in which vLLM compiles a kernel
Row = dict[str, Any]


def step_ms(server: Server, batch: int, options: argparse.Namespace) -> float:
    """Two calls differ only in their steps of decode, so the prefill and the request's own cost cancel."""

    def seconds(tokens: int) -> float:
        return server.complete([server.prompt(options.prompt) for _ in range(batch)], tokens)

    seconds(SETTLING_TOKENS)
    repeats = options.repeats if batch <= NOISY_BATCH else min(options.repeats, LARGE_REPEATS)
    gaps = [seconds(SETTLING_TOKENS + options.tokens) - seconds(SETTLING_TOKENS) for _ in range(repeats)]
    return 1e3 * statistics.median(gaps) / options.tokens


def first_token_ms(server: Server, options: argparse.Namespace) -> float:
    times = [server.complete([server.prompt(options.long_prompt)], 1) for _ in range(1 + options.repeats)]
    return 1e3 * statistics.median(times[1:])


def soak(server: Server, options: argparse.Namespace) -> Row:
    """Clients send prompts and answers of mixed lengths, and drop one request in five. An error ends the run."""
    stop = threading.Event()

    def client(seed: int) -> list[bool]:
        source, cancelled = random.Random(seed), []
        while not stop.is_set():
            prompt = server.prompt(round(options.long_prompt ** source.random()))
            tokens = source.randint(2, options.tokens)
            cancelled.append(source.random() < 0.2)
            server.cancel(prompt, tokens) if cancelled[-1] else server.complete([prompt], tokens)
        return cancelled

    with ThreadPoolExecutor(options.clients) as pool:
        clients, memory = [pool.submit(client, seed) for seed in range(options.clients)], []
        try:
            for _ in range(5):
                time.sleep(options.soak / 5)
                memory.append(server.memory_mib())
        finally:
            stop.set()
    requests = [cancelled for future in clients for cancelled in future.result()]
    return {"requests": len(requests), "cancelled": sum(requests), "memory_mib": memory}


def all_rows(options: argparse.Namespace) -> Iterator[Row]:
    for name in options.servers:
        with serve(name, options) as server:
            yield {"section": "server", "server": name, "plugin": server.plugin_line}
            for batch in options.batches:
                yield {"section": "decode", "server": name, "size": batch, "ms": step_ms(server, batch, options)}
            ms = first_token_ms(server, options)
            yield {"section": "first token", "server": name, "size": options.long_prompt, "ms": ms}
            if options.soak and name != "stock":
                yield {"section": "soak", "server": name, **soak(server, options)}


def table(rows: list[Row]) -> str:
    timed = [row for row in rows if "ms" in row]
    stock = {(row["section"], row["size"]): row["ms"] for row in timed if row["server"] == "stock"}
    lines = ["| server | what | batch, or prompt | ms | over stock |", "|---|---|--:|--:|--:|"]
    for row in timed:
        theirs = stock.get((row["section"], row["size"]))
        gain = "" if theirs is None else f"{theirs / row['ms']:.2f}x"
        lines.append(f"| {row['server']} | {row['section']} | {row['size']} | {row['ms']:.2f} | {gain} |")
    return "\n".join(lines)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=CONFIGS, default="qwen3-30b")
    parser.add_argument("--format", choices=QUANTIZATIONS, default="bf16", help="of the checkpoint")
    parser.add_argument("--servers", choices=SERVERS, nargs="+", default=["stock", "steps"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32, 64, 72, 128, 256])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--long-prompt", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--soak", type=float, default=0, metavar="SECONDS", help="then hold a mixed load this long")
    parser.add_argument("--clients", type=int, default=64, help="of that load")
    parser.add_argument("--json", type=argparse.FileType("w"), help="also write the lines here")
    parser.add_argument("flags", nargs="*", help="after --, more flags for vllm serve")
    options = parser.parse_args(arguments)
    if "packed" in options.servers and options.format != "bf16":
        parser.error("only a BF16 checkpoint can be packed")
    if min(*options.batches, options.prompt, options.long_prompt, options.tokens - 1, options.repeats) < 1:
        parser.error("sizes must be positive, and --tokens at least 2")
    return options


def main(arguments: list[str] | None = None) -> list[Row]:
    options = parse_options(arguments)
    output = vars(options).pop("json")
    rows = [{"section": "setup", "vllm": importlib.metadata.version("vllm"), **vars(options)}]
    with output or contextlib.nullcontext():
        for row in all_rows(options):
            for stream in filter(None, (sys.stdout, output)):
                print(json.dumps(rows[0] | row), file=stream, flush=True)
            rows.append(row)
    print(table(rows))
    return rows


if __name__ == "__main__":
    main()
