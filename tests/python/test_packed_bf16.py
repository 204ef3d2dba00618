import contextlib

import pytest
import torch
from layers import E, H, I, assert_close, random_batch, random_matrices, reference_experts
from tiny_models import tiny_model

import packed_size
import warpdecode as wd

FORMAT = "bf16-packed"


def bits(tensor):
    return tensor.view(torch.int16)


def with_outliers(weights):
    """Rows with one huge weight, and rows with more tiny ones than a record holds."""
    weights[:, ::7, 5] = 3
    weights[:, ::32, 8::32] *= 2.0**-30
    return weights


def always_packed(parts, **options):
    """However many exceptions they have."""
    return wd.Experts(*(wd.quantize(weights, FORMAT) for weights in parts), format=FORMAT, **options)


def noise_like(weights):
    return torch.randint(-(2**15), 2**15, weights.shape, dtype=torch.int16).view(torch.bfloat16).to(weights.device)


def test_every_bit_pattern_comes_back(device):
    ordered = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    weights = torch.stack([ordered, ordered[torch.randperm(2**16)]]).view(2, 64, 1024).view(torch.bfloat16).to(device)
    assert torch.equal(bits(wd.dequantize(wd.quantize(weights, FORMAT), FORMAT)), bits(weights))


def test_the_measured_size_is_the_real_one(device):
    weights = with_outliers(random_matrices(2 * I, H, device))[:, ::2]
    packing, packed = wd.measure_packing(weights), wd.quantize(weights, FORMAT)
    assert packing.most_row_exceptions >= H // 32
    assert packing.gains is False  # smaller, but with too many exceptions to be faster
    assert wd.measure_packing(random_matrices(2 * I, H, device)[:, ::2]).gains
    used = (packed.weights, packed.scales, packed.exceptions, packed.exception_list[packed.exception_list != 0])
    assert packing.packed_bytes == sum(plane.nbytes for plane in used)
    assert packing.packed_bytes < 0.78 * weights.nbytes
    assert torch.equal(bits(wd.dequantize(packed, FORMAT)), bits(weights))


@pytest.mark.parametrize("kernel", ["auto", "grouped"])
@pytest.mark.parametrize("shard", ["tensor_shard", "expert_shard"])
def test_exceptions_reach_shards(device, shard, kernel):
    parts = [random_matrices(*shape, device) for shape in ((I, H), (I, H), (H, I))]
    for weights in parts:
        weights[:, ::16] *= 2.0**-30
        weights[:, ::16, 8::32] = torch.randn_like(weights[:, ::16, 8::32])  # exceptions that decide the output
    plain, batch = wd.Experts(*parts, kernel=kernel), random_batch(6, device)
    packed = always_packed(parts, kernel=kernel)
    assert packed.down.exception_list.any() and plain.quantized(FORMAT).options.format == "bf16"
    total = sum(getattr(packed, shard)(rank, 3)(*batch, out_dtype=torch.float32) for rank in range(3))
    assert_close(total, reference_experts(plain, *batch), 2e-2)


def test_experts_that_would_not_gain_stay_bf16(device):
    parts = [random_matrices(*shape, device) for shape in ((I, H), (I, H), (H, I))]
    assert wd.Experts(*parts).gains_by_packing()
    narrow = wd.Experts(parts[0][:, :40], parts[1][:, :40], parts[2][:, :, :40])
    assert narrow.quantized(FORMAT).options.format == "bf16"
    parts[2][E - 1] = noise_like(parts[2][0])
    kept = wd.Experts(*parts).quantized(FORMAT)
    assert kept.options.format == "bf16" and torch.equal(bits(kept.down.weights), bits(parts[2]))


def test_accelerate_frees_what_it_packs_and_keeps_the_rest(device):
    model = tiny_model("qwen3", device)
    first, second = (layer.mlp for layer in model.model.layers[:2])
    original, kept = first.experts.down_proj.clone(), second.experts
    kept.down_proj.data[0, :, ::2] *= 2.0**-40
    report = wd.accelerate(model, FORMAT)
    assert [(entry.replaced, entry.format) for entry in report.entries[:2]] == [("block", FORMAT), ("block", "bf16")]
    assert second.experts is kept
    assert not any(tensor.dtype == torch.bfloat16 for tensor in first.experts.state_dict().values())
    assert torch.equal(bits(wd.dequantize(first.experts.down, FORMAT)), bits(original))


def test_a_packed_layer_compiles_whole(device):
    parts = [with_outliers(random_matrices(*shape, device)) for shape in ((I, H), (I, H), (H, I))]
    packed, batch = always_packed(parts), random_batch(3, device)
    assert torch.equal(torch.compile(packed, fullgraph=True, backend="aot_eager")(*batch), packed(*batch))


def test_layers_with_different_exceptions_have_the_same_shapes(device):
    plain, rough = random_matrices(I, H, device), random_matrices(I, H, device)
    rough[:, 0, :5] *= 2.0**-30
    assert wd.measure_packing(rough).exception_list_bytes > wd.measure_packing(plain).exception_list_bytes
    assert wd.quantize(rough, FORMAT).exception_list.shape == wd.quantize(plain, FORMAT).exception_list.shape


def test_bad_packed_input_is_named(device):
    with pytest.raises(wd.InvalidArgumentError, match="has 40 columns; bf16-packed needs a multiple of 32"):
        wd.quantize(random_matrices(8, 40, device), FORMAT)
    with pytest.raises(wd.InvalidArgumentError, match=r"call warpdecode\.quantize"):
        wd.ops.quantize(random_matrices(8, 32, device), f'{{"format": "{FORMAT}"}}')
    packed = wd.quantize(random_matrices(8, 32, device), FORMAT)
    with pytest.raises(wd.InvalidArgumentError, match=r"projection\.exceptions is missing"):
        wd.dequantize(wd.Projection(packed.weights, packed.scales), FORMAT)


def test_the_size_report_covers_a_checkpoint(tmp_path, capsys):
    model = tiny_model("qwen3")
    model.save_pretrained(tmp_path)
    total = packed_size.main([str(tmp_path), "--device=cpu", f"--sample={tmp_path / 'sample'}"])
    assert total.weights == sum(part.numel() for name, part in model.named_parameters() if ".experts." in name)
    assert 1.5 * total.weights < total.packed_bytes < 2 * total.weights
    assert (tmp_path / "sample").stat().st_size > 2**20 and "layer 1:" in capsys.readouterr().out


def test_a_checkpoint_is_packed_as_it_loads(tmp_path, device):
    stock = tiny_model("qwen3")
    stock.save_pretrained(tmp_path)
    model = wd.from_pretrained(tmp_path, format=FORMAT, device_map=device)
    assert {entry.format for entry in model.warpdecode_report.entries} == {FORMAT}
    down = wd.dequantize(model.model.layers[0].mlp.experts.down, FORMAT)
    assert torch.equal(bits(down).cpu(), bits(stock.model.layers[0].mlp.experts.down_proj.data))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_packing_when_torchs_cache_holds_the_whole_card():
    weights = torch.randn(128, 2048, 128, device="cuda").bfloat16()
    expected, held = wd.quantize(weights, FORMAT).tensors(), []
    for size in (1 << 30, 1 << 25, 1 << 20):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    held.clear()
    assert torch.equal(wd.quantize(weights, FORMAT).tensors()[0], expected[0])
