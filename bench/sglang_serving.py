"""Times SGLang's server on loopback, with and without the plugin, on a full-size model with random weights.

Each result is printed as a line of JSON when it is ready; a table follows. docs/sglang.md gives the method.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Iterator

from serving import Row, first_token_ms, step_ms, table
from serving_server import _save_config
from sglang_server import launch

SERVERS = ("stock", "plugin")


def rows_of(name: str, model: str, options: argparse.Namespace) -> Iterator[Row]:
    with launch(model, options.flags, WARPDECODE_SGLANG=str(int(name != "stock"))) as server:
        server.wait()
        line = (re.findall(r"warpdecode (?:runs|leaves).*", server.said()) or [""])[0]
        if (name != "stock") != line.startswith("warpdecode runs"):
            raise RuntimeError(f"the server is meant to be {name}, and the plugin said {line!r}")
        yield {"section": "server", "server": name, "plugin": line}
        for batch in options.batches:
            yield {"section": "decode", "server": name, "size": batch, "ms": step_ms(server, batch, options)}
        ms = first_token_ms(server, options)
        yield {"section": "first token", "server": name, "size": options.long_prompt, "ms": ms}


def main(arguments: list[str] | None = None) -> list[Row]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=("fp8", "bf16"), default="fp8", help="of the checkpoint")
    parser.add_argument("--servers", choices=SERVERS, nargs="+", default=SERVERS)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32, 128])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--long-prompt", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("flags", nargs="*", help="after --, more flags for the server")
    parser.set_defaults(model="qwen3-30b")
    options = parser.parse_args(arguments)
    if min(*options.batches, options.prompt, options.long_prompt, options.tokens, options.repeats) < 1:
        parser.error("sizes must be positive")
    rows = []
    with tempfile.TemporaryDirectory() as model:
        _save_config(model, options)
        for name in options.servers:
            for row in rows_of(name, model, options):
                print(json.dumps(row), flush=True)
                rows.append(row)
    print(table(rows))
    return rows


if __name__ == "__main__":
    main()
