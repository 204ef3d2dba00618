"""What keeps the plugin from acting on code, or a compiled graph, that it was not made for."""

import functools
import importlib
import logging
import sys

import pytest
from test_layers import build, check_layer, new_layer
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from warpdecode import vllm as plugin
from warpdecode._reviews import digest_of
from warpdecode.vllm import experts as routed
from warpdecode.vllm import models, reviewed


def test_what_the_plugin_stands_in_for_has_been_reviewed():
    """For a new release: read each function that this names, and add its digest to reviewed.json."""
    others = ("cohere2_moe", "deepseek_v2", "ernie45_moe", "hy_v3", "llama", "step3p5")
    for name in [*models.MODULES.values(), *(f"vllm.model_executor.models.{other}" for other in others)]:
        importlib.import_module(name)
    for name in ("attention.backends.triton_attn", "worker.gpu.model_runner", "worker.gpu.model_states.default"):
        importlib.import_module(f"vllm.v1.{name}")
    found = {}
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.")]:
        for name in reviewed.DIGESTS:
            owner, _, member = name.rpartition(".")
            function = getattr(vars(module).get(owner), member, None) if owner else vars(module).get(member)
            if callable(function):
                found.setdefault(name, set()).add(digest_of(function))
    known = {digest for digests in reviewed.DIGESTS.values() for digest in digests}
    assert len(found) > 60
    assert {name: digests for name, digests in found.items() if not digests & known} == {}


def patch(monkeypatch, owner, method):
    stock = getattr(owner, method)
    monkeypatch.setattr(owner, method, functools.wraps(stock)(lambda *given, **named: stock(*given, **named)))


@pytest.mark.parametrize(("owner", "method"), [(FusedTopKRouter, "_compute_routing"), (MoERunner, "_forward_impl")])
def test_a_changed_runner_or_router_keeps_its_own_code(config, owner, method, monkeypatch, library_calls):
    patch(monkeypatch, owner, method)
    layer, experts = build()
    assert f".{method} is not code that the plugin knows" in layer.obstacle
    check_layer(layer, experts, config)
    assert library_calls == [("experts", 5)]


@pytest.mark.usefixtures("config")
def test_weights_that_are_made_in_another_way_are_left_alone(monkeypatch):
    patch(monkeypatch, UnquantizedFusedMoEMethod, "create_weights")
    assert "create_weights is not code that the plugin knows" in new_layer().routed_experts.obstacle


@pytest.mark.parametrize(
    ("module", "is_plain"),
    [
        *((f"vllm.models.{name}", True) for name in ("qwen3_5", "deepseek_v32", "mistral.mistral_large4")),
        *((f"vllm.models.{name}", False) for name in ("kimi_k3", "glm5next", "minimax_m3", "absent")),
        ("another_plugin.model", False),
    ],
)
def test_models_that_reach_into_their_back_end_keep_it(module, is_plain):
    assert routed._is_plain_model(module) == is_plain


def test_a_graph_that_stock_vllm_compiled_is_not_reused(config):
    stock = aot_compile_hash_factors(config)
    new_layer()
    assert aot_compile_hash_factors(config) != stock


def test_another_plugins_layers_are_left_alone(monkeypatch, caplog):
    monkeypatch.setitem(op_registry_oot, "MoERunner", MoERunner)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    plugin.register()
    assert op_registry_oot["MoERunner"] is MoERunner
    assert "another plugin has replaced" in caplog.text
