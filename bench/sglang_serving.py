"""Times SGLang's server on loopback, with and without the plugin, on a full-size model with random weights.

Each result is printed as a line of JSON when it is ready; a table follows. docs/sglang.md gives the method.
"""

import argparse
import contextlib
import importlib.metadata
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from serving import Row, first_token_ms, step_ms, table
from serving_server import _save_config
from sglang_server import Server, launch

SERVERS: dict[str, list[str]] = {
    "stock": [],
    "tuned": [],
    "cutlass": ["--moe-runner-backend", "cutlass"],
    "deep_gemm": ["--moe-runner-backend", "deep_gemm"],
    "triton_kernel": ["--moe-runner-backend", "triton_kernel"],
    "plugin": [],
}


def borrow_tiles(folder: Path) -> None:
    """SGLang has tuned its Triton experts for this model in FP8 on an H200 alone. This card gets those tiles too."""
    shipped = importlib.metadata.distribution("sglang").locate_file("sglang/srt/layers/moe/moe_runner/triton_utils")
    card = torch.cuda.get_device_name().replace(" ", "_")
    shutil.copytree(Path(str(shipped), "configs"), folder / "configs", dirs_exist_ok=True)
    for tiles in list(folder.glob("configs/*/*=NVIDIA_H200[,.]*")):
        if not (copy := tiles.with_name(tiles.name.replace("NVIDIA_H200", card))).exists():
            shutil.copy(tiles, copy)


def start(name: str, model: str, flags: list[str]) -> contextlib.AbstractContextManager[Server]:
    variables = {"WARPDECODE_SGLANG": "1" if name == "plugin" else "0"}
    if name == "tuned":
        borrow_tiles(Path(model))
        variables["SGLANG_MOE_CONFIG_DIR"] = model
    return launch(model, [*SERVERS[name], *flags], **variables)


def rows_of(name: str, server: Server, options: argparse.Namespace) -> Iterator[Row]:
    line = (re.findall(r"warpdecode (?:runs|leaves).*", server.said()) or [""])[0]
    if (name == "plugin") != line.startswith("warpdecode runs"):
        raise RuntimeError(f"the server is meant to be {name}, and the plugin said {line!r}")
    yield {"section": "server", "server": name, "plugin": line}
    for batch in options.batches:
        yield {"section": "decode", "server": name, "size": batch, "ms": step_ms(server, batch, options)}
    ms = first_token_ms(server, options)
    yield {"section": "first token", "server": name, "size": options.long_prompt, "ms": ms}


def main(arguments: list[str] | None = None) -> list[Row]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=("fp8", "bf16"), default="fp8", help="of the checkpoint")
    parser.add_argument("--servers", choices=SERVERS, nargs="+", default=["stock", "tuned", "plugin"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32, 128])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--long-prompt", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("flags", nargs="*", help="after --, more flags for the server")
    parser.set_defaults(model="qwen3-30b")
    options = parser.parse_args(arguments)
    if min(*options.batches, options.prompt, options.long_prompt, options.tokens, options.repeats) < 1:
        parser.error("sizes must be positive")
    rows = []
    with tempfile.TemporaryDirectory() as model:
        _save_config(model, options)
        for name in options.servers:
            with start(name, model, options.flags) as server:
                server.wait()
                for row in rows_of(name, server, options):
                    print(json.dumps(row), flush=True)
                    rows.append(row)
    print(table(rows))
    return rows


if __name__ == "__main__":
    main()
