import pytest
import torch
import transformers

from warpdecode import abi

transformers.logging.disable_progress_bar()
torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length, which takes most of a test's time

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def library_calls(monkeypatch):
    """Each forward call that reaches the C library, as ("block" or "experts", tokens)."""
    calls, forward = [], abi.lib.wd_block_forward

    def record(context, block, batch):
        if batch.tokens:
            calls.append(("block" if block.router else "experts", batch.tokens))
        return forward(context, block, batch)

    monkeypatch.setattr(abi.lib, "wd_block_forward", record)
    return calls
