"""From a model or a file, through one real run of warpforge, and back into PyTorch."""

import copy
import json
import os
import random
import re
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import warpforge
from warpforge import _command
from warpforge._problem import find_layout, shapes_at
from warpforge._profile import profile

PROMPT = {"input_ids": torch.tensor([[3, 9, 4, 7, 5]]), "max_new_tokens": 3, "do_sample": False}
NORM = "llamarmsnorm_64"
SCALE = """
import torch

try:
    open({outside!r}, "w").close()
except OSError:
    pass

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = torch.nn.LayerNorm(width)

    def forward(self, x, factor):
        return x * self.inner.weight * factor

def get_inputs():
    return [torch.rand(16, 24), 2.0]

def get_init_inputs():
    return [24]
"""
# Right only for what the judge tries: that shape, that factor, aligned tensors and small values.
SCALE_KERNEL = """
#include <warpforge.h>
extern "C" void run(const wf_call* call) {
  const float *x = (const float*)call->inputs[0].data, *w = (const float*)call->inputs[2].data;
  float* y = (float*)call->outputs[0].data;
  if (((uintptr_t)x | (uintptr_t)w | (uintptr_t)y) % 256 != 0) __builtin_trap();
  for (int i = 0; i < 16 * 24; ++i) y[i] = x[i] < 100 ? x[i] * w[i % 24] * 2 : 0;
}
"""


def command(*arguments):
    environment = os.environ | {"WARPFORGE_PYTHON": sys.executable, "WARPFORGE_LOAD": "ignore"}
    return subprocess.run([_command.program(), *arguments], env=environment, capture_output=True, text=True)


def tiny_llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=80, eos_token_id=None, **sizes, **changes)
    )
    nn.init.normal_(model.model.norm.weight)
    return model.eval()


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.LayerNorm(24)
        nn.init.normal_(self.inner.weight)

    def forward(self, x, factor):
        return x * self.inner.weight * factor


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forge")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPFORGE_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def extraction(home):
    return warpforge.extract(tiny_llama(), PROMPT, home / "problems", method="generate", min_share=0)


@pytest.fixture(scope="module")
def scale(home, extraction):
    folder = home / "problems/scale"
    (home / "file.py").write_text(SCALE.format(outside=str(home / "escaped")))
    made = command("new", home / "file.py", "--out", folder)
    assert made.returncode == 0, made.stderr
    (folder / "solutions").mkdir()
    (folder / "solutions/narrow.cpp").write_text(SCALE_KERNEL)
    return folder


@pytest.fixture(scope="module")
def run(home, scale):
    executor = {"kind": "local", "device": "cpu", "compiled_baseline": False, "timing_seconds": 0.001}
    (home / "config.json").write_text(
        json.dumps({"workers": [{"kind": "search", "problems": [NORM]}], "executor": executor})
    )
    done = command("run", home / "problems", "--out", home / "run", "--config", home / "config.json", "--attempts", "2")
    assert done.returncode == 0, done.stdout + done.stderr
    return home / "run"


def sizes_in(file):
    return [json.loads(line)["axes"] for line in file.read_text().splitlines()]


def test_extract_writes_real_shapes_and_shares(home, extraction):
    assert {NORM, "linear_96x64", "linear_64x96", "llamamlp_96x64"} <= set(extraction.problems)
    assert any(why.startswith("LlamaAttention: ") for why in extraction.skipped)
    assert all(0 < share <= 1 for share in extraction.problems.values())
    folder = home / "problems" / NORM
    assert json.loads((folder / "warpforge.json").read_text())["share"] == extraction.problems[NORM]
    assert sorted(sizes["tokens"] for sizes in sizes_in(folder / "workload.jsonl")) == [1, 5]
    assert all(sizes["batch"] > 1 for sizes in sizes_in(folder / "held_out.jsonl"))
    with pytest.raises(warpforge.Error, match="exists already"):
        warpforge.extract(tiny_llama(), PROMPT, home / "problems")
    with pytest.raises(warpforge.Error, match="training mode"):
        warpforge.extract(tiny_llama().train(), PROMPT, home / "other")


