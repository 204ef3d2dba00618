"""A load format for vLLM: random weights of a trained model's scale, with which tokens choose different experts."""

import zlib
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

SPREAD = 0.02
FP8_SPREAD = 64
MXFP4_SCALE = 120  # 2^-7, which gives uniform codes about that spread


def _fill(name: str, weights: torch.Tensor) -> None:
    source = torch.Generator(weights.device).manual_seed(zlib.crc32(name.encode()))
    if weights.dtype == torch.float8_e4m3fn:
        wide = torch.empty_like(weights, dtype=torch.bfloat16).normal_(0, FP8_SPREAD, generator=source)
        largest = torch.finfo(weights.dtype).max  # beyond it a cast gives NaN
        weights.copy_(wide.clamp_(-largest, largest))
    elif weights.dtype == torch.uint8:
        weights.fill_(MXFP4_SCALE) if "scale" in name else weights.random_(256, generator=source)
    elif "weight_scale" in name:
        weights.fill_(SPREAD / FP8_SPREAD)
    elif "norm" in name or "scale" in name:
        weights.fill_(1)
    else:
        # With embeddings as small as the rest, every sequence drifts to the same state and picks the same experts.
        weights.normal_(0, 1 if "embed" in name else SPREAD, generator=source)


@register_model_loader("trained_scale")
class Loader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, _config: Any) -> None:
        for name, weights in model.named_parameters():
            _fill(name, weights.data)


class Extension:
    """vLLM imports a worker's extension in each worker, which registers the format there."""
