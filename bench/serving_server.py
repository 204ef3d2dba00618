"""Starts `vllm serve` on loopback for bench/serving.py, and talks to it."""

import argparse
import contextlib
import http.client
import importlib.metadata
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from end_to_end_model import CONFIGS

HOST = "127.0.0.1"
PATIENCE_SECONDS = 1800  # a cold start compiles the model

# The plugin's settings. Stock does not load it at all.
SERVERS: dict[str, dict[str, str]] = {
    "stock": {},
    "steps": {},
    "blocks": {"warpdecode": "blocks"},
    "packed": {"warpdecode_format": "bf16-packed"},
}
# As in Qwen's and OpenAI's own releases.
QUANTIZATIONS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
}


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, vocabulary: int, log: Path) -> None:
        self.process, self.port, self.vocabulary, self.log = process, port, vocabulary, log
        self.plugin_line: str | None = None
        self._random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        """A new one each time, so that the prefix cache does not have it."""
        return self._random.choices(range(self.vocabulary), k=length)

    @contextlib.contextmanager
    def _post(self, path: str, request: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("POST", path, json.dumps(request), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != HTTPStatus.OK:
                    raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")
                yield response

    def _ask(self, **request: Any) -> contextlib.AbstractContextManager[http.client.HTTPResponse]:
        rule = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self._post("/v1/completions", rule | request)

    def complete(self, prompts: list[list[int]], tokens: int) -> float:
        """Returns the seconds that it took."""
        start = time.perf_counter()
        with self._ask(prompt=prompts, max_tokens=tokens) as response:
            made = json.load(response)["usage"]["completion_tokens"]
        if made != tokens * len(prompts):
            raise RuntimeError(f"the server made {made} tokens, not {tokens * len(prompts)}")
        return time.perf_counter() - start

    def cancel(self, prompt: list[int], tokens: int) -> None:
        with self._ask(prompt=prompt, max_tokens=tokens, stream=True) as response:
            response.readline()

    def memory_mib(self) -> dict[str, int]:
        parent = psutil.Process(self.process.pid)
        used = {"host": sum(one.memory_info().rss for one in (parent, *parent.children(recursive=True)))}
        if torch.cuda.is_available():
            used["gpu"] = torch.cuda.device_memory_used()
        return {name: size >> 20 for name, size in used.items()}

    def is_ready(self) -> bool:
        with (
            contextlib.suppress(OSError),
            contextlib.closing(http.client.HTTPConnection(HOST, self.port)) as connection,
        ):
            connection.request("GET", "/health")
            return connection.getresponse().status == HTTPStatus.OK
        return False

    def wait(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("the server did not start")
            time.sleep(0.2)

    def said(self) -> str:
        return self.log.read_text(errors="replace")


Kind = TypeVar("Kind", bound=Server)


def _save_config(folder: str, options: argparse.Namespace) -> Any:
    config = transformers.AutoConfig.for_model(**CONFIGS[options.model], dtype="bfloat16")
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    if quantization := QUANTIZATIONS[options.format]:
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(config.num_hidden_layers)]
        config.quantization_config = quantization | {"modules_to_not_convert": ["lm_head", *routers]}
    config.save_pretrained(folder)
    return config


def _environment(name: str) -> dict[str, str]:
    paths = filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent)])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST}
    if name == "stock":
        plugins = importlib.metadata.entry_points(group="vllm.general_plugins").names
        environment["VLLM_PLUGINS"] = ",".join(plugins - {"warpdecode"})
    return environment


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(kind: type[Kind], command: list[str], environment: dict[str, str], vocabulary: int) -> Iterator[Kind]:
    """Runs the command on a free port, and shows the end of its log after any error."""
    with tempfile.NamedTemporaryFile() as log:
        port = _free_port()
        command = [*command, "--host", HOST, "--port", str(port)]
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        server = kind(process, port, vocabulary, Path(log.name))
        try:
            yield server
        except Exception:
            print(*server.said().splitlines()[-60:], sep="\n", file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.wait()


@contextlib.contextmanager
def serve(name: str, options: argparse.Namespace) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        config = _save_config(folder, options)
        longest = max(options.prompt, options.long_prompt) + 2 * options.tokens + 8
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--skip-tokenizer-init"]
        command += ["--max-model-len", str(longest)]
        command += ["--load-format", "trained_scale", "--worker-extension-cls", "serving_weights.Extension"]
        command += ["--additional-config", json.dumps(SERVERS[name]), *options.flags]
        with running(Server, command, _environment(name), config.vocab_size) as server:
            server.wait()
            said = re.search(r"warpdecode (runs|leaves|is off).*", server.said())
            server.plugin_line = said[0] if said else None
            if (name != "stock") != ("runs" in (server.plugin_line or "")):
                raise RuntimeError(f"the server is meant to be {name}, and the plugin said {server.plugin_line!r}")
            yield server
