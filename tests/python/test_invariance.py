import pytest
import torch
from layers import H, random_batch, random_block, random_experts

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
    block, x = wd.Block(router, random_experts(device, format, experts=96)), random_batch(64, device)[0]
    together = block(x)
    for first, count in ((0, 1), (63, 1), (5, 7), (20, 17)):
        assert torch.equal(block(x[first : first + count]), together[first : first + count])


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