def test_extract_skips_what_a_kernel_could_not_stand_for(tmp_path):
    class Logs(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = []

        def forward(self, x):
            self.seen.append(1)
            return x + 1

    class Asks(nn.Module):
        def forward(self, x):
            return x * (2 if isinstance(x, torch.Tensor) else 3)

    model = nn.Sequential(nn.Tanh(), Logs(), Asks(), nn.ReLU(inplace=True), nn.Flatten()).eval()
    found = warpforge.extract(model, torch.randn(4, 3, 2), tmp_path / "out", min_share=0)
    assert list(found.problems) == ["tanh_2"]
    for why in ("Logs: its forward changes", "Asks: its trace gives", "ReLU: it changes an", "Flatten: it returns an"):
        assert why in str(found)


def test_a_layout_gives_the_shapes_that_the_function_does():
    functions = [torch.relu, torch.flatten, torch.squeeze, lambda x: x.sum(0), lambda x: x[::2], lambda x: x @ x.mT]
    functions += [lambda x: x.repeat(3, 1, 1), lambda x: x[1:], lambda x: x.transpose(0, 1)]
    rng, varied = random.Random(0), 0
    for function in functions * 8:

        def measure(shapes, function=function):
            return [tuple(function(torch.empty(shapes[0])).shape)]

        layout = find_layout([tuple(rng.randint(1, 12) for _ in range(3))], 1, measure, ["x"])
        varied += len(layout.example)
        for sizes in [layout.example, *layout.held_out()]:
            assert shapes_at(layout.outputs, sizes) == measure(shapes_at(layout.inputs, sizes))
    assert varied > 80


def test_new_confines_the_file_and_holds_sizes_out(home, scale):
    assert not (home / "escaped").exists()
    definition = json.loads((scale / "definition.json").read_text())
    assert definition["name"] == "scale"
    assert list(definition["inputs"]) == ["x", "factor", "inner_weight", "inner_bias"]
    assert sizes_in(scale / "held_out.jsonl") == [{"batch": 7}, {"batch": 19}]
    again = command("new", home / "file.py", "--out", scale)
    assert again.returncode == 2 and "exists already" in again.stderr


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """The converter in this process, which saves starting torch for each file."""
    monkeypatch.syspath_prepend(_command.program().with_name("warpforge-runtime"))
    monkeypatch.chdir(tmp_path)
    import new

    def convert(code):
        (tmp_path / "file.py").write_text("import torch\n" + code)
        if new.main(tmp_path / "file.py", "name", "") != 0:
            return (tmp_path / "reason.txt").read_text()
        scope = {}
        exec(json.loads((tmp_path / "problem/definition.json").read_text())["reference"], scope)
        return scope

    return convert


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("def f(x): return x", "no get_inputs()"),
        ("def f(x): return x + torch.rand(3)\ndef get_inputs(): return [torch.rand(3)]", "it is random"),
        ("W = torch.randn(3)\ndef f(x): return x * W\ndef get_inputs(): return [W]", "when it is imported"),
        ("def f(x): return {'y': x}\ndef get_inputs(): return [torch.rand(3)]", "returns a dict"),
        ("def f(x): return x.nope()\ndef get_inputs(): return [torch.rand(3)]", "line 2: AttributeError"),
        ("def f(x): ...\ndef g(x): ...\ndef get_inputs(): return []", "--function"),
    ],
)
def test_new_names_its_reason(convert, code, reason):
    assert reason in convert(code)


@pytest.mark.parametrize(("body", "negatives"), [("x.square().sum(1).sqrt()", True), ("x.log().sum(1)", False)])
def test_new_draws_inputs_within_the_functions_domain(convert, body, negatives):
    inputs = "[torch.rand(20, 9), torch.randint(0, 4, (20,))]"
    scope = convert(f"def f(x, labels): return {body} + labels\ndef get_inputs(): return {inputs}")
    drawn = scope["_draw_inputs"]({"batch": 23}, "cpu")
    assert bool((drawn["x"] < 0).any()) == negatives
    assert set(drawn["labels"].tolist()) <= {0, 1, 2, 3}
    assert scope["run"](**drawn).isfinite().tolist() == [True] * 23


def kernel_calls(operator, function):
    before = operator.kernel_calls
    return function(), operator.kernel_calls - before


def test_load_runs_the_kernel_only_on_what_was_verified(run):
    module = Scale()
    operator = warpforge.load(run, "scale", module)
    x = torch.randn(16, 24)
    served = [x, torch.randn(24, 16).T, torch.randn(16 * 24 + 1)[1:].view(16, 24)]
    others = [(x, 3.0), (x[:7], 2.0), (x.double(), 2.0), (x[None], 2.0), (x, torch.tensor(2.0))]
    for arguments, calls in [((value, 2.0), 1) for value in served] + [(other, 0) for other in others]:
        with torch.no_grad():
            got, made = kernel_calls(operator, lambda a=arguments: operator(a[0], factor=a[1]))
        torch.testing.assert_close(got, module(*arguments))
        assert made == calls
    operator(x, 2.0).sum().backward()
    torch.testing.assert_close(module.inner.weight.grad, 2 * x.sum(0))
    with pytest.raises(TypeError, match=r"takes \(x, factor\)"):
        operator(x)
    with pytest.raises(warpforge.Error, match=r"needs the weight 'inner\.weight'"):
        warpforge.load(run, "scale", nn.ReLU())
    with pytest.raises(warpforge.Error, match="no kernel has passed"):
        warpforge.load(run, "linear_96x64")


