"""Times the library and other MoE kernels on one GPU: python -m peers"""

import argparse
import contextlib
import functools
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import triton

from report.results import Row, load
from report.table import tables
from warpdecode import abi

from . import monomoe_peer
from .cases import PUBLISHED, Case
from .contest import succeeded
from .fetch import Package
from .method import MAX_TOKENS, REPLAYS, SHAPES
from .precompile import ask_gpu, compile_sweeps
from .problem import Scope, suits
from .registry import LIBRARY, PEERS
from .schedule import time_all
from .sweep import Effort


def _list_of(choices: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return text.split(",")

    return parse


def _token_counts(text: str) -> tuple[int, ...]:
    if not all(word.isdecimal() and 1 <= int(word) <= MAX_TOKENS for word in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers from 1 to {MAX_TOKENS}")
    return tuple(int(word) for word in text.split(","))


def _rows(path: str) -> list[Row]:
    try:
        return list(load(Path(path))["rows"])
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m peers", description="Lists are comma-separated.")
    others = [name for name in PEERS if name != LIBRARY]
    for flag, choices, default in (
        ("--model", list(SHAPES), "qwen3-30b"),
        ("--format", list(PEERS[LIBRARY].formats), "bf16,fp8"),
        ("--routing", ["uniform", "skewed"], "uniform"),
        ("--peers", others, ",".join(others)),
    ):
        parser.add_argument(
            flag, type=_list_of(choices), default=default, help=f"{', '.join(choices)} (default: {default})"
        )
    parser.add_argument("--tokens", type=_token_counts, default="1,2,4,8,16,32,64", help="batch sizes")
    scopes = parser.add_mutually_exclusive_group()
    for flag, scope, added in (("--from-logits", Scope.TOP_K, "top-k"), ("--block", Scope.BLOCK, "the whole router")):
        about = f"include {added}, for the kernels that can"
        scopes.add_argument(flag, action="store_const", dest="scope", const=scope, default=Scope.EXPERTS, help=about)
    parser.add_argument(
        "--published",
        nargs="?",
        const="decode",
        choices=PUBLISHED,
        help="a set of the docs' models, formats and batches instead",
    )
    parser.add_argument("--quick", action="store_true", help="try only each peer's own choices, and earlier winners")
    parser.add_argument(
        "--finalists",
        type=_rows,
        default=[],
        metavar="FILE",
        help="time only the finalists of the sweeps in this earlier report",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows here, after each batch size")
    parser.add_argument("--compile-only", action="store_true", help="fill the compilers' caches, and time nothing")
    parser.add_argument("--arch", type=int, help="the architecture to compile for, such as 90 (default: the GPU's)")
    return parser


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    """Adds `effort`, `cases`, and `contests`: each peer with each case that it takes."""
    parser = _parser()
    options = parser.parse_args(arguments)
    options.effort = Effort(options.finalists, options.quick)
    batches = (options.tokens, tuple(options.routing), options.scope)
    asked = [Case(model, format, *batches) for model, format in itertools.product(options.model, options.format)]
    options.cases = PUBLISHED[options.published] if options.published else asked
    options.contests = [(peer, case) for case in options.cases for peer in options.peers if PEERS[peer].takes(case)]
    for case in options.cases:
        if not suits(case.shape, case.format):
            parser.error(f"{case.model} is not a whole number of {case.format} scale blocks, which the peers need")
    if not options.compile_only and not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU, and a torch built for CUDA")
    for package in _packages(options):
        if not package.folder.exists():
            parser.error(f"{package.folder} is missing; run `make peer-deps`")
    return options


def _packages(options: argparse.Namespace) -> list[Package]:
    return [package for peer, _ in options.contests for package in PEERS[peer].packages]


@functools.cache
def _gpu_name() -> str:
    return ask_gpu("name")


def _save(options: argparse.Namespace, rows: list[Row]) -> None:
    report = {
        "version": 1,
        "device": _gpu_name(),
        "warpdecode": abi.lib.wd_version().decode(),
        **{package.name: package.version for package in _packages(options)},
        "triton": triton.__version__,
        "torch": torch.__version__,
        "replays": REPLAYS,
        "quick": options.quick,
        "rows": rows,
    }
    partial = options.json.with_name(f"{options.json.name}.partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(options.json)


def compile_all(options: argparse.Namespace) -> None:
    print("compiling the peers' kernels", file=sys.stderr)
    start = time.monotonic()
    architecture = options.arch or int(ask_gpu("compute_cap").replace(".", ""))
    kernels = compile_sweeps(options.contests, options.effort, architecture)
    if any(peer == "monomoe" for peer, _ in options.contests):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):  # the timed run reports it
            monomoe_peer.build()
    print(f"they are ready after {time.monotonic() - start:.0f} s, {kernels} of them in Triton", file=sys.stderr)


def measure(options: argparse.Namespace) -> list[Row]:
    rows: list[Row] = []
    for found in time_all(options.cases, options.contests, options.effort):
        rows += found
        times = ", ".join(f"{row['kernel']} {row['microseconds']:.1f}" for row in found if "microseconds" in row)
        print(*(found[0][name] for name in ("model", "format", "routing", "tokens")), times, file=sys.stderr)
        if options.json:
            _save(options, rows)
    return rows


def main() -> int:
    options = parse()
    compile_all(options)
    if options.compile_only:
        return 0
    rows = measure(options)
    print(tables(rows))
    return 0 if succeeded(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
