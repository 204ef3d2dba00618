"""Random weights of a trained model's scale, with which tokens choose different experts."""

import zlib

import torch

SPREAD = 0.02
FP8_SPREAD = 64
MXFP4_SCALE = 120  # 2^-7, which gives uniform codes about that spread


def fill(name: str, weights: torch.Tensor) -> None:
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
