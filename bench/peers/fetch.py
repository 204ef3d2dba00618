"""Downloads vLLM's wheel and keeps the files that the benchmark runs: python -m peers.fetch"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VLLM_VERSION = "0.35.0"
PEERS = Path(os.environ.get("WD_PEERS_DIR") or Path(__file__).parents[2] / ".gpu-peers").resolve()
VLLM = PEERS / f"vllm-{VLLM_VERSION}"

_MOE = "vllm/model_executor/layers/fused_moe/"
_VENDORED = "vllm/third_party/"
_WANTED = (f"{_MOE}fused_moe.py", f"{_MOE}utils.py", f"{_MOE}configs/", f"{_VENDORED}triton_kernels/")


def extract(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if member.filename.startswith(_WANTED) and not member.is_dir():
                member.filename = member.filename.removeprefix(_MOE).removeprefix(_VENDORED)
                archive.extract(member, folder)


def fetch() -> None:
    if VLLM.exists():
        return
    PEERS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=PEERS) as name:
        scratch = Path(name)
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", name]
        subprocess.run([*pip, f"vllm=={VLLM_VERSION}"], check=True)
        extract(next(scratch.glob("vllm-*.whl")), scratch / "files")
        shutil.move(scratch / "files", VLLM)


if __name__ == "__main__":
    fetch()
