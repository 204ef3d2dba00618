"""Quantised experts as their formats' owners store them: compressed-tensors, and gpt-oss's own MXFP4."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..modules import Projection

_FP8 = torch.float8_e4m3fn
_BYTE_SCALES = {"scale_dtype": "torch.uint8"}


def _floats(bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    return {"num_bits": bits, "type": "float", "symmetric": True, "dynamic": False, "strategy": strategy, **more}


# format: (compressed-tensors' name, the weights, the activations). vLLM runs FP8 experts only on FP8 activations.
_FLOAT_SCHEMES = {
    "fp8": (
        "float-quantized",
        _floats(8, "block", block_structure=[128, 128]),
        _floats(8, "group", group_size=128, dynamic=True),
    ),
    "fp8-channel": ("float-quantized", _floats(8, "channel"), _floats(8, "token", dynamic=True)),
    "fp8-tensor": ("float-quantized", _floats(8, "tensor"), _floats(8, "tensor", dynamic=True)),
    "mxfp8": ("mxfp8-quantized", _floats(8, "group", group_size=32, **_BYTE_SCALES), None),
    "mxfp4": ("mxfp4-pack-quantized", _floats(4, "group", group_size=32, **_BYTE_SCALES), None),
    "nvfp4": ("nvfp4-pack-quantized", _floats(4, "tensor_group", group_size=16, scale_dtype=str(_FP8)), None),
}


def _scheme(format: str, group_size: int) -> dict[str, Any]:
    if format in _FLOAT_SCHEMES:
        return dict(zip(("format", "weights", "input_activations"), _FLOAT_SCHEMES[format], strict=True))
    groups: dict[str, Any] = (
        {"strategy": "group", "group_size": group_size} if group_size > 0 else {"strategy": "channel"}
    )
    weights = {"num_bits": 4, "type": "int", "symmetric": format == "int4", "dynamic": False, **groups}
    return {"format": "pack-quantized", "weights": weights, "input_activations": None}


def compressed_tensors_config(layers: Mapping[tuple[str, int], Sequence[int | None] | None]) -> dict[str, Any]:
    """`layers` has those of each format and group size, or None for all."""
    groups = {}
    for index, (packing, listed) in enumerate(layers.items()):
        start = ".*" if listed is None else rf"(.*\.)?layers\.({'|'.join(map(str, listed))})\.(\w+\.)?"
        groups[f"group_{index}"] = {"targets": [rf"re:{start}experts\.\d+\.\w+$"], **_scheme(*packing)}
    formats = {str(group["format"]) for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [],
    }


def compressed_tensors(projection: Projection, format: str) -> dict[str, Tensor]:
    """By the endings of their names. Each has the experts along its first axis."""
    weights, scales = projection.weights.view(torch.uint8), projection.scales
    assert scales is not None
    if scales.itemsize == 1 and format not in ("mxfp8", "mxfp4", "nvfp4"):
        scales = scales.view(torch.float8_e8m0fnu).float()
    if "fp8" in format:
        tensors = {"weight": weights.view(_FP8), "weight_scale": scales[:, 0] if format == "fp8-tensor" else scales}
    elif format == "mxfp4":
        tensors = {"weight_packed": weights, "weight_scale": scales}
    elif format == "nvfp4":
        assert projection.global_scales is not None
        divisors = projection.global_scales.reciprocal()[:, None]
        tensors = {"weight_packed": weights, "weight_scale": scales.view(_FP8), "weight_global_scale": divisors}
    else:
        shape = torch.tensor([weights.shape[1], 2 * weights.shape[2]]).expand(len(weights), 2)
        tensors = {"weight_packed": weights.view(torch.int32), "weight_scale": scales, "weight_shape": shape}
    optional = {"weight_zero_point": projection.zero_points, "bias": projection.bias}
    return tensors | {name: tensor for name, tensor in optional.items() if tensor is not None}


GPT_OSS_CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def gpt_oss(experts: Any) -> dict[str, Tensor]:
    tensors = {}
    for plane, ending in (("weights", "blocks"), ("scales", "scales"), ("bias", "bias")):
        gate, up, down = (getattr(projection, plane) for projection in (experts.gate, experts.up, experts.down))
        for name, tensor in (("gate_up_proj", torch.stack([gate, up], 2).flatten(1, 2)), ("down_proj", down)):
            tensors[f"{name}_{ending}"] = tensor.unflatten(2, (-1, 16)) if plane == "weights" else tensor
    return tensors
