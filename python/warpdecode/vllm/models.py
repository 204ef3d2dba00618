"""vLLM's own models, whose batches of one new token a sequence go to the library. The others take vLLM's code."""

import contextlib
import pkgutil
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.custom_op import op_registry_oot

from .._unfit import UnfitError, require
from . import block, experts, plan, repeats, step
from .reviewed import reason_of, require_reviewed

MODULES = {
    name: f"vllm.model_executor.models.{module}"
    for name, module in {
        "Glm4MoeForCausalLM": "glm4_moe",
        "GptOssForCausalLM": "gpt_oss",
        "GraniteMoeForCausalLM": "granitemoe",
        "MiniMaxM2ForCausalLM": "minimax_m2",
        "MixtralForCausalLM": "mixtral",
        "Qwen3MoeForCausalLM": "qwen3_moe",
        "TransformersMoEForCausalLM": "transformers",
    }.items()
}
FAMILIES = {
    "Glm4MoeForCausalLM": plan.Family(),
    "GptOssForCausalLM": plan.Family(attention="attn", router="router"),
    "GraniteMoeForCausalLM": plan.Family(mlp="block_sparse_moe"),
    "MiniMaxM2ForCausalLM": plan.Family(mlp="block_sparse_moe"),
    "MixtralForCausalLM": plan.Family(mlp="block_sparse_moe"),
    "Qwen3MoeForCausalLM": plan.Family(),
}
_OWN_EXPERTS = {
    "GptOssForCausalLM": ":GptOssRoutedExperts",
    "TransformersMoEForCausalLM": ".moe:TransformersRoutedExperts",
}


class _WholeSteps:
    """Mixed into a model. It runs outside the compiled graph, which is that of the model without its head."""

    family: plan.Family
    model: Any

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        self._engine, self._is_outermost = vllm_config, not prefix
        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        self._warm: set[int] = set()
        self._takes_steps = False
        self.whole_graphs: dict[int, bool] = {}  # for each size, whether all its full graphs hold the library's step
        self._runners = [module for module in self.model.modules() if isinstance(module, block.MoERunner)]
        for runner in self._runners:
            runner.is_reported_by_model = True

    def _plan(self) -> plan.Plan | str:
        """The plan, or the reason for none. It is read for each step that is not replayed, so changes are honoured."""
        try:
            plan.require_engine(self._engine)
            require(self._is_outermost, "the model is a part of another")
            require_reviewed(super(), "forward")
            return plan.read(self.model, self.family, self._ranks)
        except (UnfitError, AttributeError) as error:
            return reason_of(error)

    def process_weights_after_loading(self) -> None:
        getattr(super(), "process_weights_after_loading", lambda: None)()
        found = self._plan()
        self._takes_steps = not isinstance(found, str)
        steps = "runs whole decode steps" if self._takes_steps else f"leaves decode steps to vLLM ({found})"
        block.report(self._runners, steps)
        if self._takes_steps:
            repeats.watch_runners()

    def _step(self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor | None) -> Tensor | None:
        context, tokens = get_forward_context(), len(positions)
        # A piecewise graph serves any batch of its size, and vLLM warms it up by a call with no graph. So with graphs
        # on, such a call is vLLM's. The first of each size warms the library up too, and its result is dropped.
        mode = context.cudagraph_runtime_mode
        is_ours = mode == CUDAGraphMode.FULL or self._engine.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
        warms_up = mode == CUDAGraphMode.NONE and tokens not in self._warm
        if not (is_ours or warms_up) or not step.is_decode(context, tokens) or isinstance(found := self._plan(), str):
            return None
        self._warm.add(tokens)
        x = self.model.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        hidden = step.run(found, context, x, positions, self._ranks)
        return hidden if is_ours else None

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **rest: Any,
    ) -> Any:
        if self._takes_steps and not torch.compiler.is_compiling() and is_forward_context_available():
            hidden, tokens = None if rest else self._step(input_ids, positions, inputs_embeds), len(positions)
            if get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.FULL:
                self.whole_graphs[tokens] = hidden is not None and self.whole_graphs.get(tokens, True)
            if hidden is not None:
                return hidden
        return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds, **rest)  # type: ignore[misc]


def _extend_experts(theirs: Any) -> None:
    """A model's own class of experts, which adds only a way to load them."""
    if theirs.__name__ not in op_registry_oot:
        theirs.register_oot(type(theirs.__name__, (experts.RoutedExperts, theirs), {}))


def __getattr__(name: str) -> Any:
    """vLLM's registry asks for a class only where it is needed, since importing a model may start CUDA."""
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    made = pkgutil.resolve_name(f"{MODULES[name]}:{name}")
    if name in _OWN_EXPERTS:
        with contextlib.suppress(ImportError, AttributeError):  # where a release moves them, vLLM keeps them
            _extend_experts(pkgutil.resolve_name(MODULES[name] + _OWN_EXPERTS[name]))
    if name in FAMILIES:
        made = type(made)(name, (_WholeSteps, made), {"family": FAMILIES[name], "__module__": __name__})
    globals()[name] = made
    return made
