"""Installs into a new environment, which sees this one's torch, and uses the package outside the checkout."""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import tiny_model

ROOT = Path(__file__).parents[3]
SCRIPT = """
import importlib.metadata, pathlib, sys, torch, warpdecode
package = pathlib.Path(warpdecode.__file__).parent
assert warpdecode.abi.library_path().parent == package and package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists()
assert warpdecode.__version__ == importlib.metadata.version("warpdecode")
model = warpdecode.from_pretrained("model", format="nvfp4")
assert model.generate(torch.tensor([[3, 4]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)
print(model.warpdecode_report)
"""
WITHOUT_TRANSFORMERS = """
import sys
sys.modules["transformers"] = None
import torch, warpdecode
print(warpdecode.load_block("model", 0)(torch.ones(3, 64)).shape)
try:
    warpdecode.accelerate
except ImportError as error:
    print(error)
"""
TWICE = "import torch\ndef twice(x): return 2 * x\ndef get_inputs(): return [torch.rand(8, 4)]"


def the_wheel():
    (wheel,) = Path(os.environ["WD_WHEEL_DIR"]).glob("*.whl")
    return wheel


def install(folder, *what):
    environment = folder / "environment"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    (next(environment.glob("lib/*/site-packages")) / "outer.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([environment / "bin/python", "-m", "pip", "install", "--quiet", *what], check=True)
    return environment


def test_one_wheel_serves_every_python():
    assert "-py3-none-" in the_wheel().name


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_and_command_work(source, tmp_path):
    what = [the_wheel()] if source == "wheel" else [f"git+{ROOT.as_uri()}", "-C", "cmake.define.WD_CUDA=OFF"]
    environment = install(tmp_path, *what)
    tiny_model("qwen3").save_pretrained(tmp_path / "model")

    def run(*command):  # with no compiler on the path
        bare = {"PATH": str(environment / "bin"), "HOME": str(tmp_path)}
        return subprocess.run(command, cwd=tmp_path, env=bare, text=True, stdout=subprocess.PIPE, check=True).stdout

    assert "replaced whole 2 blocks" in run("python", "-c", SCRIPT)
    assert "Qwen3-MoE" in run("warpdecode", "inspect", "model")
    (tmp_path / "twice.py").write_text(TWICE)
    assert "batch=8" in run("warpforge", "new", "twice.py", "--out", "twice")
    assert "[3, 64])\nwarpdecode.accelerate needs transformers" in run("python", "-c", WITHOUT_TRANSFORMERS)
