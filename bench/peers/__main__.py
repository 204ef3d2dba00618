"""Times the library and other MoE kernels on one GPU: python -m peers"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import triton

from report.table import tables
from warpdecode import abi

from .contest import Row, contest, succeeded
from .fetch import VLLM, VLLM_VERSION
from .precompile import gpu_architecture, precompile
from .problem import SHAPES, Layers, Workload, suits
from .registry import LIBRARY, PEERS
from .timing import REPLAYS, settle

_MAX_TOKENS = 16384


def _list_of(choices: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return text.split(",")

    return parse


def _token_counts(text: str) -> list[int]:
    if not all(word.isdecimal() and 1 <= int(word) <= _MAX_TOKENS for word in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers from 1 to {_MAX_TOKENS}")
    return [int(word) for word in text.split(",")]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m peers", description="Lists are comma-separated.")
    others = [name for name in PEERS if name != LIBRARY]
    for flag, choices, default in (
        ("--model", list(SHAPES), "qwen3-30b"),
        ("--format", list(PEERS[LIBRARY].formats), "bf16,fp8"),
        ("--routing", ["uniform", "skewed"], "uniform"),
        ("--peers", others, "vllm,triton_kernels"),
    ):
        parser.add_argument(
            flag, type=_list_of(choices), default=default, help=f"{', '.join(choices)} (default: {default})"
        )
    parser.add_argument("--tokens", type=_token_counts, default="1,2,4,8,16,32,64", help="batch sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows here, after each batch size")
    parser.add_argument("--compile-only", action="store_true", help="fill Triton's cache, without using the GPU")
    parser.add_argument("--arch", type=int, help="the architecture to compile for, such as 90 (default: the GPU's)")
    options = parser.parse_args()
    if not VLLM.exists():
        parser.error(f"{VLLM} is missing; run `make peer-deps`")
    if not options.compile_only and not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU, and a torch built for CUDA")
    for model, format in itertools.product(options.model, options.format):
        if not suits(SHAPES[model], format):
            parser.error(f"{model} is not a whole number of {format} scale blocks, which the peers need")
    return options


def _save(path: Path, rows: list[Row]) -> None:
    report = {
        "version": 1,
        "warpdecode": abi.lib.wd_version().decode(),
        "device": torch.cuda.get_device_name(),
        "vllm": VLLM_VERSION,
        "triton": triton.__version__,
        "torch": torch.__version__,
        "replays": REPLAYS,
        "rows": rows,
    }
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)


def _time_layer(options: argparse.Namespace, model: str, format: str, rows: list[Row]) -> None:
    device = torch.device("cuda")
    layers = Layers(SHAPES[model], format, device, torch.cuda.get_device_properties(device).L2_cache_size)
    settle()
    peers = [peer for peer in (LIBRARY, *options.peers) if format in PEERS[peer].formats]
    for routing, tokens in itertools.product(options.routing, options.tokens):
        found = contest(peers, Workload(layers, tokens, routing))
        rows += [{"model": model, "routing": routing, **row} for row in found]
        times = ", ".join(f"{row['kernel']} {row['microseconds']:.1f}" for row in found if "microseconds" in row)
        print(f"{model} {format} {routing} {tokens}: {times}", file=sys.stderr)
        if options.json:
            _save(options.json, rows)


def main() -> int:
    options, start = _options(), time.monotonic()
    cases = list(itertools.product(options.model, options.format))
    swept = [peer for peer in options.peers if PEERS[peer].swept]
    to_compile = [
        (peer, SHAPES[model], format) for model, format in cases for peer in swept if format in PEERS[peer].formats
    ]
    print("compiling the peers' kernels", file=sys.stderr)
    kernels = precompile(to_compile, options.tokens, options.arch or gpu_architecture())
    print(f"{kernels} kernels are ready after {time.monotonic() - start:.0f} s", file=sys.stderr)
    if options.compile_only:
        return 0

    rows: list[Row] = []
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        for model, format in cases:
            _time_layer(options, model, format, rows)
            torch.cuda.empty_cache()
    print(tables(rows))
    return 0 if succeeded(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
