"""Prints what the judge must know about this Python, without the seconds that importing torch takes."""

import glob
import importlib.util
import json
import os
import runpy
import sys
import sysconfig


def main() -> None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("torch is not installed")
    torch = os.path.dirname(spec.origin)
    version = runpy.run_path(os.path.join(torch, "version.py"))
    packages = os.path.dirname(torch)
    facts = {
        "executable": sys.executable,
        "folders": [sys.prefix, sys.base_prefix, os.path.realpath(sys.executable), packages, *sys.path[1:]],
        "includes": [
            sysconfig.get_path("include"),
            os.path.join(sys.prefix, "include"),
            os.path.join(torch, "include"),
            os.path.join(torch, "include/torch/csrc/api/include"),
            os.path.join(sys.prefix, "include/torch/csrc/api/include"),
        ],
        "libraries": [os.path.join(torch, "lib"), os.path.join(sys.prefix, "lib")],
        "cupti": sorted(glob.glob(os.path.join(glob.escape(packages), "nvidia/*/lib/libcupti.so.*"))),
        "abi": f"{sys.implementation.cache_tag} torch {version['__version__']} cuda {version['cuda']}",
        "cuda": version["cuda"] is not None,
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
