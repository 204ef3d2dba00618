"""Starts SGLang's server on loopback, on a model with random weights, and talks to it."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import serving_server
from serving_server import HOST, PATIENCE_SECONDS, _free_port


class Server(serving_server.Server):
    log: Path

    def generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> list[dict[str, Any]]:
        """What the server reports about each prompt."""
        rule = {"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens}
        body = json.dumps({"input_ids": prompts, "sampling_params": rule, **options})
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("POST", "/generate", body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != HTTPStatus.OK:
                    raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")
                reports = [answer["meta_info"] for answer in json.load(response)]
        if (made := sum(report["completion_tokens"] for report in reports)) != tokens * len(prompts):
            raise RuntimeError(f"the server made {made} tokens, not {tokens * len(prompts)}")
        return reports

    def complete(self, prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        self.generate(prompts, tokens)
        return time.perf_counter() - start

    def said(self) -> str:
        return self.log.read_text(errors="replace")

    def wait(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("SGLang's server did not start")
            time.sleep(0.2)


def _declare_hooks(folder: Path) -> None:
    """SGLang's workers find code only through entry points, which any folder on the path may declare."""
    (info := folder / "bench_hooks-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: bench_hooks\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nbench_hooks = sglang_hooks:register\n")


@contextlib.contextmanager
def launch(model: str, flags: Sequence[str], **variables: str) -> Iterator[Server]:
    """`model` is a folder with a config. Call the server's `wait` before any request."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "server.log")).open("wb") as output:
        _declare_hooks(Path(folder))
        paths, port = filter(None, [os.getenv("PYTHONPATH"), folder, str(Path(__file__).parent)]), _free_port()
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, "--load-format", "dummy"]
        command += ["--skip-tokenizer-init", "--host", HOST, "--port", str(port), *flags]
        environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths), "SGLANG_HOST_IP": HOST}
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
        server = Server(process, port, json.loads(Path(model, "config.json").read_text())["vocab_size"])
        server.log = log
        try:
            yield server
        except Exception:
            print(*server.said().splitlines()[-60:], sep="\n", file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.wait()
