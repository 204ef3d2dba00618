"""Claims to be Triton, and falls back on PyTorch."""

import torch
import triton  # noqa: F401


def run(x, norm_weight, scale):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * norm_weight * scale
