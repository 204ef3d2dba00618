import pytest
import torch
from layers import H, I, assert_close, random_batch, random_block, random_experts, random_matrices

import warpdecode as wd
from warpdecode import abi

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["experts", "experts_out", "route", "block", "quantize", "dequantize"])
def test_opcheck(device, name):
    block, batch = random_block(device, "nvfp4"), random_batch(3, device)
    router = (block.router.tensors(), block.router.encoded_rule)
    routed, shared = ((part.tensors(), part.encoded_options) for part in (block.experts, block.shared))
    arguments = {
        "experts": (*batch, *routed, torch.float32),
        "experts_out": (*batch, *routed, torch.zeros_like(batch[0])),
        "route": (batch[0], *router),
        "block": (batch[0], *router, *routed, *shared, block.shared_gate),
        "quantize": (random_matrices(I, H, device), routed[1]),
        "dequantize": (block.experts.up.tensors(), routed[1], False),
    }
    results = torch.library.opcheck(getattr(wd.ops, name), arguments[name])
    assert set(results.values()) == {"SUCCESS"}


def test_one_whole_graph_serves_every_batch_size(device):
    block = random_block(device, "mxfp4")
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens in (2, 7, 70):
        x = random_batch(tokens, device)[0]
        with torch.compiler.set_stance("default" if tokens == 2 else "fail_on_recompile"):
            assert torch.equal(compiled(x), block(x))


def test_the_compiler_does_not_copy_views_of_weights(device, monkeypatch):
    fused, down = random_matrices(2 * I, H, device), random_matrices(H, I, device)
    options, addresses, forward = random_experts().encoded_options, [], abi.lib.wd_block_forward

    def record(context, block, batch):
        addresses.append(block.experts.contents.up.contents.weights)
        return forward(context, block, batch)

    def run(*batch):
        planes = [plane for weights in (*fused.chunk(2, 1), down) for plane in (weights, None, None, None, None)]
        return wd.ops.experts(*batch, [*planes, None], options)

    monkeypatch.setattr(abi.lib, "wd_block_forward", record)
    torch.compile(run, fullgraph=True)(*random_batch(2, device))
    assert addresses == [fused[:, I:].data_ptr()]


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 9, 65])
def test_a_cuda_graph_replays_on_new_inputs(tokens):
    block, x = random_block("cuda"), random_batch(tokens, "cuda")[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_close(y, block(x), 0)


@needs_gpu
def test_calls_follow_the_current_stream():
    block, x = random_block("cuda"), random_batch(4, "cuda")[0]
    expected, late = block(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = block(late.copy_(x))
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_calls_follow_the_tensors_device():
    block, x = random_block("cuda:0"), random_batch(4, "cuda:0")[0]
    expected = block(x).cpu()
    assert torch.equal(block.to("cuda:1")(x.to("cuda:1")).cpu(), expected)
