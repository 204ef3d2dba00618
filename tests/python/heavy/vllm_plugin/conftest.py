"""vLLM's environment, which must be set before it is imported. With a GPU, test_gpu.py runs in place of the others."""

import logging
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

_HERE = Path(__file__).parent
_ON_GPU = torch.cuda.device_count() > 0
collect_ignore = [file.name for file in _HERE.glob("test_*.py") if (file.name == "test_gpu.py") != _ON_GPU]

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_ALLOW_INSECURE_SERIALIZATION="1",  # the tests send functions to their own workers
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
)

if not _ON_GPU:
    _SITE = tempfile.TemporaryDirectory()
    _INFO = Path(_SITE.name, "cpu_rig-0.dist-info")
    _INFO.mkdir()
    (_INFO / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_rig\nVersion: 0\n")
    (_INFO / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_rig = cpu_rig:register\n")
    sys.path.append(_SITE.name)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), _SITE.name, str(_HERE)])),
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
    )


@pytest.fixture
def said():
    """The plugin's lines in vLLM's log."""
    from vllm.logger import _print_info_once

    lines, logger = [], logging.getLogger("vllm.warpdecode")
    _print_info_once.cache_clear()
    # A filter, since vLLM drops a handler when it sets up its log.
    logger.addFilter(keep := lambda record: lines.append(record.getMessage()))
    yield lines
    logger.removeFilter(keep)


@pytest.fixture
def repeats(monkeypatch):
    """The size of each batch whose inputs were reused."""
    from warpdecode.vllm.repeats import Repeats

    sizes, repeat = [], Repeats._repeat

    def record(self, scheduled, batch):
        sizes.append(scheduled.total_num_scheduled_tokens)
        repeat(self, scheduled, batch)

    monkeypatch.setattr(Repeats, "_repeat", record)
    return sizes


@pytest.fixture
def config(tmp_path, monkeypatch):
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    # A GPU has a back end for every layer, and the CPU's takes few.
    choice = method.UnquantizedMoeBackend.TRITON, None
    monkeypatch.setattr(method, "select_unquantized_moe_backend", lambda **_: choice)
    with set_current_vllm_config(config := VllmConfig()):
        distributed.init_distributed_environment(1, 0, (tmp_path / "store").as_uri(), 0, backend="gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        yield config
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
