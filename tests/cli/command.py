"""The built command."""

import functools
import json
import os
import subprocess
from pathlib import Path

import safetensors.torch

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ.get("WD_BUILD_DIR", ROOT / "build")).resolve() / "warpdecode"


def call(*arguments, **options):
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def run_arguments(checkpoint, layer, source, target):
    return ["run", checkpoint, "--layer", layer, "--input", source, "--output", target]


def run(checkpoint, layer, source, target, *options):
    """The tensors that a successful run wrote, and what it said."""
    result = call(*run_arguments(checkpoint, layer, source, target), *options)
    assert result.returncode == 0, result.stderr
    return safetensors.torch.load(Path(target).read_bytes()), result.stderr


def inspect(checkpoint, *options):
    result = call("inspect", checkpoint, "--json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_refused(result, *words):
    assert result.returncode == 2, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.stdout == ""
    for word in words:
        assert str(word) in result.stderr


@functools.cache
def devices():
    """The command is asked, since a CPU build of torch sees no GPU."""
    result = call(*run_arguments("", 0, "", ""), "--device", "cuda")
    return ["cpu"] if "--device is cuda" in result.stderr else ["cpu", "cuda"]
