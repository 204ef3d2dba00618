"""What the tests against real servers share."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[3]
PROBLEM = ROOT / "problems/cpu/swiglu"
WARPFORGE = Path(os.environ.get("WARPFORGE", ROOT / "build/warpforge")).resolve()


def output_of(*command: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def run_command(folder: Path, config: dict[str, Any]) -> list[object]:
    (folder / "config.json").write_text(json.dumps(config))
    return [WARPFORGE, "run", PROBLEM, "--out", folder / "run", "--config", folder / "config.json"]


def status(folder: Path) -> Any:
    return json.loads(output_of(WARPFORGE, "status", folder / "run", "--json"))


def decisions(folder: Path) -> str:
    return output_of(WARPFORGE, "status", folder / "run", "--decisions")


def wait_for(condition: Callable[[], Any], seconds: float = 300) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


@contextmanager
def background(log: Path, *command: object) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as file, subprocess.Popen([str(word) for word in command], stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.terminate()
