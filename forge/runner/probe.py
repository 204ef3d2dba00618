"""Prints what the judge must know about this Python, without the seconds that importing torch takes."""

import importlib.util
import json
import runpy
import sys
import sysconfig
from pathlib import Path

CUTE_RUNTIME = "libcuda_dialect_runtime_static.a"


def main() -> None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("torch is not installed")
    torch = Path(spec.origin).parent
    version = runpy.run_path(str(torch / "version.py"))
    # PyPI's torch keeps its headers and libraries in the package, and conda's in the environment.
    roots = [torch, Path(sys.prefix)]
    headers = [root / folder for root in roots for folder in ("include", "include/torch/csrc/api/include")]
    cute = importlib.util.find_spec("nvidia_cutlass_dsl")
    cute_folders = map(Path, cute.submodule_search_locations or []) if cute else []
    tvm_ffi = importlib.util.find_spec("tvm_ffi")
    facts = {
        "executable": sys.executable,
        "folders": [sys.prefix, sys.base_prefix, Path(sys.executable).resolve(), torch.parent, *sys.path[1:]],
        "includes": [sysconfig.get_path("include"), *headers],
        "libraries": [root / "lib" for root in roots],
        "cupti": sorted(torch.parent.glob("nvidia/*/lib/libcupti.so.*")),
        "cute_runtime": [path for folder in cute_folders for path in sorted(folder.glob(f"**/lib/{CUTE_RUNTIME}"))],
        "tvm_ffi": list(tvm_ffi.submodule_search_locations or []) if tvm_ffi else [],
        "abi": f"{sys.implementation.cache_tag} torch {version['__version__']} cuda {version['cuda']}",
        "cuda": version["cuda"] is not None,
    }
    print(json.dumps(facts, default=str))


if __name__ == "__main__":
    main()
