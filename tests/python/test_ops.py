import pytest
import torch
from layers import (
    TOLERANCE,
    E,
    H,
    I,
    K,
    assert_close,
    random_batch,
    random_block,
    random_experts,
    random_matrices,
    reference_block,
    reference_experts,
    row_errors,
)

import warpdecode as wd

KERNELS = ["auto", "scalar", "grouped"]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("format", wd.format_names())
def test_experts_in_every_format(device, format, kernel):
    layer, batch = random_experts(device, format, bias=True, kernel=kernel), random_batch(5, device)
    assert_close(layer(*batch), reference_experts(layer, *batch), TOLERANCE)


@pytest.mark.parametrize("format", wd.format_names())
def test_prefill_is_the_librarys_and_the_plan_names_its_design(device, format):
    layer, batch = random_experts(device, format), random_batch(150, device)
    assert_close(layer(*batch, out_dtype=torch.float32), reference_experts(layer, *batch), TOLERANCE)
    decode, prefill = layer.plan(1, K), layer.plan(150, K, shared=random_experts(device, experts=1))
    assert (decode.chunk_tokens, decode.shared_name, decode.unmet) == (1, None, None)
    assert decode.workspace_bytes < prefill.workspace_bytes
    if batch[0].is_cuda:
        assert (prefill.name, prefill.shared_name, prefill.chunk_tokens) == ("grouped", "grouped", 150)
        assert layer.with_kernel("grouped").plan(1, K).name == "grouped" != decode.name
    else:
        assert prefill.name.startswith("cpu/") and prefill.chunk_tokens == 150


@pytest.mark.parametrize("kernel", ["auto", "grouped"])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "geglu_tanh"},
        {"activation": "relu2"},
        {"activation": wd.Activation(alpha=1.702, beta=1.0, limit=0.5)},
        {"weight_on_input": True},
    ],
    ids=str,
)
def test_options_reach_the_kernels(device, options, kernel):
    layer, batch = random_experts(device, kernel=kernel, **options), random_batch(4, device)
    assert_close(layer(*batch), reference_experts(layer, *batch), TOLERANCE)


def test_activations_by_value():
    gate, up = torch.tensor(20.0), torch.tensor(-20.0)
    assert wd.Activation(limit=10)(gate, up) == pytest.approx(-99.995, abs=1e-3)
    assert wd.Activation(alpha=1.702, beta=1, limit=7)(gate, up) == pytest.approx(-42, abs=1e-3)
    assert wd.Activation()(torch.tensor(2.0), torch.tensor(-3.0)) == pytest.approx(-5.285, abs=1e-3)


@pytest.mark.parametrize("kernel", ["auto", "grouped"])
def test_ids_that_name_no_expert_are_skipped(device, kernel):
    layer, (x, _, weights) = random_experts(device, kernel=kernel), random_batch(4, device)
    ids = torch.tensor([[2, -1], [E, 2**32 + 3], [5, 5], [-(2**63), 0]], device=device)
    weights[0, 1] = torch.nan
    y = layer(x, ids, weights)
    assert not y[1].any()
    assert_close(y, reference_experts(layer, x, ids, weights), TOLERANCE)


@pytest.mark.parametrize("kernel", ["auto", "grouped"])
def test_no_tokens(device, kernel):
    batch = random_batch(0, device)
    assert random_experts(device, kernel=kernel)(*batch).shape == (0, H)
    assert random_block(device, kernel=kernel)(batch[0]).shape == (0, H)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes_and_strides_of_the_batch(device, dtype):
    layer, (x, ids, weights) = random_experts(device), random_batch(3, device)
    weights = weights[:1].bfloat16().expand(3, K)
    y = layer(x.to(dtype).T.contiguous().T, ids.int().repeat(1, 3)[:, :K], weights)
    assert y.dtype == dtype
    assert_close(y, reference_experts(layer, x, ids, weights))
    assert layer(x, ids, weights, out_dtype=dtype).dtype == dtype


@pytest.mark.parametrize("kernel", ["auto", "grouped"])
@pytest.mark.parametrize(("gate", "up"), [(slice(I), slice(I, None)), (slice(0, None, 2), slice(1, None, 2))])
def test_fused_weights_are_read_in_place(device, gate, up, kernel):
    fused, batch = random_matrices(2 * I, H, device), random_batch(3, device)
    layer = wd.Experts(fused[:, gate], fused[:, up], random_matrices(H, I, device), kernel=kernel)
    layer(*batch)
    fused.copy_(random_matrices(2 * I, H, device))
    assert layer.gate.weights.data_ptr() == fused.data_ptr()
    assert_close(layer(*batch), reference_experts(layer, *batch), TOLERANCE)


def test_grouped_sigmoid_routing_from_x_and_from_logits(device):
    x, matrix = random_batch(6, device)[0], random_matrices(16, H, device, 1)[0]
    bias = torch.randn(16, device=device)
    logits = x.float() @ matrix.float().T
    choice = (logits.sigmoid() + bias).view(-1, 4, 4)
    dropped = choice.topk(2).values.sum(-1).topk(2, largest=False).indices
    expected_ids = choice.scatter(1, dropped[..., None].expand(-1, -1, 4), -torch.inf).flatten(1).topk(3).indices
    expected_weights = 2.5 * torch.nn.functional.normalize(logits.sigmoid().gather(1, expected_ids), p=1)

    rule = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "selection_bias": bias}
    rule |= {"num_groups": 4, "kept_groups": 2, "group_score": "top2_sum"}
    for ids, weights in (wd.Router(matrix, 3, **rule)(x), wd.Router(None, 3, **rule)(logits)):
        assert torch.equal(ids, expected_ids)
        assert_close(weights, expected_weights, 1e-4)


@pytest.mark.parametrize("kernel", ["auto", "grouped"])
@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_block(device, format, kernel):
    block, x = random_block(device, format, kernel=kernel), random_batch(6, device)[0]
    assert_close(block(x.view(2, 3, H)), reference_block(block, x).view(2, 3, H), TOLERANCE)


@pytest.mark.parametrize("format", wd.format_names())
def test_quantising_loses_what_its_bits_allow(device, format):
    weights = random_matrices(I, H, device)
    error = row_errors(wd.dequantize(wd.quantize(weights, format), format), weights).mean()
    lowest, highest = (0, 0) if "bf16" in format else (0.01, 0.04) if "8" in format else (0.05, 0.14)
    assert lowest <= error <= highest


def test_casting_a_module_leaves_its_weights_alone(device):
    layer, batch = random_experts("cpu", "fp8"), random_batch(2, device)
    expected = layer.to(device)(*batch)
    assert torch.equal(layer.half().to(torch.bfloat16)(*batch), expected)


@pytest.mark.parametrize("kernel", ["auto", "grouped"])
@pytest.mark.parametrize("shard", ["tensor_shard", "expert_shard"])
@pytest.mark.parametrize("format", wd.format_names())
def test_uneven_shards_of_shards_sum_to_the_whole(device, format, shard, kernel):
    layer, batch = random_experts(device, format, bias=True, kernel=kernel), random_batch(4, device)
    halves = [getattr(layer, shard)(rank, 2) for rank in range(2)]
    ways = 2 if (format, shard) == ("bf16-packed", "tensor_shard") else 3  # it is cut by 32 neurons
    parts = [getattr(half, shard)(rank, ways) for half in halves for rank in range(ways)]
    total = sum(part(*batch, out_dtype=torch.float32) for part in parts)
    assert_close(total, reference_experts(layer, *batch), TOLERANCE)
