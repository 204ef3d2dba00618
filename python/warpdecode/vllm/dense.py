"""vLLM's linear layers and gated MLPs, read in place after its own back ends have had them."""

from typing import Any

import torch

from .._operands import Matrices, split_gate_up
from .._unfit import require
from .formats import FP8_BLOCK
from .reviewed import require_plain, require_reviewed


def _fp8_scales(layer: Any, rows: int, columns: int) -> torch.Tensor:
    holder = getattr(layer, "scheme", layer.quant_method)
    is_blocks = list(getattr(layer, "weight_block_size", None) or ()) == [FP8_BLOCK] * 2
    require(is_blocks and hasattr(holder, "fp8_linear"), "a projection is neither BF16 nor FP8 in blocks of 128")
    # Some kernels shuffle the weights, or pack the scales.
    require_reviewed(holder.fp8_linear, "process_weights_after_loading")
    scales: torch.Tensor = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    is_plain = scales.dtype == torch.float32 and scales.shape == (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
    require(is_plain and scales.stride(1) == 1, "a projection's FP8 scales are packed for another kernel")
    return scales[None]


def matrix(layer: Any) -> tuple[str, Matrices]:
    """Its format, and this rank's share of it."""
    method = type(layer.quant_method).__name__
    known = ("UnquantizedLinearMethod", "Fp8LinearMethod", "CompressedTensorsLinearMethod")
    require(method in known and hasattr(layer, "weight"), "a projection is neither BF16 nor FP8 in blocks of 128")
    require_plain(layer, "forward")
    require(not layer.skip_bias_add, "a projection leaves its bias to its caller")
    weights, shape = layer.weight, (layer.output_size_per_partition, layer.input_size_per_partition)
    scales = None if method == known[0] else _fp8_scales(layer, *shape)
    require(weights.dtype == (torch.bfloat16 if scales is None else torch.float8_e4m3fn), "a projection is not BF16")
    require(weights.shape == shape and weights.stride(1) == 1, "a projection has been rearranged for another kernel")
    require(shape[1] % 8 == 0, "a projection's width is not a multiple of 8")
    # Every rank holds the whole bias of a projection whose results are summed.
    has_bias = layer.bias is not None and not (hasattr(layer, "reduce_results") and layer.tp_rank > 0)
    return "bf16" if scales is None else "fp8", Matrices(weights[None], scales, layer.bias[None] if has_bias else None)


def mlp(module: Any, ranks: int) -> tuple[str, Matrices, Matrices, Matrices]:
    """The format, gate, up and down of a SwiGLU MLP, whose results on the ranks sum to the whole."""
    require_plain(module, "forward")
    require_plain(module.act_fn, "forward_native")
    (format, fused), (down_format, down) = matrix(module.gate_up_proj), matrix(module.down_proj)
    width = module.down_proj.input_size_per_partition
    require(format == down_format, "an MLP's matrices differ in format")
    require(format == "bf16" or width % FP8_BLOCK == 0, "an MLP's gate and up rows share a block of scales")
    require(module.down_proj.tp_size == ranks, "an MLP is not split among the ranks")
    return format, *split_gate_up(fused, interleaved=False), down
