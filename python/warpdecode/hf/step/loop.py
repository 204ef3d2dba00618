"""Greedy and sampled decoding, with the host off the critical path.

Logits processors, the random generator, stopping rules and streamers get the calls that transformers' loop gives them.
But a step is queued before the host learns whether the one before it was the last, and is taken back if it was.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ... import abi
from ..._context import call
from ..._views import DTYPES
from . import graph
from .decoder import CACHE, Decoder


def _choose(scores: Tensor, samples: bool, on_our_device: bool) -> Tensor:
    if samples:
        with graph.CAPTURE:
            return torch.multinomial(scores.softmax(-1), num_samples=1).squeeze(1)
    if not (on_our_device and scores.dtype == torch.float32 and scores.dim() == 2 and scores.is_contiguous()):
        return scores.argmax(-1)  # a processor may return anything
    ids = scores.new_empty(len(scores), dtype=torch.int64)
    tokens = abi.Tokens(tokens=len(ids), ids=ids.data_ptr(), ids_dtype=DTYPES[ids.dtype], vocabulary=scores.shape[1])
    call(abi.lib.wd_argmax, scores.device, scores.data_ptr(), 0, DTYPES[scores.dtype], tokens)
    return ids


def decode(decoder: Decoder, processors: Any, criteria: Any, streamer: Any) -> Any:
    request = decoder.request
    config, sequences = request.config, request.input_ids
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads = len(sequences) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = config._pad_token_tensor.to(sequences.device) if pads else None
    unfinished = torch.ones(len(sequences), dtype=torch.bool, device=sequences.device)
    last_length = sequences.shape[1] + request.most_steps + 1
    runs_ahead = graph.has_graphs(decoder.device) and (decoder.can_take_back or not request.cache_outlives)
    is_ahead = False
    try:
        output = decoder.prefill()
        while True:
            logits = output.to(sequences.device, torch.float32, copy=True)
            del output  # it lies in the graph's memory, or holds all of the prefill's logits
            processed = processors(sequences, logits)
            scores = None if scores is None else (*scores, processed)
            raw_logits = None if raw_logits is None else (*raw_logits, logits)
            tokens = _choose(processed, config.do_sample, processed.device == decoder.device)
            if pad is not None:
                tokens = torch.where(unfinished, tokens, pad)
            sequences = torch.cat([sequences, tokens[:, None]], dim=-1)

            beside_the_step = graph.branch(sequences.device)
            if runs_ahead and sequences.shape[1] < last_length:
                output, is_ahead = decoder.step(tokens), True
            with beside_the_step:
                unfinished &= ~criteria(sequences, scores).bool()
                streamed = None if streamer is None else tokens.cpu()
                goes_on = bool(unfinished.any())
            if streamer is not None:
                streamer.put(streamed)
            if not goes_on:
                break
            if not is_ahead:
                output = decoder.step(tokens)
            is_ahead = False
    finally:
        if is_ahead:
            del output
            decoder.take_back()
        decoder.close(give_back=request.cache_outlives)

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(sequences, scores, raw_logits, **{CACHE: request.cache})
