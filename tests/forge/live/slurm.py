"""Runs through a real one-node Slurm. `make test-slurm` starts this in a network namespace of its own."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import background, decisions, output_of, run_command, status, wait_for

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=32768
PartitionName=main Nodes=node Default=YES
"""


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    # This Slurm asks for no authentication, so nothing else may be able to reach it.
    assert "state DOWN" in output_of("ip", "link", "show", "lo"), "run this through `make test-slurm`"
    output_of("ip", "link", "set", "lo", "up")
    output_of("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # without a second, Slurm resolves no address
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SETTINGS.format(host=socket.gethostname().split(".")[0], folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with background(folder / "log", "slurmctld", "-D"), background(folder / "log", "slurmd", "-D", "-N", "node"):
        wait_for(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True, check=False).stdout, 60)
        yield


def jobs(state: str) -> list[str]:
    return output_of("squeue", "--noheader", "--format=%i", f"--states={state}").split()


def command(folder: Path, attempts: int, *sbatch: str) -> list[object]:
    executor = {"kind": "slurm", "device": "cpu", "poll_seconds": 0.5, "sbatch": sbatch}
    workers = [{"kind": "search", "count": 2}]
    return run_command(folder, {"executor": executor, "workers": workers, "budget": {"attempts": attempts}})


def test_a_cancelled_job_is_submitted_again(tmp_path: Path) -> None:
    with background(tmp_path / "log", *command(tmp_path, 2)) as run:
        output_of("scancel", wait_for(lambda: jobs("running"))[0])
        assert run.wait(600) == 0
    print(decisions(tmp_path))
    assert decisions(tmp_path).count("ended without a verdict") == 1
    assert [status(tmp_path)[key] for key in ("attempts", "pending", "solved")] == [2, 0, 1]


def test_a_killed_run_takes_up_its_job_and_ctrl_c_cancels_it(tmp_path: Path) -> None:
    held = command(tmp_path, 1, "--hold")
    with background(tmp_path / "log", *held) as run:
        first = wait_for(lambda: jobs("pending"))
        run.kill()
    with background(tmp_path / "log", *held) as run:
        wait_for(lambda: status(tmp_path)["seconds"] > 4)
        assert jobs("pending") == first
        output_of("scontrol", "release", first[0])
        wait_for(lambda: set(jobs("pending")) - set(first))  # the second measurement, so the first was taken up
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 130
    assert jobs("pending") == []
    assert "retry" not in decisions(tmp_path)
    assert [status(tmp_path)[key] for key in ("attempts", "pending")] == [1, 1]


def test_a_refused_job_ends_the_run_with_slurms_words(tmp_path: Path) -> None:
    with background(tmp_path / "log", *command(tmp_path, 1, "--partition=absent")) as run:
        assert run.wait(120) == 1
    assert "invalid partition" in status(tmp_path)["tracks"][0]["reason"].lower()
    assert status(tmp_path)["attempts"] == 0
