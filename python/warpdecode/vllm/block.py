"""vLLM's MoE runner, with the router, the experts and the shared expert as one call of the library."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from .. import _forward, abi
from .._operands import MaybeTensor, flatten
from .._unfit import UnfitError, require
from ..options import ExpertsOptions, RoutingRule, encode
from . import dense
from .reviewed import reason_of, require_plain, require_reviewed

logger = init_logger("vllm.warpdecode")

# vLLM pads no smaller batch, and a larger one reads nearly every expert as it is.
_PADDING_COSTS = range(3, 257)
_MOST_GROUPS = 32


def hide_padding(rows: Tensor) -> Tensor:
    """Makes the rows that pad a graph's batch choose the first row's experts, so that no others are read for them."""
    is_padding = get_moe_padding_mask(len(rows)) if len(rows) in _PADDING_COSTS else None
    return rows if is_padding is None else torch.where(is_padding[:, None], rows[:1], rows)


@functools.cache
def _shared_options(format: str) -> str:
    return encode(ExpertsOptions(format))


def _selection_bias(router: Any) -> MaybeTensor:
    return getattr(router, "e_score_correction_bias", None)


def _rule(router: Any, experts: int, output_scale: float) -> RoutingRule:
    require_reviewed(router, "_compute_routing", "_select_experts")
    require(getattr(router, "custom_routing_function", None) is None, "the model has a routing function of its own")
    by_token = getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None
    require(not by_token, "routing depends on the token's id")
    require(router.scoring_func in ("softmax", "sigmoid"), f"the router's scores are {router.scoring_func}")
    require(experts <= abi.MAX_EXPERTS, f"there are {experts} experts, and the router's limit is {abi.MAX_EXPERTS}")
    has_bias = _selection_bias(router) is not None
    is_grouped = getattr(router, "use_grouped_topk", hasattr(router, "topk_group"))
    groups, kept = (router.num_expert_group, router.topk_group) if is_grouped else (1, 1)
    require(groups < experts and experts % groups == 0 and groups <= _MOST_GROUPS, "the experts' groups are uneven")
    # vLLM's plain top-k has no scale.
    scale = output_scale * (router.routed_scaling_factor if is_grouped or has_bias else 1.0)
    group_score = "top2_sum" if has_bias else "max"
    return RoutingRule(router.top_k, router.scoring_func, router.renormalize, scale, groups, kept, group_score)


def _fp32(bias: MaybeTensor) -> MaybeTensor:
    return None if bias is None else bias.detach().float()


def _gate_weights(gate: Any) -> Tensor:
    require_plain(gate, "forward")
    is_plain = type(gate.quant_method).__name__ == "UnquantizedLinearMethod" and not gate.skip_bias_add
    require(is_plain and gate.weight.shape == (gate.output_size, gate.input_size), "the router is quantised")
    weights: Tensor = gate.weight
    return weights


class MoERunner(moe_runner.MoERunner):
    """`obstacle` says why vLLM keeps the router and the shared expert, or is None."""

    obstacle: str | None = "its weights have not been loaded"
    is_reported_by_model = False

    @property
    def experts_obstacle(self) -> str | None:
        return getattr(self.routed_experts, "obstacle", "the model has experts of its own class")

    def _shared(self) -> tuple[list[MaybeTensor], str, MaybeTensor]:
        if self._shared_experts is None:
            return [], "", None
        module = self._shared_experts._layer
        format, inward, up, down = dense.mlp(module, self.moe_config.tp_size * self.moe_config.ep_size)
        require(not module.down_proj.reduce_results, "the shared expert sums its own result over the ranks")
        require(module.down_proj.input_size_per_partition % 8 == 0, "the shared expert's width is not a multiple of 8")
        gate = getattr(module, "expert_gate", None)
        require(gate is None or gate.bias is None, "the shared expert's gate has a bias")
        return flatten(inward, up, down), _shared_options(format), None if gate is None else _gate_weights(gate)[0]

    def arguments(self, gate: Any, adds_bias: bool = True) -> tuple[Any, ...]:
        """What `_forward.block` takes after x. With no gate, it needs logits."""
        weights, bias = (None, None) if gate is None else (_gate_weights(gate), _fp32(gate.bias) if adds_bias else None)
        router = [weights, bias, _fp32(_selection_bias(self.router))]
        return router, self.encoded_rule, *self.routed_experts.operands(), *self._shared()

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        try:
            require(not self.experts_obstacle, str(self.experts_obstacle))
            require_reviewed(super(), "forward", "_forward_impl", "_apply_quant_method")
            transforms = self.routed_input_transform, self.routed_output_transform
            require(transforms == (None, None), "the experts work in a space of their own")
            require(not self._fse_fuse_gate, "the shared expert's gate is fused into the router")
            weighs_input = self.routed_experts.apply_router_weight_on_input
            require(not weighs_input or self.routed_scaling_factor == 1, "the input is weighed, and the output scaled")
            self.encoded_rule = encode(_rule(self.router, self.moe_config.num_experts, self.routed_scaling_factor))
            self.arguments(self.gate)
            self.obstacle = None
        except (UnfitError, AttributeError) as error:
            self.obstacle = reason_of(error)
        if not self.is_reported_by_model:
            report([self])

    def forward(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        input_ids: MaybeTensor = None,
        shared_experts_input: MaybeTensor = None,
    ) -> Any:
        if self.obstacle is not None or shared_experts_input is not None:
            return super().forward(hidden_states, router_logits, input_ids, shared_experts_input)
        # vLLM's own operator, which keeps `_forward_impl` from the compiler.
        y = torch.ops.vllm.moe_forward(hidden_states, router_logits, None, input_ids, self._encode_layer_name(), 0)
        return self._maybe_reduce_final_output(y, None, False)

    def _in_parts(self, x: Tensor, logits: Tensor, input_ids: MaybeTensor) -> Any:
        """The block's result by vLLM's own router and shared expert."""
        result = super()._forward_impl(x, logits, x, input_ids)
        shared, routed = result if isinstance(result, tuple) else (None, result)
        routed = routed if self.routed_scaling_factor == 1 else routed * self.routed_scaling_factor
        return routed if shared is None else shared + routed

    def _forward_impl(self, x: Tensor, logits: Tensor, shared_input: MaybeTensor, input_ids: MaybeTensor = None) -> Any:
        if self.obstacle is not None or shared_input is not None:
            return super()._forward_impl(x, logits, shared_input, input_ids)
        try:
            arguments = self.arguments(self.gate)
        except UnfitError:  # a module has got a hook, or been replaced, since loading
            return self._in_parts(x, logits, input_ids)
        if self.gate is None:
            y, ids, _ = _forward.block(x, *arguments, logits=hide_padding(logits))  # type: ignore[misc]
        else:
            y, ids, _ = _forward.block(hide_padding(x), *arguments)
        if self.router.capture_fn is not None:
            self.router.capture_fn(ids.int())
        if self.router._routing_replay_out is not None:
            self.router._routing_replay_out[: len(ids)].copy_(ids)
        return y


def _verdict(runner: MoERunner) -> str:
    if runner.experts_obstacle:
        return f"leaves MoE blocks to vLLM ({runner.experts_obstacle})"
    format = runner.routed_experts.format
    if runner.obstacle:
        return f"runs the routed experts in {format}, and leaves the rest of their blocks to vLLM ({runner.obstacle})"
    return f"runs whole MoE blocks in {format}"


def report(runners: Iterable[MoERunner], *others: str) -> None:
    logger.info_once("warpdecode %s", "; ".join([*dict.fromkeys(map(_verdict, runners)), *others]))