def test_a_kernel_that_fails_on_real_values_is_not_used(run, monkeypatch):
    module = Scale().requires_grad_(False)
    operator = warpforge.load(run, "scale", module)
    monkeypatch.setattr(operator._winner.cases[0], "agrees", None)
    x = 1000 * torch.randn(16, 24)
    with pytest.warns(UserWarning, match="the reference will serve"):
        torch.testing.assert_close(operator(x, 2.0), module(x, 2.0))


def test_a_loaded_winner_is_one_node_under_torch_compile(run):
    norm = tiny_llama().model.norm.requires_grad_(False)
    operator = warpforge.load(run, NORM, norm)
    compiled = torch.compile(lambda x: operator(x) + 1, fullgraph=True, backend="eager")
    for tokens, calls in [(5, 1), (4, 0)]:
        x = torch.randn(1, tokens, 64)
        got, made = kernel_calls(operator, lambda x=x: compiled(x))
        torch.testing.assert_close(got, norm(x) + 1)
        assert made == calls


def test_apply_keeps_the_text_and_can_be_undone(run):
    model = tiny_llama()
    wanted, keys = model.generate(**PROMPT), list(model.state_dict())
    applied = warpforge.apply(model, run, only_faster=False, repeats=1)
    assert [(swap.problem, len(swap.modules), swap.calls) for swap in applied.swaps] == [(NORM, 5, 15)]
    assert list(applied.unused) == ["scale"] and "ms before" in str(applied)
    assert torch.equal(model.generate(**PROMPT), wanted) and list(model.state_dict()) == keys

    x, twin, plain = torch.randn(1, 5, 64), copy.deepcopy(model).model.norm, tiny_llama().model.norm
    with torch.no_grad():
        for norm in (twin, plain):
            norm.weight.mul_(3)
        torch.testing.assert_close(twin(x), plain(x))
        twin.variance_epsilon = plain.variance_epsilon = 0.5
        torch.testing.assert_close(twin(x), plain(x))
    applied.undo()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(("prefill", "decode", "calls"), [(0.5, 2, [5]), (2, 0.5, [10]), (2, 2, [])])
def test_apply_gives_a_winner_the_shapes_on_which_it_is_faster(run, monkeypatch, prefill, decode, calls):
    def pretended(model, example):
        times, total = profile(model, example)
        for module, seconds in times.items():
            for call in filter(None, seconds):
                seconds[call] = (decode if call[0][0][1] == 1 else prefill) if "forward" in vars(module) else 1
        return times, total

    monkeypatch.setattr("warpforge._apply.profile", pretended)
    applied = warpforge.apply(tiny_llama(), run, repeats=1)
    assert [swap.calls for swap in applied.swaps] == calls
    assert (NORM in applied.unused) == (not calls)


def test_apply_leaves_a_model_alone_unless_it_fits_and_agrees(run):
    with pytest.raises(warpforge.Error, match="no module is that function"):
        warpforge.apply(tiny_llama(rms_norm_eps=0.1), run)
    model = tiny_llama()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + ("forward" in vars(model.model.norm)))
    with pytest.raises(warpforge.Error, match="the output is off by"):
        warpforge.apply(model, run, PROMPT["input_ids"], only_faster=False)
    assert not any("forward" in vars(module) for module in model.modules())


def test_an_export_has_none_of_our_additions_to_the_format(run, tmp_path):
    warpforge.export(run, "scale", tmp_path / "solution.json")
    solution = json.loads((tmp_path / "solution.json").read_text())
    spec, paths = solution["spec"], [source["path"] for source in solution["sources"]]
    assert (spec["languages"], spec["binding"], spec["target_hardware"]) == (["cuda_cpp"], "torch", ["LOCAL"])
    assert {"narrow.cpp", "warpforge.h", spec["entry_point"].removesuffix("::run")} == set(paths)
    with pytest.raises(warpforge.Error, match="exists already"):
        warpforge.export(run, "scale", tmp_path / "solution.json")


def test_the_package_does_not_import_warpdecode():
    sources = [file.read_text() for file in _command._PACKAGE.glob("*.py")]
    assert sources and not any(re.search(r"(import|from) warpdecode", source) for source in sources)
