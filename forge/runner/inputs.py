"""Draws a workload's inputs.

Names select a valid domain as they do in NVIDIA's evaluator, since problems rely on that. Unlike there, norm weights
and biases are random, and the distribution changes from call to call, so that a kernel can assume neither.
"""

import math
import random
import re
from collections.abc import Callable
from typing import Any

import torch

import native

Json = dict[str, Any]

_DECAY_RANGES = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
_BINARY_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
_BINARY_WORDS = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")
_E2M1_THRESHOLDS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def _noise(like: torch.Tensor, style: int) -> torch.Tensor:
    """Fills a tensor. No style is wider than a unit normal, for which absolute tolerances are set."""
    if style % 3 == 1:
        return like.uniform_(-math.sqrt(3), math.sqrt(3))
    return like.normal_(0, 1 if style % 3 == 0 else 0.5)


def _mask(name: str, about: str, like: torch.Tensor) -> torch.Tensor | None:
    square = like.dim() >= 2 and like.shape[-1] == like.shape[-2]
    if square and (name in ("attention_mask", "causal_mask") or ("attention mask" in about and "causal" in about)):
        return like.fill_(torch.finfo(like.dtype).min).triu_(1)
    if name in _BINARY_MASKS or (name.endswith("_mask") and any(word in about for word in _BINARY_WORDS)):
        return like.bernoulli_()
    return None


def _is_distribution(name: str, about: str, definition: Json) -> bool:
    return (
        name in ("attn_weights", "attention_weights", "routing_weights")
        or ("softmax" in about and "output" in about)
        or (name == "probs" and definition.get("op_type") == "sampling")
    )


def _floats(name: str, like: torch.Tensor, style: int, definition: Json) -> torch.Tensor:
    about = (definition["inputs"][name].get("description") or "").lower()
    if norm := re.search(r"norm\d*_(weight|bias)$", name):
        return _noise(like, style).mul_(0.1).add_(float(norm[1] == "weight"))
    if (mask := _mask(name, about, like)) is not None:
        return mask
    # A matrix product's "A" is no decay rate.
    if name in _DECAY_RANGES and "exp" in definition["reference"]:
        like.uniform_(*_DECAY_RANGES[name])
        return like.cumsum(-1) if name == "A_cumsum" else like
    values = _noise(like, style)
    if wave := re.fullmatch(r"(?:rope_)?(cos|sin)(?:_cached)?", name):
        values = values.cos_() if wave[1] == "cos" else values.sin_()
    elif re.search(r"(^|_)(r?std|var|variance)\d*$", name):
        values = values.abs_().add_(0.1)
    elif _is_distribution(name, about, definition):
        values = values.softmax(-1)
    elif like.dim() >= 2 and re.search(r"(^weight|_weights?|_projs?|_weight_matrix)\d*$", name):
        values = values.div_(math.sqrt(like.shape[-1]))
    return values


def _packed_e2m1(values: torch.Tensor) -> torch.Tensor:
    codes = torch.bucketize(values.abs(), values.new_tensor(_E2M1_THRESHOLDS)) + 8 * (values < 0)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(torch.float4_e2m1fn_x2)


def _random(name: str, shape: list[int], style: int, definition: Json, device: torch.device) -> torch.Tensor:
    dtype_name = definition["inputs"][name]["dtype"]
    dtype = native.torch_dtype(dtype_name)
    if dtype_name.startswith(("float4", "float8")):
        values = _noise(torch.empty(shape, device=device), style)
        return _packed_e2m1(values) if dtype_name.startswith("float4") else values.clamp_(-2, 2).to(dtype)
    if dtype.is_floating_point:
        return _floats(name, torch.empty(shape, dtype=dtype, device=device), style, definition)
    low, high = {"bool": (0, 2), "int8": (-128, 128), "uint8": (0, 256)}.get(dtype_name, (-1024, 1024))
    return torch.randint(low, high, shape, dtype=dtype, device=device)


def _stored(name: str, source: Json, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    from safetensors import safe_open  # only problems with data files need it

    with safe_open(source["file"], framework="pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
        tensor: torch.Tensor = file.get_tensor(source["tensor_key"])
    if list(tensor.shape) != source["shape"] or tensor.dtype != dtype:
        found = f"{tensor.dtype} {list(tensor.shape)}"
        raise ValueError(f"{source['origin']}: '{name}' must be {dtype} {source['shape']}, but is {found}")
    return tensor.to(device)


def _shaken(value: Any) -> Any:
    """With each element moved by up to 5%. Where nothing else varies, a kernel could remember its outputs."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.element_size() == 1:
        return value
    shaken = value * torch.empty_like(value).uniform_(0.95, 1.05)
    return torch.where(shaken.isfinite(), shaken, value)


class Inputs:
    def __init__(self, request: Json, generator: Callable[..., Json] | None, device: torch.device) -> None:
        self.definition = request["definition"]
        self.device = device
        self.generator = generator
        written = request["workload"]["inputs"]
        self.sources = {name: found | (written.get(name) or {}) for name, found in request["inputs"].items()}
        self.fixed = {name: source["value"] for name, source in self._of_type("scalar")}
        self.axes_and_scalars = request["axes"] | self.fixed
        for name, source in self._of_type("safetensors"):
            dtype = native.torch_dtype(self.definition["inputs"][name]["dtype"])
            self.fixed[name] = _stored(name, source | request["inputs"][name], dtype, device)
        self.only_files = len(self.fixed) == len(self.sources)
        self.scalars: Json = {}  # the random ones of the last draw

    def _of_type(self, kind: str) -> list[tuple[str, Json]]:
        return [(name, source) for name, source in self.sources.items() if source.get("type") == kind]

    def draw(self, seed: int, style: int, keep_scalars: bool = False) -> list[Any]:
        """In argument order: tensors, and Python numbers for scalars."""
        random.seed(seed)
        torch.manual_seed(seed)
        values = {name: _shaken(value) if self.only_files else value for name, value in self.fixed.items()}
        values |= self.scalars if keep_scalars else {}
        if self.generator is not None and self._of_type("custom"):
            made = self.generator(dict(self.axes_and_scalars), self.device)
            values |= {name: made[name] for name, _ in self._of_type("custom")}
        for name, source in self.sources.items():
            if name not in values:
                tensor = _random(name, source["shape"] or [], style, self.definition, self.device)
                values[name] = tensor
                if source["shape"] is None:
                    values[name] = self.scalars[name] = tensor.item()
        ordered = (values[name] for name in self.sources)
        return [value.to(self.device) if isinstance(value, torch.Tensor) else value for value in ordered]
