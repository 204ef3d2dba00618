"""The experts' parameters as vLLM's loader fills them, before a back end would rearrange them, read in place."""

from typing import Any, NamedTuple

from torch import Tensor

from .._operands import MaybeTensor
from .._unfit import UnfitError, require
from .reviewed import require_reviewed

FP8_BLOCK = 128
Planes = list[MaybeTensor]

# The parameter that holds NVFP4's global scales, once their reciprocals have been inverted.
INVERTED = "weight_global_multiplier"


class Storage(NamedTuple):
    """A format, and what follows `w13_` and `w2_` in the names of its parameters."""

    format: str
    weights: str = "weight"
    scales: str = "weight_scale"
    global_scales: str = ""
    group_size: int = 0


def _fp8_blocks(method: Any, scales: str) -> Storage:
    require(list(method.weight_block_size) == [FP8_BLOCK] * 2, "FP8's blocks are not 128 by 128")
    is_whole = method.moe.intermediate_size_per_partition % FP8_BLOCK == 0 and not method.moe.tp_shard_with_padding
    require(is_whole, "a rank's share of the neurons ends inside a block of FP8 scales")
    return Storage("fp8", scales=scales)


def _int4(method: Any) -> Storage:
    group = method.group_size
    require(method.num_bits == 4, f"the experts have {method.num_bits} bits")
    require(group == -1 or (group >= 32 and group.bit_count() == 1), f"INT4's groups are of {group}")
    return Storage("int4" if method.symmetric else "int4-zp", "weight_packed", group_size=group)


def storage_of(method: Any) -> Storage:
    """From the method that vLLM chose for the checkpoint."""
    match type(method).__name__:
        case "UnquantizedFusedMoEMethod":
            storage = Storage("bf16")
        case "Fp8MoEMethod":
            storage = _fp8_blocks(method, "weight_scale_inv") if method.block_quant else Storage("fp8-tensor")
        case "CompressedTensorsW8A8Fp8MoEMethod" if method.block_quant:
            storage = _fp8_blocks(method, "weight_scale")
        case "CompressedTensorsW8A8Fp8MoEMethod":
            storage = Storage("fp8-channel" if method.weight_quant.strategy == "channel" else "fp8-tensor")
        case "ModelOptFp8MoEMethod":
            storage = Storage("fp8-tensor")
        case "CompressedTensorsW8A8Mxfp8MoEMethod" | "ModelOptMxFp8FusedMoE":
            storage = Storage("mxfp8")
        case "GptOssMxfp4MoEMethod":
            storage = Storage("mxfp4")
        case "CompressedTensorsW4A4Mxfp4MoEMethod" | "PackedMxfp4MoEMethod":
            storage = Storage("mxfp4", "weight_packed")
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            storage = Storage("nvfp4", "weight_packed", global_scales=INVERTED)
        case "ModelOptNvFp4FusedMoE":
            require(method.quant_config.group_size == 16, "NVFP4's groups are not of 16")
            require(not method.csf_scales, "NVFP4's scales are compressed")
            storage = Storage("nvfp4", global_scales="weight_scale_2")
        case "CompressedTensorsWNA16MoEMethod":
            storage = _int4(method)
        case name:
            raise UnfitError(f"the library does not read {name}'s weights")
    require_reviewed(method, "create_weights")
    return storage


def _planes(layer: Any, storage: Storage, prefix: str) -> Planes:
    names = storage.weights, storage.scales, "weight_zero_point", storage.global_scales, "bias"
    planes: list[Any] = [getattr(layer, f"{prefix}_{name}", None) for name in names]
    if storage.format == "fp8-tensor":
        planes[1] = planes[1].view(len(planes[1]), -1, 1)
    return planes


def projections(layer: Any, storage: Storage, gated: bool, interleaved: bool) -> tuple[Planes, Planes, Planes]:
    """The planes of gate, up and down."""

    def part(plane: Tensor, index: int) -> Tensor:
        return plane[:, index::2] if interleaved else plane.chunk(1 + gated, 1)[index]

    def half(index: int) -> Planes:
        planes = [None if plane is None else part(plane, index) for plane in _planes(layer, storage, "w13")]
        planes[3] = None if planes[3] is None else planes[3][:, 0]
        return planes

    return half(0) if gated else [None] * 5, half(int(gated)), _planes(layer, storage, "w2")
