import re

import pytest
import torch
from layers import E, H, I, K, random_batch, random_block, random_experts

import warpdecode as wd
from warpdecode import abi
from warpdecode._operands import device_obstacle


def refused(message):
    return pytest.raises(wd.InvalidArgumentError, match=re.escape(message))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x.double(), "x is torch.float64"),
        (0, lambda x: x[:, :-8], f"x has shape [3, {H - 8}]; it must be [T, {H}]"),
        (0, lambda x: x[None], "x has shape [1, 3,"),
        (1, lambda ids: ids.float(), "ids is torch.float32"),
        (1, lambda ids: ids[:2], "ids has shape [2, 2]; it must be [3, k]"),
        (2, lambda weights: weights[:, :1], "routing_weights has shape [3, 1]"),
        (2, lambda weights: weights.long(), "routing_weights is torch.int64"),
    ],
)
def test_a_bad_batch_is_named(device, index, change, message):
    batch = list(random_batch(3, device))
    batch[index] = change(batch[index])
    with refused(message):
        random_experts(device)(*batch)


@pytest.mark.parametrize(
    ("format", "name", "change", "message"),
    [
        ("bf16", "gate.weights", lambda w: w.half(), " is torch.float16"),
        ("bf16", "gate.weights", lambda w: w[1:], f" has shape [{E - 1}, {I}, {H}]"),
        ("bf16", "down.weights", lambda w: w[..., :-8], " has shape"),
        ("bf16", "down.weights", lambda w: w.mT.contiguous().mT, " has strides"),
        ("bf16", "up.weights", lambda w: w[:1].expand(E, I, H), " has strides"),
        ("bf16", "up.weights", lambda w: w[:, :-4], f" has {I - 4} rows"),
        ("bf16", "up.bias", lambda b: b[:, :-1], " has shape"),
        ("bf16", "up.scales", lambda _: torch.ones(1), " is given, but bf16 has none"),
        ("fp8", "up.scales", lambda _: None, " is missing"),
        ("fp8", "down.scales", lambda s: s[:, :1], f" has shape [{E}, 1, 2]; it must be [{E}, 2, 2]"),
        ("fp8", "up.weights", lambda w: w.view(torch.float8_e5m2), " is torch.float8_e5m2"),
        ("nvfp4", "up.global_scales", lambda s: s[:1], " has shape [1]"),
        ("int4-zp", "down.zero_points", lambda z: z[:, 1:], " has shape"),
    ],
)
def test_bad_weights_are_named(format, name, change, message):
    layer = random_experts("cpu", format, bias=True)
    projection, plane = name.split(".")
    setattr(getattr(layer, projection), plane, change(layer.get_buffer(name)))
    with refused(f"experts.{name}{message}"):
        layer(*random_batch(1))


def test_bad_parts_of_a_block_are_named():
    x, block = random_batch(1)[0], random_block()
    with refused("router.selection_bias is torch.bfloat16"):
        wd.Router(block.router.weights, K, selection_bias=x[0, :E])(x)
    with refused("top_k is 9"):
        wd.Router(block.router.weights, E + 1)(x)
    with refused("shared_gate has shape [8]"):
        wd.Block(block.router, block.experts, block.shared, x[0, :8])(x)
    for kernel in ("auto", "grouped"):
        with refused("router.num_experts is 4"):
            wd.Block(wd.Router(block.router.weights[:4], K), block.experts.with_kernel(kernel))(x)


def test_unknown_names_are_refused_with_the_choices():
    with refused("format is 'fp3'; it must be one of bf16"):
        random_experts(format="fp3")
    with refused("activation is 'mish'"):
        random_experts(activation="mish")
    with refused("scoring is 'tanh'"):
        wd.Router(None, 2, scoring="tanh")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_mixed_devices_are_named():
    x, ids, weights = random_batch(2, "cuda")
    with refused("experts.up.weights is on cpu"):
        random_experts("cpu")(x, ids, weights)
    with refused("ids is on cpu"):
        random_experts("cuda")(x, ids.cpu(), weights)


def test_gradients_are_refused_not_dropped():
    block, (x, ids, weights) = random_block(), random_batch(2)
    trained = random_experts()
    trained.up.weights.requires_grad_()
    outputs = [trained(x, ids, weights), block.experts(x, ids, weights.clone().requires_grad_())]
    x.requires_grad_()
    for output in [*outputs, block(x), block.router(x)[1]]:
        with pytest.raises(RuntimeError, match="no backward pass"):
            output.sum().backward()
    with pytest.raises(RuntimeError, match="no backward pass"):
        wd.ops.experts_out(x, ids, weights, trained.tensors(), trained.encoded_options, torch.empty_like(x))


@pytest.mark.parametrize("part", ["experts", "router", "shared"])
def test_weights_on_the_meta_device_are_refused(device, part):
    block = random_block(device)
    getattr(block, part).to("meta")
    with pytest.raises(wd.InvalidArgumentError, match=f"{part} is on meta"):
        block(random_batch(2, device)[0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU to use")
def test_adapters_give_the_librarys_own_reason_for_having_no_gpu():
    with pytest.raises(wd.Error) as refusal:
        abi.lib.wd_check_cuda()
    assert device_obstacle("cuda") == str(refusal.value)
    assert device_obstacle("cpu") is None
