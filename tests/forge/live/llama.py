"""Real exchanges with llama.cpp's server on loopback, over both APIs. `make test-llama` fetches it and a model."""

import os
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from harness import background, decisions, output_of, run_command, status

KEY = "made-up-for-this-test"
CONTEXT = 2560
# Left to itself, a model this small repeats a line until it is cut off.
SHORT_CODE_BLOCK = r'root ::= "```cpp\n" [^`]{40,120} "\n```"'
APIS = ["openai", "anthropic"]


@pytest.fixture(scope="module")
def url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ["LLAMA_TEST_KEY"] = KEY
    server = [os.environ["LLAMA_SERVER"], "--model", os.environ["LLAMA_MODEL"], "--host", "127.0.0.1", "--port", port]
    options = ["--ctx-size", CONTEXT, "--parallel", 1, "--threads", 1, "--temp", 0, "--api-key", KEY]
    options += ["--grammar", SHORT_CODE_BLOCK]
    # No waiting for it: the worker must ride out the refusals and the 503s while the model loads.
    with background(tmp_path_factory.mktemp("llama") / "log", *server, *options):
        yield f"http://127.0.0.1:{port}"


def command(folder: Path, worker: dict[str, Any], **config: Any) -> list[object]:
    model = {"kind": "model", "model": "small", "api_key_env": "LLAMA_TEST_KEY", "attempts_per_turn": 2}
    settings = {"workers": [model | worker], "executor": {"device": "cpu"}, "planner": {"patience": 1}}
    return run_command(folder, settings | config)


def transcript(folder: Path) -> str:
    return "".join(path.read_text() for path in sorted((folder / "run/logs").iterdir()))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", APIS)
def test_a_reply_is_judged_and_its_verdict_goes_back(tmp_path: Path, url: str, api: str, stream: bool) -> None:
    output_of(*command(tmp_path, {"api": api, "url": url, "stream": stream, "max_tokens": 150}))
    print(transcript(tmp_path)[-700:], decisions(tmp_path))
    assert status(tmp_path)["attempts"] >= 1
    assert status(tmp_path)["tokens"] > 2000
    assert "==== to the model\nAttempt 1 on swiglu" in transcript(tmp_path)
    assert "fault" not in decisions(tmp_path)


@pytest.mark.parametrize("api", APIS)
def test_an_overflow_is_shortened_and_a_cut_reply_is_not_compiled(tmp_path: Path, url: str, api: str) -> None:
    (tmp_path / "guide.md").write_text("Unroll the loop. " * CONTEXT)
    worker = {"api": api, "url": url, "max_tokens": 4}
    with pytest.raises(subprocess.CalledProcessError):
        output_of(*command(tmp_path, worker, references={"all": ["guide.md"]}))
    assert "cut off at its token limit" in transcript(tmp_path)
    assert status(tmp_path)["attempts"] == 2
    assert status(tmp_path)["tracks"][0]["attempts"] == 0
    assert "cut off at its 4 max_tokens" in decisions(tmp_path)


@pytest.mark.parametrize("api", APIS)
def test_a_wrong_key_retires_the_worker(tmp_path: Path, url: str, api: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("LLAMA_TEST_KEY", "not-the-servers-key")
    with pytest.raises(subprocess.CalledProcessError):
        output_of(*command(tmp_path, {"api": api, "url": url}))
    assert "retired" in decisions(tmp_path)
    assert "answered 401" in decisions(tmp_path)
