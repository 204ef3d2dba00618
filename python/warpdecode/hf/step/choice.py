"""Chooses how a model, and each call of its generate(), decodes."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from .. import blocks
from ..sites import sites_of
from . import graph, modules, origin, plan, slots
from .decoder import CACHE, Decoder, Request
from .whole import WholeDecoder

_KEYWORDS = ("attention_mask", "position_ids", CACHE, "use_cache", "logits_to_keep", "inputs_embeds")


@dataclass(frozen=True)
class Path:
    """`whole` steps in the library, the model's own modules in a `graph`, or `transformers`' own loop.

    `reason` says why it is not the whole step.
    """

    kind: Literal["whole", "graph", "transformers"]
    reason: str | None = None

    def __str__(self) -> str:
        ways = {
            "whole": "runs whole steps in the library",
            "graph": "replays the model's modules from a CUDA graph",
            "transformers": "runs transformers' own loop",
        }
        return f"generate() {ways[self.kind]}" + (f": {self.reason}" if self.reason else "")


def _graph_obstacle(model: Any, cache: Any) -> str | None:
    if not graph.has_graphs(model.device):
        return "graphs need a GPU"
    if model.config._attn_implementation != "sdpa":
        return f"{model.config._attn_implementation} attention cannot be captured"
    if model.training:
        return "the model is in training mode"
    for site in sites_of(model):
        if isinstance(reason := blocks.operands(model.get_submodule(site.block_name)), str):
            return reason
    return modules.cache_obstacle(cache)


def _without_whole_steps(model: Any, cache: Any, reason: str) -> Path:
    obstacle = _graph_obstacle(model, cache)
    if obstacle is None:
        return Path("graph", reason)
    return Path("transformers", reason if obstacle == reason else f"{reason}, and {obstacle}")


@torch.no_grad()
def model_path(model: Any) -> Path:
    """What a plain call would get."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        return Path("transformers", "this is not a decoder with a language-model head")
    if type(model).forward is torch.nn.Module.forward:  # such as Qwen3-Omni, with its thinker and its talker
        return Path("transformers", "this model hands generate() on to the models inside it")
    if obstacle := origin.obstacle(model):
        return Path("transformers", obstacle)
    found = plan.read(model)
    if isinstance(found, str):
        return _without_whole_steps(model, DynamicCache(config=model.config), found)
    return Path("whole")


def _request_obstacle(model: Any, request: Request) -> str | None:
    config, keywords = request.config, request.keywords
    if config.disable_compile or config.compile_config is not None:
        return "the call sets disable_compile or compile_config"
    if config.is_assistant:
        return "the model is another's assistant"
    for name, value in {
        "output_router_logits": getattr(model.config, "output_router_logits", None),
        **keywords,
    }.items():
        is_unset = value is None or value is False or (isinstance(value, dict) and not value)
        if name not in _KEYWORDS and not is_unset:
            return f"the call has {name}"
    cache, mask, positions = request.cache, request.mask, keywords.get("position_ids")
    if not keywords["use_cache"] or type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        return "the cache is not a plain dynamic or static one"
    if positions is None or mask.dim() != 2 or positions.dim() != 2:
        return "the mask or the positions are not two-dimensional"
    prompt = request.input_ids if keywords.get("inputs_embeds") is None else keywords["inputs_embeds"]
    cached, given = int(cache.get_seq_length()), prompt.shape[1]
    covers_both = mask.shape[1] == cached + given and prompt is request.input_ids
    if not (given and (covers_both or cached < given == mask.shape[1])) or (cached and config.prefill_chunk_size):
        return "the mask does not cover the cache and the prompt"
    return None if isinstance(keywords.get("logits_to_keep", 1), int) else "logits_to_keep is a tensor"


def _starts(mask: Tensor) -> Tensor | None:
    """Each row's first token, if all of its padding is on the left."""
    visible = mask != 0
    is_left_padded = visible[:, -1].all() & (visible[:, 1:] >= visible[:, :-1]).all()
    return (~visible).sum(1) if is_left_padded else None


def _whole_decoder(model: Any, request: Request) -> Decoder | str:
    found, cache = plan.read(model), request.cache
    if isinstance(found, str):
        return found
    if len(cache.layers) != len(found.layers) and (cache.layers or cache.layer_class_to_replicate is None):
        return "the cache has another number of layers"
    most_tokens = request.mask.shape[1] + request.most_steps
    for held, layer in zip(cache.layers, found.layers, strict=False):
        if obstacle := slots.obstacle(held, layer.attention.window, most_tokens):
            return obstacle
    starts = _starts(request.mask)
    return "the padding is not all on the left" if starts is None else WholeDecoder(model, request, found, starts)


def decoder_for(model: Any, request: Request) -> tuple[Decoder | None, Path]:
    obstacle = origin.mode_obstacle(model.device) or origin.obstacle(model) or _request_obstacle(model, request)
    if obstacle:
        return None, Path("transformers", obstacle)
    whole = _whole_decoder(model, request)
    if not isinstance(whole, str):
        return whole, Path("whole")
    path = _without_whole_steps(model, request.cache, whole)
    return modules.ModulesDecoder(model, request) if path.kind == "graph" else None, path
