"""The manual's first warpforge example, from a wheel and outside the checkout; then two slow uses of a winner."""

import os
import re
import subprocess

import pytest
from test_install import ROOT, install, the_wheel

SAME_TEXT = """
import pathlib, sys
assert pathlib.Path(warpforge.__file__).is_relative_to(sys.prefix) and "warpdecode" not in sys.modules
assert pathlib.Path(warpforge.__file__).with_name("py.typed").exists()
assert any("forward" in vars(module) for module in model.modules())
stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
assert torch.equal(model.generate(**inputs), stock.generate(**inputs))
"""
NORM = """
import torch, transformers, warpforge
torch.set_grad_enabled(False)
norm = transformers.models.llama.modeling_llama.LlamaRMSNorm(576, 1e-5)
norm.weight.normal_()
x = torch.randn(1, 1, 576)
"""
COMPILED = """
operator = warpforge.load("run", "llamarmsnorm_576", norm)
torch.library.opcheck(operator.op, (x, norm.weight.detach()))
before = operator.kernel_calls
torch.testing.assert_close(torch.compile(lambda x: operator(x + 1) * 2, fullgraph=True)(x), norm(x + 1) * 2)
assert operator.kernel_calls == before + 1
"""
# As NVIDIA's evaluator builds a solution.
EXPORTED = """
import json, pathlib, torch.utils.cpp_extension
warpforge.export("run", "llamarmsnorm_576", "solution.json")
solution, folder = json.loads(pathlib.Path("solution.json").read_text()), pathlib.Path("exported").absolute()
folder.mkdir()
for source in solution["sources"]:
    (folder / source["path"]).write_text(source["content"])
options = solution["spec"]["compile_options"]
built = torch.utils.cpp_extension.load(
    "benchmark_kernel", list(map(str, folder.glob("*.cpp"))), options["cflags"], extra_ldflags=options["ld_flags"],
    extra_include_paths=[str(folder)], build_directory=str(folder),
)
y = torch.empty(577)[1:].view_as(x)
built.run(x, norm.weight, y)
torch.testing.assert_close(y, norm(x))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    path = os.pathsep.join([str(install(folder, the_wheel()) / "bin"), os.environ["PATH"]])
    kept = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "WD_BUILD_DIR")}

    def python(script):
        environment = kept | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(["python", "-c", script], cwd=folder, env=environment, check=True)

    example = re.search(r"^```python\n(.*?)^```", (ROOT / "docs/forge-model.md").read_text(), re.DOTALL | re.MULTILINE)
    python(example[1] + SAME_TEXT)
    return python


@pytest.mark.parametrize("script", [COMPILED, EXPORTED], ids=["compiled", "exported"])
def test_a_winner_of_the_example_runs(python, script):
    python(NORM + script)
