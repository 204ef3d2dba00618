"""The tuning table as a process meets it. No test here needs a GPU."""

import os
import subprocess
import sys

import pytest

from warpdecode import abi

# The table is checked before the GPU is looked for, and before any data is read.
CUDA_CALL = """
from warpdecode import abi

router = abi.Router(num_experts=4, hidden=8)
batch = abi.Batch(tokens=1, top_k=1, logits=256, ids=512, routing_weights=768)
context = abi.Context(device=abi.Device.CUDA, workspace=1024, workspace_bytes=1 << 20)
for _ in range(2):
    try:
        abi.lib.wd_route(context, router, batch)
    except abi.Error as error:
        print(error)
    abi.lib.wd_load_tuning_table(None)
"""


def test_a_bad_table_in_the_environment_fails_cuda_calls_until_it_is_replaced(tmp_path):
    table = tmp_path / "table.json"
    table.write_text('{"version": 1, "entries": 7}')
    environment = os.environ | {"WD_TUNING_TABLE": str(table), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", CUDA_CALL], env=environment, check=True, capture_output=True, text=True
    )
    first, second = done.stdout.splitlines()
    assert first == f"WD_TUNING_TABLE: {table}: entries is 7; it must be a list"
    assert "WD_TUNING_TABLE" not in second


@pytest.mark.parametrize(
    ("text", "arguments", "reason"),
    [
        ("[", [], "is not valid JSON"),
        (None, ["--tokens=65"], "a launch takes at most 64"),
        (None, ["--vary=wraps"], "--vary has 'wraps'"),
        (None, ["--from=no-such-run"], "no-such-run: cannot open"),
        (None, [], "none was found"),
    ],
)
def test_tune_names_a_bad_call_and_leaves_the_table_alone(tmp_path, text, arguments, reason):
    table = tmp_path / "table.json"
    if text:
        table.write_text(text)
    command = [abi.library_path().parent / "warpdecode", "tune", "--table", table, *arguments]
    done = subprocess.run(
        command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 2
    assert reason in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ([text] if text else [])
