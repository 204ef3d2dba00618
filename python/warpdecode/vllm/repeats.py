"""Steps whose batch is that of the step before. Only their tokens, lengths and new pages need preparing.

vLLM builds every step's inputs afresh, which takes its host longer than a small batch takes the library.
"""

import contextlib
import dataclasses
import functools
import sys
from typing import Any

import torch
from vllm.logger import init_logger

from .._unfit import UnfitError, require
from .reviewed import reason_of, require_reviewed

logger = init_logger("vllm.warpdecode")

_RUNNERS = "vllm.v1.worker.gpu.model_runner"  # importing it may start CUDA, so only a worker has it
_SKIPPED = "execute_model", "gather_batch_req_state", "prepare_inputs", "prepare_attn"
_ABSENT = "pcp_manager", "ubatch_runner", "batch_sharder", "fast_prefill", "encoder_cache", "lora_config"


class Repeats:
    """Stands in for one model runner's `execute_model`."""

    def __init__(self, runner: Any) -> None:
        """Raises UnfitError."""
        require_reviewed(runner, *_SKIPPED, "sample")
        require_reviewed(runner.sampler, "__call__")
        require_reviewed(runner.model_state, "prepare_inputs", "prepare_attn", "preprocess_state")
        for name in _ABSENT:
            require(getattr(runner, name) is None, f"its runner has a {name}")
        require(runner.model_state.rope_state is None and not runner.uses_inputs_embeds, "an input is not a token")
        require(runner.vllm_config.ec_transfer_config is None, "an encoder connector is on")
        # The sampler gets views of the input buffers, which a stranger's code might keep.
        is_vllms = (type(one).__module__.startswith("vllm.") for one in runner.sampler.logits_processors)
        require(all(is_vllms), "a custom logits processor is loaded")

        self._runner, self._execute, self._kernels = runner, runner.execute_model, sys.modules[_RUNNERS]
        self._graph: Any = None  # that the last step replayed
        self._state: Any = None  # that it left for the sampler, if it can be repeated
        self._tokens: dict[str, int] = {}

    def run_fullgraph(self, graph: Any) -> Any:
        self._graph, manager = graph, self._runner.cudagraph_manager
        return type(manager).run_fullgraph(manager, graph)

    def execute_model(self, scheduled: Any, *rest: Any, **named: Any) -> Any:
        is_real = len(rest) <= 1 and not named.get("dummy_run")
        changes = scheduled.scheduled_new_reqs or scheduled.finished_req_ids or scheduled.preempted_req_ids
        if is_real and self._state is not None and not changes and scheduled.num_scheduled_tokens == self._tokens:
            return self._repeat(scheduled)
        self._graph = self._state = None
        output = self._execute(scheduled, *rest, **named)
        if is_real and self._graph is not None and self._runner.model.whole_graphs.get(self._graph.num_tokens):
            state = self._runner.execute_model_state
            if not state.input_batch.has_prefill:
                self._state, self._tokens = state, dict(scheduled.num_scheduled_tokens)
        return output

    @torch.inference_mode()
    def _repeat(self, scheduled: Any) -> None:
        runner, batch = self._runner, self._state.input_batch
        requests, buffers, rows = runner.req_states, runner.input_buffers, batch.idx_mapping
        runner.update_requests(scheduled)
        self._kernels.prepare_pos_seq_lens(
            rows, batch.query_start_loc, requests.num_computed_tokens.gpu, buffers.positions, buffers.seq_lens
        )
        self._kernels.combine_sampled_and_draft_tokens(
            buffers.input_ids,
            rows,
            requests.last_sampled_tokens,
            batch.query_start_loc,
            batch.seq_lens,
            requests.prefill_len.gpu,
            requests.draft_tokens,
            batch.cu_num_logits,
            batch.num_reqs,
        )
        # The library finds a token's slot from its length, and reads no page that has left a sliding window.
        if any(scheduled.scheduled_cached_reqs.new_block_ids):
            runner.block_tables.apply_staged_writes()
            runner.prepare_attn(batch)
        self.run_fullgraph(self._graph)

        computed = requests.num_computed_tokens_np[batch.idx_mapping_np]
        lengths = batch.seq_lens_cpu_upper_bound.numpy().copy()
        lengths[: batch.num_reqs] = computed + 1
        batch = dataclasses.replace(
            batch,
            num_computed_tokens_np=computed,
            seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
            has_structured_output_reqs=scheduled.has_structured_output_requests,
            logits_indices=slice(batch.num_reqs),  # three gathers become views
        )
        runner.execute_model_state = self._state._replace(input_batch=batch, finished_req_ids=set())


def _attach(runner: Any) -> None:
    try:
        repeats = Repeats(runner)
    except (UnfitError, AttributeError) as error:
        logger.info_once("warpdecode leaves each step's inputs to vLLM (%s)", reason_of(error))
    else:
        runner.execute_model, runner.cudagraph_manager.run_fullgraph = repeats.execute_model, repeats.run_fullgraph


@functools.cache
def _watch(kind: Any) -> None:
    capture = kind.capture_model

    def capture_model(runner: Any, *rest: Any, **named: Any) -> Any:
        vars(runner).pop("execute_model", None)
        size = capture(runner, *rest, **named)
        if any(getattr(runner.model, "whole_graphs", {}).values()) and not named.get("profile_only"):
            _attach(runner)
        return size

    kind.capture_model = capture_model


def watch_runners() -> None:
    """vLLM has no way to extend its runner, and a model does not see it. So this waits for one to capture graphs."""
    with contextlib.suppress(KeyError, AttributeError):  # a release that moves them prepares its own inputs
        _watch(sys.modules[_RUNNERS].GPUModelRunner)
