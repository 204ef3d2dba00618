"""Reads a run's winners, through `warpforge build`."""

import atexit
import dataclasses
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from . import _command

Json = dict[str, Any]
Folder = str | os.PathLike[str]


@dataclasses.dataclass
class Files:
    """Of one winner."""

    folder: Path
    name: str
    origin: Path  # the problem's folder
    definition: Json
    rules: Json
    solution: Json
    traces: list[Json]


def _read(folder: Path) -> Files:
    def text(name: str) -> str:
        return os.fsdecode((folder / name).read_bytes())

    def parsed(name: str) -> Json:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

    traces = [json.loads(line) for line in (folder / "traces.jsonl").read_bytes().splitlines()]
    documents = [parsed(name) for name in ("definition.json", "warpforge.json", "solution.json")]
    return Files(folder, text("name.txt"), Path(text("origin.txt")), documents[0], documents[1], documents[2], traces)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)


def winners(run: Folder, *options: str) -> list[Files]:
    """The files stay until Python ends, since Triton and torch.compile read a source when it is first called."""
    out = Path(tempfile.mkdtemp(prefix="warpforge-"))
    atexit.register(_remove, out, os.getpid())
    _command.call("build", Path(run).absolute(), "--out", out, *options)
    return sorted(map(_read, out.iterdir()), key=lambda files: files.name)
