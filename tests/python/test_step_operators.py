"""The dense projection and decode attention as torch operators. The conformance suite covers their arithmetic."""

import pytest
import torch
from layers import assert_close, random_matrices

import warpdecode as wd
from warpdecode import abi

WIDTH, HEADS, KV_HEADS, SIZE, SLOTS = 256, 4, 2, 64, 12


def bf16(*shape, device):
    return torch.randn(shape).to(device, torch.bfloat16)


def normed(x, gain):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain.double()


@pytest.mark.parametrize("format", abi.format_names())
def test_three_matrices_after_a_sum_and_a_norm(device, format):
    matrices = [wd.quantize(random_matrices(rows, WIDTH, device, 1), format) for rows in (128, 24, 40)]
    matrices[1].bias = bf16(1, 24, device=device)
    x, addend, gain = bf16(3, WIDTH, device=device), bf16(3, WIDTH, device=device), bf16(WIDTH, device=device)
    residual = torch.randn(3, 192, device=device)
    layer = wd.Linear(*matrices, gain=gain, format=format, x_scale=0.5, scale=3.0)
    y, total = layer(x, addend, residual, torch.float32)

    assert torch.equal(total, (addend.float() + 0.5 * x.float()).bfloat16())
    result = (
        normed(addend.double() + 0.5 * x.double(), gain)
        @ torch.cat([wd.dequantize(one, format)[0] for one in matrices]).double().T
    )
    result[:, 128:152] += matrices[1].bias
    assert_close(y, residual + 3 * result)


def test_an_mlp_from_views_that_lie_awkwardly(device):
    gate, up = random_matrices(48, WIDTH, device, 2)
    x, gain = bf16(WIDTH, 70, device=device).T, bf16(WIDTH + 1, device=device)[1:]
    inputs = normed(x.double(), gain)
    expected = torch.nn.functional.silu(inputs @ gate.double().T) * (inputs @ up.double().T)
    assert_close(wd.Linear(gate, up, gain=gain, activation="swiglu")(x), expected, 1e-2)


def attention_case(device, tokens=3):
    q, k, v = bf16(tokens, (HEADS + 2 * KV_HEADS) * SIZE, device=device).split([HEADS * SIZE, 128, 128], 1)
    keys, values = bf16(2, tokens, KV_HEADS, SLOTS, SIZE, device=device)
    lengths = torch.tensor([SLOTS, 5, 9][:tokens], dtype=torch.int32, device=device)
    return q, k, v, keys.clone(), values.clone(), lengths


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("gain_heads", [(1, 1), (HEADS, KV_HEADS)])
def test_attention_is_torchs_over_the_visible_keys(device, paged, gain_heads):
    q, k, v, keys, values, lengths = attention_case(device)
    gains, sinks = [bf16(heads * SIZE, device=device) for heads in gain_heads], bf16(HEADS, device=device)
    angles, positions = torch.randn(20, 16, device=device), torch.tensor([19, 0, 7], device=device)
    starts, pages = lengths.new_tensor([0, 2, 1]), [2, 0, 1] if paged else [0, 1, 2]
    layer = wd.Attention(q_gain=gains[0], k_gain=gains[1], sinks=sinks, window=7)
    table = lengths.new_tensor(pages)[:, None] if paged else None
    rope = {"cos": angles.cos(), "sin": angles.sin(), "positions": positions}
    y = layer(q, k, v, keys, values, lengths, starts=starts, page_table=table, **rope)

    def prepared(row, gain, angle):
        first, second, rest = normed(row.double().view(-1, len(gain)), gain).view(-1, SIZE).split([16, 16, 32], 1)
        cos, sin = angle.cos(), angle.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 1)

    for row, (page, length, start) in enumerate(zip(pages, lengths.tolist(), starts.tolist(), strict=True)):
        assert_close(keys[page, :, length - 1], prepared(k[row], gains[1], angles[positions[row]]))
        assert torch.equal(values[page, :, length - 1].flatten(), v[row])
        seen = [
            held[page, :, max(start, length - 7) : length].double().repeat_interleave(2, 0) for held in (keys, values)
        ]
        scores = (seen[0] @ prepared(q[row], gains[0], angles[positions[row]])[..., None])[..., 0] / SIZE**0.5
        weights = torch.cat([scores, sinks[:, None]], 1).softmax(-1)[:, None, :-1]
        assert_close(y[row], (weights @ seen[1]).flatten(), 1e-2)


def layer_step(device):
    project = wd.Linear(random_matrices(512, WIDTH, device, 1)[0], gain=bf16(WIDTH, device=device))
    attend = wd.Attention(window=6)

    def step(x, keys, values, lengths):
        qkv, total = project(x, x)
        return attend(*qkv.split([256, 128, 128], 1), keys, values, lengths) + total

    return step


def test_a_compiled_step_gives_the_same_bits_and_writes_the_cache(device):
    step, x, (*_, keys, values, lengths) = layer_step(device), bf16(3, WIDTH, device=device), attention_case(device)
    eager, compiled = [keys.clone(), values.clone()], [keys.clone(), values.clone()]
    expected = step(x, *eager, lengths)
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(x, *compiled, lengths), expected)
    assert all(map(torch.equal, eager, compiled)) and not torch.equal(keys, compiled[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_graph_follows_the_lengths():
    step, x, (*_, keys, values, lengths) = layer_step("cuda"), bf16(3, WIDTH, device="cuda"), attention_case("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(x, keys, values, lengths)
    lengths -= 2
    expected = step(x, keys.clone(), values.clone(), lengths)
    graph.replay()
    assert torch.equal(y, expected)


def test_wrong_arguments_are_named(device):
    q, k, v, keys, values, lengths = attention_case(device)
    matrix, attend = random_matrices(8, WIDTH, device, 1)[0], wd.Attention()
    calls = {
        "x is torch.float32": lambda: wd.Linear(matrix)(q.float()),
        "first.weights has shape": lambda: wd.Linear(matrix)(k),
        "one to three matrices": lambda: wd.Linear(*[matrix] * 4)(q),
        "addend has shape": lambda: wd.Linear(matrix)(q, k),
        "residual has shape": lambda: wd.Linear(matrix)(q, residual=k),
        "gain has shape": lambda: wd.Linear(matrix, gain=k[0])(q),
        "must not be 0": lambda: wd.Linear(matrix, scale=0),
        "window is 0": lambda: wd.Attention(window=0),
        "lengths is torch.int64": lambda: attend(q, k, v, keys, values, lengths.long()),
        "values has shape": lambda: attend(q, k, v, keys, values[:2], lengths),
        "keys has heads of 32": lambda: attend(q, k, v, keys[..., :32], values[..., :32], lengths),
        "same strides": lambda: attend(q, k, v, keys, values.transpose(0, 1).contiguous().transpose(0, 1), lengths),
        "k has shape": lambda: attend(q, q, v, keys, values, lengths),
        "cos and sin": lambda: attend(q, k, v, keys, values, lengths, cos=k),
        "q_gain and k_gain": lambda: wd.Attention(q_gain=k[0])(q, k, v, keys, values, lengths),
        "pages": lambda: attend(q, k, v, keys[:2], values[:2], lengths),
    }
    for message, call in calls.items():
        with pytest.raises(wd.InvalidArgumentError, match=message):
            call()
