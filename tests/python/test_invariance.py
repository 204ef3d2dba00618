import pytest
import torch
from layers import H, random_batch, random_block, random_experts
from tiny_models import tiny_model

import warpdecode as wd
from warpdecode import abi, options


@pytest.fixture
def invariant():
    before = wd.is_batch_invariant()
    wd.set_batch_invariant(True)
    yield
    wd.set_batch_invariant(before)


@pytest.mark.usefixtures("invariant")
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_a_token_has_the_same_bits_in_any_batch(device, format):
    # Enough experts that the default would change kernels with the batch.
    router = wd.Router(torch.randn(96, H).to(device, torch.bfloat16), 4)
    block, x = wd.Block(router, random_experts(device, format, experts=96)), random_batch(300, device)[0]
    together = block(x)
    for first, count in ((0, 1), (63, 1), (5, 7), (20, 17), (200, 70)):
        assert torch.equal(block(x[first : first + count]), together[first : first + count])


@pytest.mark.usefixtures("invariant")
def test_a_models_block_gives_a_token_the_same_bits_in_prefill_and_decode(device):
    model = tiny_model("qwen2", device)
    wd.accelerate(model)
    block = model.model.layers[-1].mlp
    x = torch.randn(1, 300, model.config.hidden_size).to(device, torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(block(x[:, 123:124]), block(x)[:, 123:124])


@pytest.mark.usefixtures("invariant")
def test_the_setting_reaches_the_library(monkeypatch):
    block, x, seen = random_block(), random_batch(1)[0], []
    monkeypatch.setattr(abi.lib, "wd_block_forward", lambda context, *_: seen.append(context.batch_invariant))
    for on in (True, False):
        wd.set_batch_invariant(on)
        block(x)
        assert seen[-1] == on == wd.is_batch_invariant()


def test_the_environment_takes_only_0_or_1(monkeypatch):
    for text, expected in (("", False), ("0", False), ("1", True)):
        monkeypatch.setenv("WARPDECODE_BATCH_INVARIANT", text)
        assert options._batch_invariance_from_environment() is expected
    monkeypatch.setenv("WARPDECODE_BATCH_INVARIANT", "yes")
    with pytest.raises(wd.InvalidArgumentError, match="WARPDECODE_BATCH_INVARIANT is 'yes'"):
        options._batch_invariance_from_environment()
