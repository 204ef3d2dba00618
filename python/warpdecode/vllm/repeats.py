"""Steps whose batch is that of the step before. Only their tokens, lengths and new pages need preparing.

vLLM builds every step's inputs afresh, which takes its host longer than a small batch takes the library.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from vllm.logger import init_logger

from .._unfit import UnfitError, require
from .captured import Captured
from .reviewed import reason_of, require_reviewed

logger = init_logger("vllm.warpdecode")

_RUNNERS = "vllm.v1.worker.gpu.model_runner"  # importing it may start CUDA, so only a worker has it
_ABSENT = "pcp_manager", "ubatch_runner", "batch_sharder", "fast_prefill", "encoder_cache", "lora_config"
_MOST_CAPTURED_TOKENS = 8  # a larger step hides the host's work


def _require_fit(runner: Any) -> None:
    require_reviewed(runner, "execute_model", "gather_batch_req_state", "prepare_inputs", "prepare_attn", "sample")
    require_reviewed(runner.sampler, "__call__", "sample", "apply_sampling_params", "_sample_random")
    require_reviewed(runner.model_state, "prepare_inputs", "prepare_attn", "preprocess_state")
    for name in _ABSENT:
        require(getattr(runner, name) is None, f"its runner has a {name}")
    require(runner.model_state.rope_state is None and not runner.uses_inputs_embeds, "an input is not a token")
    require(runner.vllm_config.ec_transfer_config is None, "an encoder connector is on")
    # The sampler gets views of the input buffers, which a stranger's code might keep.
    is_vllms = (type(one).__module__.startswith("vllm.") for one in runner.sampler.logits_processors)
    require(all(is_vllms), "a custom logits processor is loaded")


def _advance(runner: Any, batch: Any) -> Any:
    """The positions, lengths and tokens, by vLLM's own kernels."""
    kernels, requests, buffers = sys.modules[_RUNNERS], runner.req_states, runner.input_buffers
    rows, starts = batch.idx_mapping, batch.query_start_loc
    kernels.prepare_pos_seq_lens(rows, starts, requests.num_computed_tokens.gpu, buffers.positions, buffers.seq_lens)
    return kernels.combine_sampled_and_draft_tokens(
        buffers.input_ids,
        rows,
        requests.last_sampled_tokens,
        starts,
        batch.seq_lens,
        requests.prefill_len.gpu,
        requests.draft_tokens,
        batch.cu_num_logits,
        batch.num_reqs,
    )


def _samples_plainly(runner: Any, rows: Any) -> bool:
    """Greedily or with a temperature. Other rules read the host in every step, as FlashInfer's top-k does its seed."""
    sampler = runner.sampler
    has_extras = sampler.compute_nans or sampler.return_sampling_mask or sampler.trace_replay_state is not None
    return not (has_extras or sampler.may_mask_logits[rows].any() or sampler.get_logprobs_dims(rows))


class _Batch:
    """What one step leaves for its repeats."""

    def __init__(self, runner: Any, scheduled: Any, graph: Any) -> None:
        self.tokens, self.graph = dict(scheduled.num_scheduled_tokens), graph
        self.state = runner.execute_model_state
        size = len(self.tokens)
        self.inputs = dataclasses.replace(self.state.input_batch, logits_indices=slice(size))  # gathers become views
        self.advance: Callable[[], Any] = functools.partial(_advance, runner, self.inputs)
        self.sample: Callable[[], Any] | None = None
        if runner.device.type == "cuda" and size <= _MOST_CAPTURED_TOKENS:
            self.advance = Captured(self.advance)
            # With more ranks, the head gathers its logits by a collective.
            if runner.parallel_config.world_size == 1 and _samples_plainly(runner, self.inputs.idx_mapping_np):
                sample = type(runner).sample
                self.sample = Captured(functools.partial(sample, runner, self.state.hidden_states, self.inputs, None))


class Repeats:
    """Stands in for methods of one model runner."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._graph: Any = None  # that the last step replayed
        self._batch: _Batch | None = None

    def run_fullgraph(self, graph: Any) -> Any:
        self._graph, manager = graph, self._runner.cudagraph_manager
        return type(manager).run_fullgraph(manager, graph)

    def execute_model(self, scheduled: Any, *rest: Any, **named: Any) -> Any:
        runner, is_real = self._runner, len(rest) <= 1 and not named.get("dummy_run")
        changes = scheduled.scheduled_new_reqs or scheduled.finished_req_ids or scheduled.preempted_req_ids
        if is_real and self._batch and not changes and scheduled.num_scheduled_tokens == self._batch.tokens:
            return self._repeat(scheduled, self._batch)
        self._graph = self._batch = None
        output = type(runner).execute_model(runner, scheduled, *rest, **named)
        is_whole = is_real and self._graph is not None and runner.model.whole_graphs.get(self._graph.num_tokens)
        if is_whole and not runner.execute_model_state.input_batch.has_prefill:
            self._batch = _Batch(runner, scheduled, self._graph)
        return output

    @torch.inference_mode()
    def _repeat(self, scheduled: Any, batch: _Batch) -> None:
        runner, inputs = self._runner, batch.inputs
        runner.update_requests(scheduled)
        batch.advance()
        # The library finds a token's slot from its length, and reads no page that has left a sliding window.
        if any(scheduled.scheduled_cached_reqs.new_block_ids):
            runner.block_tables.apply_staged_writes()
            runner.prepare_attn(inputs)
        self.run_fullgraph(batch.graph)
        inputs.num_computed_tokens_np = runner.req_states.num_computed_tokens_np[inputs.idx_mapping_np]
        inputs.seq_lens_cpu_upper_bound.numpy()[: inputs.num_reqs] = inputs.num_computed_tokens_np + 1
        inputs.has_structured_output_reqs = scheduled.has_structured_output_requests
        runner.execute_model_state = batch.state._replace(input_batch=inputs, finished_req_ids=set())

    def sample(self, hidden: Any, inputs: Any, grammar: Any) -> Any:
        runner, batch = self._runner, self._batch
        if batch is None or batch.sample is None or inputs is not batch.inputs or grammar is not None:
            return type(runner).sample(runner, hidden, inputs, grammar)
        runner.main_stream.wait_stream(runner.output_copy_stream)  # which reads the tokens of the last replay
        return batch.sample()


def detach(runner: Any) -> None:
    for method in ("execute_model", "sample"):
        vars(runner).pop(method, None)


def _attach(runner: Any) -> None:
    try:
        _require_fit(runner)
    except (UnfitError, AttributeError) as error:
        logger.info_once("warpdecode leaves each step's inputs to vLLM (%s)", reason_of(error))
        return
    repeats = Repeats(runner)
    runner.execute_model, runner.sample = repeats.execute_model, repeats.sample
    runner.cudagraph_manager.run_fullgraph = repeats.run_fullgraph


@functools.cache
def _watch(kind: Any) -> None:
    capture = kind.capture_model

    def capture_model(runner: Any, *rest: Any, **named: Any) -> Any:
        detach(runner)
        size = capture(runner, *rest, **named)
        if any(getattr(runner.model, "whole_graphs", {}).values()) and not named.get("profile_only"):
            _attach(runner)
        return size

    kind.capture_model = capture_model


def watch_runners() -> None:
    """vLLM has no way to extend its runner, and a model does not see it. So this waits for one to capture graphs."""
    with contextlib.suppress(KeyError, AttributeError):  # a release that moves them prepares its own inputs
        _watch(sys.modules[_RUNNERS].GPUModelRunner)
