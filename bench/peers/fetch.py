"""Downloads the peers' wheels and keeps the files that the benchmark runs: python -m peers.fetch"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

PEERS = Path(os.environ.get("WD_PEERS_DIR") or Path(__file__).parents[2] / ".gpu-peers").resolve()


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    kept: Mapping[str, str]  # the start of a path in the wheel, and what takes its place
    parts: tuple[str, ...] = ()  # the wheels that hold its files, if its own does not

    @property
    def folder(self) -> Path:
        return PEERS / f"{self.name}-{self.version}"

    def make_importable(self) -> None:
        if str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))

    def extract(self, wheel: Path, folder: Path) -> None:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                start = next((start for start in self.kept if member.filename.startswith(start)), None)
                if start is None or member.is_dir():
                    continue
                member.filename = self.kept[start] + member.filename.removeprefix(start)
                is_program = member.external_attr >> 16 & 0o100
                Path(archive.extract(member, folder)).chmod(0o755 if is_program else 0o644)

    def fetch(self) -> None:
        if self.folder.exists():
            return
        PEERS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=PEERS) as name:
            scratch = Path(name)
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", name]
            subprocess.run([*pip, *(f"{part}=={self.version}" for part in self.parts or [self.name])], check=True)
            for wheel in scratch.glob("*.whl"):
                self.extract(wheel, scratch / "files")
            shutil.move(scratch / "files", self.folder)


def nvcc() -> str:
    return shutil.which("nvcc") or f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"


_FUSED_MOE = {f"vllm/model_executor/layers/fused_moe/{name}": name for name in ("fused_moe.py", "utils.py", "configs/")}
_WHOLE = {"": ""}
# Without any __init__.py, which would import all of FlashInfer.
_CUTE_MOE = (
    "flashinfer/tllm_enums.py",
    *(
        f"flashinfer/fused_moe/cute_dsl/{name}"
        for name in ("hopper/con", "hopper/utils", "common/kernel_", "moe_utils")
    ),
)

VLLM = Package("vllm", "0.35.0", {**_FUSED_MOE, "vllm/third_party/triton_kernels/": "triton_kernels/"})
HUMMING = Package("humming-kernels", "0.1.21.post1", _WHOLE)
FLASHINFER = Package(
    "flashinfer-python",
    "0.7.8",
    {
        "flashinfer/data/csrc/fused_moe/monomoe/": "monomoe/",
        "flashinfer/data/csrc/tvm_ffi_utils.h": "include/tvm_ffi_utils.h",
        "flashinfer/data/include/flashinfer/": "include/flashinfer/",
        "flashinfer/data/cutlass/include/": "include/",
        **{start: start for start in _CUTE_MOE},
    },
)
TVM_FFI = Package("apache-tvm-ffi", "0.1.16", _WHOLE)  # FlashInfer's binding
CUTE_DSL = Package(
    "nvidia-cutlass-dsl", "4.9.0", _WHOLE, tuple(f"nvidia-cutlass-dsl-libs-{part}" for part in ("base", "core", "cu13"))
)

if __name__ == "__main__":
    for package in (VLLM, HUMMING, FLASHINFER, TVM_FFI, CUTE_DSL):
        package.fetch()
