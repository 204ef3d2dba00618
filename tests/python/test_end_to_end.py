import pytest
import torch
import transformers
from layers import assert_close

import end_to_end
from end_to_end_model import Decoder, attention_half, moe_half, random_model, with_backend


@pytest.mark.parametrize("backend", end_to_end.IN_PLACE)
@torch.no_grad()
def test_the_timed_step_is_the_models_own(device, backend):
    model = random_model("tiny", device)
    decoder = Decoder(model, batch=2, context=8)
    cache = transformers.DynamicCache()
    for index, (layer, own) in enumerate(zip(model.model.layers, decoder.caches, strict=True)):
        layer.self_attn.layer_idx = index
        cache.update(own.keys[:, :, :-1], own.values[:, :, :-1], index)
    expected = model(decoder.tokens, past_key_values=cache).logits
    assert_close(decoder.step(with_backend(model, backend), attention_half, moe_half), expected, 1e-2)


def test_a_run_can_leave_out_back_ends_but_not_all_the_stock_ones(capsys):
    arguments = "--model tiny --device cpu --batches 1 --contexts 8 --sections decode --steps 1 --formats bf16-packed"
    with torch.compiler.set_stance("force_eager"):
        rows = end_to_end.main([*arguments.split(), "--in-place", "grouped_mm"])
    assert [row["backend"] for row in rows[1:]] == ["none", "grouped_mm", "bf16-packed"]
    with pytest.raises(SystemExit):
        end_to_end.main([*arguments.split(), "--in-place", "bf16"])
    assert "--in-place needs one of grouped_mm and batched_mm" in capsys.readouterr().err


def test_every_section_reports_every_back_end(capsys):
    arguments = "--model tiny --device cpu --batches 2 --contexts 8 --formats fp8 --steps 1 --prefill 70 --crossover 4"
    with torch.compiler.set_stance("force_eager"):
        rows = end_to_end.main(arguments.split())
    assert not any("error" in row for row in rows)
    found = {(row["section"], row["backend"]) for row in rows[1:]}
    assert {name for section, name in found if section == "decode"} == {"none", "fp8", *end_to_end.IN_PLACE}
    assert {("prefill", "grouped_mm"), ("prefill", "bf16"), ("prefill", "fp8"), ("crossover", "fp8")} <= found
    assert "| 8 | 2 | fp8 |" in capsys.readouterr().out
