"""The environment of vLLM on a CPU, which must be set before vLLM is imported, and an engine-less rank."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

_SITE = tempfile.TemporaryDirectory()
_INFO = Path(_SITE.name, "cpu_rig-0.dist-info")
_INFO.mkdir()
(_INFO / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_rig\nVersion: 0\n")
(_INFO / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_rig = cpu_rig:register\n")
sys.path.append(_SITE.name)

os.environ.update(
    PYTHONPATH=os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), _SITE.name, str(Path(__file__).parent)])),
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_ALLOW_INSECURE_SERIALIZATION="1",  # the tests send functions to their own workers
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
)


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
