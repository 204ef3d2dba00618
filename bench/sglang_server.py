"""Starts SGLang's server on loopback, on a model with random weights, and talks to it."""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import serving_server
from serving_server import HOST, running


class Server(serving_server.Server):
    def generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> list[dict[str, Any]]:
        """What the server reports about each prompt."""
        rule = {"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens}
        with self._post("/generate", {"input_ids": prompts, "sampling_params": rule, **options}) as response:
            reports = [answer["meta_info"] for answer in json.load(response)]
        if (made := sum(report["completion_tokens"] for report in reports)) != tokens * len(prompts):
            raise RuntimeError(f"the server made {made} tokens, not {tokens * len(prompts)}")
        return reports

    def complete(self, prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        self.generate(prompts, tokens)
        return time.perf_counter() - start


def _declare_hooks(folder: Path) -> None:
    """SGLang's workers find code only through entry points, which any folder on the path may declare."""
    (info := folder / "bench_hooks-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: bench_hooks\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nbench_hooks = sglang_hooks:register\n")


@contextlib.contextmanager
def launch(model: str, flags: Sequence[str], **variables: str) -> Iterator[Server]:
    """`model` is a folder with a config. Call the server's `wait` before any request."""
    with tempfile.TemporaryDirectory() as folder:
        _declare_hooks(Path(folder))
        paths = filter(None, [os.getenv("PYTHONPATH"), folder, str(Path(__file__).parent)])
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, "--load-format", "dummy"]
        command += ["--skip-tokenizer-init", *flags]
        environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths), "SGLANG_HOST_IP": HOST}
        vocabulary = json.loads(Path(model, "config.json").read_text())["vocab_size"]
        with running(Server, command, environment, vocabulary) as server:
            yield server
