"""Winners that a GPU judged, in PyTorch: eagerly, under torch.compile and in CUDA graphs."""

import json
import shutil

import pytest
import torch
from test_forge_model import NORM, PROMPT, command, tiny_llama

import warpforge

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

GATE = """
import torch

def run(x, gate):
    return x * torch.sigmoid(gate)

def get_inputs():
    return [torch.randn(16, 512), torch.randn(16, 512)]
"""
GATE_IN_TRITON = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, gate, y):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(y + at, tl.load(x + at) * tl.sigmoid(tl.load(gate + at)))

def run(x, gate, y):
    kernel[(len(x),)](x, gate, y)
"""
GATE_ON_THE_DEFAULT_STREAM = """
#include <warpforge.h>
__global__ void kernel(const float* x, const float* gate, float* y) {
  const int at = blockIdx.x * 512 + threadIdx.x;
  y[at] = x[at] / (1 + expf(-gate[at]));
}
extern "C" void run(const wf_call* call) {
  const wf_tensor* in = call->inputs;
  kernel<<<in->shape[0], 512>>>((const float*)in[0].data, (const float*)in[1].data, (float*)call->outputs[0].data);
}
"""


def prompt():
    return PROMPT | {"input_ids": PROMPT["input_ids"].cuda()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("forge")
    warpforge.extract(tiny_llama().cuda(), prompt(), home / "problems", method="generate", min_share=0)
    (home / "gate.py").write_text(GATE)
    made = command("new", home / "gate.py", "--out", home / "problems/gate")
    assert made.returncode == 0, made.stderr
    shutil.copytree(home / "problems/gate", home / "problems/stray")
    for problem, file, source in [
        ("gate", "gate.py", GATE_IN_TRITON),
        ("stray", "gate.cu", GATE_ON_THE_DEFAULT_STREAM),
    ]:
        (home / "problems" / problem / "solutions").mkdir()
        (home / "problems" / problem / "solutions" / file).write_text(source)
    executor = {"kind": "local", "device": "cuda", "compiled_baseline": False, "timing_seconds": 0.001}
    (home / "config.json").write_text(
        json.dumps({"workers": [{"kind": "search", "problems": [NORM]}], "executor": executor})
    )
    done = command("run", home / "problems", "--out", home / "run", "--config", home / "config.json", "--attempts", "3")
    assert done.returncode == 0, done.stdout + done.stderr
    return home / "run"


@pytest.fixture(params=["cuda_cpp", "triton"])
def case(request, run):
    """A winner, what it stands for, and its inputs."""
    torch.manual_seed(0)
    if request.param == "triton":
        inputs = [torch.randn(16, 512, device="cuda") for _ in range(2)]
        return warpforge.load(run, "gate"), lambda x, gate: x * gate.sigmoid(), inputs
    norm = tiny_llama().cuda().model.norm
    return warpforge.load(run, NORM, norm), norm, [torch.randn(1, 5, 64, device="cuda")]


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


@torch.no_grad()
@pytest.mark.parametrize("mode", ["reduce-overhead", "default", None])
def test_a_winner_answers_eagerly_and_compiled(case, mode):
    winner, reference, inputs = case

    def step(*tensors):
        return winner(*(2 * tensor for tensor in tensors)) + 1

    torch.compiler.reset()
    function = torch.compile(step, fullgraph=True, mode=mode) if mode else step
    calls = winner.kernel_calls
    for _ in range(4):  # reduce-overhead warms up, captures and then replays
        inputs = [torch.randn_like(tensor) for tensor in inputs]
        torch.testing.assert_close(function(*inputs), reference(*(2 * tensor for tensor in inputs)) + 1)
    assert winner.kernel_calls >= calls + 2


@torch.no_grad()
def test_a_graph_replays_the_kernel_on_new_values(case):
    winner, reference, inputs = case
    winner(*inputs)
    calls = winner.kernel_calls
    graph, output = captured(lambda: winner(*inputs))
    assert winner.kernel_calls == calls + 1
    for tensor in inputs:
        tensor.normal_()
    graph.replay()
    torch.testing.assert_close(output, reference(*inputs))


@torch.no_grad()
def test_a_kernel_that_ignores_the_stream_is_kept_out_of_graphs(run):
    winner = warpforge.load(run, "stray")
    x, gate = torch.randn(2, 16, 512, device="cuda")
    with pytest.warns(UserWarning, match="does not keep to the current stream"):
        winner(x, gate)
    graph, output = captured(lambda: winner(x, gate))
    x.normal_()
    graph.replay()
    torch.testing.assert_close(output, x * gate.sigmoid())
    assert winner.kernel_calls == 1


@torch.no_grad()
def test_the_reference_answers_for_other_shapes(case):
    winner, reference, inputs = case
    calls = winner.kernel_calls
    doubled = [torch.cat([tensor, tensor]) for tensor in inputs]
    torch.testing.assert_close(winner(*doubled), reference(*doubled))
    assert winner.kernel_calls == calls


@torch.no_grad()
def test_apply_keeps_the_text_and_the_model_can_be_compiled_and_captured(run):
    model = tiny_llama().cuda()
    text = model.generate(**prompt())
    block = torch.nn.Sequential(model.model.norm, model.model.layers[0].mlp)
    hidden = torch.randn(1, 5, 64, device="cuda")
    wanted = block(hidden)
    applied = warpforge.apply(model, run, only_faster=False, repeats=1)
    assert [(swap.problem, swap.calls) for swap in applied.swaps] == [(NORM, 15)]
    assert torch.equal(model.generate(**prompt()), text)
    torch.testing.assert_close(torch.compile(block, fullgraph=True)(hidden), wanted)
    graph, output = captured(lambda: block(hidden))
    graph.replay()
    torch.testing.assert_close(output, wanted)
