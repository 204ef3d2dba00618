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
from typing import Any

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
    def __init__(self, process: subprocess.Popen[bytes], port: int, vocabulary: int) -> None:
        self.process, self.port, self.vocabulary = process, port, vocabulary
        self.plugin_line: str | None = None
        self._random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        """A new one each time, so that the prefix cache does not have it."""
        return self._random.choices(range(self.vocabulary), k=length)

    @contextlib.contextmanager
    def _post(self, **request: Any) -> Iterator[http.client.HTTPResponse]:
        body = json.dumps({"temperature": 0, "ignore_eos": True, "return_token_ids": True, **request})
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != HTTPStatus.OK:
                    raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")
                yield response

    def complete(self, prompts: list[list[int]], tokens: int) -> float:
        """Returns the seconds that it took."""
        start = time.perf_counter()
        with self._post(prompt=prompts, max_tokens=tokens) as response:
            made = json.load(response)["usage"]["completion_tokens"]
        if made != tokens * len(prompts):
            raise RuntimeError(f"the server made {made} tokens, not {tokens * len(prompts)}")
        return time.perf_counter() - start

    def cancel(self, prompt: list[int], tokens: int) -> None:
        with self._post(prompt=prompt, max_tokens=tokens, stream=True) as response:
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
def serve(name: str, options: argparse.Namespace) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "server.log")).open("wb") as output:
        config, port = _save_config(folder, options), _free_port()
        longest = max(options.prompt, options.long_prompt) + 2 * options.tokens + 8
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--skip-tokenizer-init"]
        command += ["--host", HOST, "--port", str(port), "--max-model-len", str(longest)]
        command += ["--load-format", "trained_scale", "--worker-extension-cls", "serving_weights.Extension"]
        command += ["--additional-config", json.dumps(SERVERS[name]), *options.flags]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=_environment(name))
        server, deadline = Server(process, port, config.vocab_size), time.monotonic() + PATIENCE_SECONDS
        try:
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("vllm serve did not start")
                time.sleep(0.2)
            said = re.search(r"warpdecode (runs|leaves|is off).*", log.read_text(errors="replace"))
            server.plugin_line = said[0] if said else None
            if (name != "stock") != ("runs" in (server.plugin_line or "")):
                raise RuntimeError(f"the server is meant to be {name}, and the plugin said {server.plugin_line!r}")
            yield server
        except Exception:
            print(*log.read_text(errors="replace").splitlines()[-60:], sep="\n", file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.wait()
