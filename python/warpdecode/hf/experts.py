"""`experts_implementation="warpdecode"`: the library runs on the weights of transformers' own experts modules.

Everything here is traced by torch.compile, and keeps no state on the modules.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .. import abi, ops
from .._operands import Matrices, MaybeTensor, Operands, device_obstacle, flatten, size_obstacle, split_gate_up
from .._views import FLOATS
from ..options import ExpertsOptions, encode, is_batch_invariant
from . import stock
from .activation import Signature, identify, signature_of

NAME = "warpdecode"
LACKS_ACTIVATION = "the library lacks this activation"

_SUFFIXES = ("", "_bias", "_scale_inv", "_activation_scale")
_FP8_FORMATS = {(): "fp8-tensor", (128, 128): "fp8", (1, 32): "mxfp8"}
_CPU_DECODE_TOKENS = 64
TORCH_IS_LIMITED_TO_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
_CPU: Any = getattr(torch.cpu, "get_capabilities", dict)()  # an older torch cannot say
_BOTH_USE_AVX512 = bool(_CPU.get("avx512_bf16") and _CPU.get("avx512_vbmi") and not _CPU.get("amx_bf16"))
_TORCH_MAY_HAVE_BETTER_INSTRUCTIONS = not (TORCH_IS_LIMITED_TO_AVX2 or _BOTH_USE_AVX512)


@functools.cache
def _cached_options(
    signature: Signature, gated: bool, interleaved: bool, format: str, group: int, on_input: bool
) -> str:
    activation = identify(signature, gated, interleaved)
    return "" if activation is None else encode(ExpertsOptions(format, group, activation, on_input))


@torch.compiler.assume_constant_result
def _options(signature: Signature, gated: bool, interleaved: bool, format: str, group: int, on_input: bool) -> str:
    return _cached_options(signature, gated, interleaved, format, group, on_input)


def inward_name(module: nn.Module) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def is_interleaved(module: nn.Module) -> bool:
    return not getattr(module, "is_concatenated", True)


def options_of(module: nn.Module, format: str, group_size: int, weight_on_input: bool) -> str:
    """Encoded, with the activation that the module has now. Empty if the library lacks it."""
    signature, gated = signature_of(module), inward_name(module) == "gate_up_proj"
    return (
        ""
        if signature is None
        else _options(signature, gated, is_interleaved(module), format, group_size, weight_on_input)
    )


def implementation_of(module: Any) -> str | None:
    """None for a module that does not ask its config."""
    name: str | None = module.config._experts_implementation if hasattr(module, "is_concatenated") else None
    return name


def implementation_obstacle(module: nn.Module) -> str | None:
    name = implementation_of(module)
    if (
        name in (None, "eager", NAME)
        or name not in ALL_EXPERTS_FUNCTIONS
        or stock.is_stock(ALL_EXPERTS_FUNCTIONS[name])
    ):
        return None
    return f"the experts run in '{name}', which is not one of transformers' implementations"


@torch.compiler.assume_constant_result
def _device_obstacle(device_type: str) -> str:
    return device_obstacle(device_type) or ""


def matrices_of(module: nn.Module, weights: Tensor, scales: MaybeTensor, bias: MaybeTensor) -> Matrices:
    """From tensors in the module's own orientation."""
    return Matrices(weights.mT if getattr(module, "is_transposed", False) else weights, scales, bias)


def _matrices(module: nn.Module, name: str) -> Matrices:
    weights = getattr(module, name)
    scales = getattr(module, f"{name}_scale_inv", None) if weights.itemsize == 1 else None
    bias = getattr(module, f"{name}_bias", None) if getattr(module, "has_bias", False) else None
    return matrices_of(module, weights, scales, bias)


def _format_of(module: nn.Module, down: Matrices, intermediate: int) -> str | None:
    assert down.weights is not None
    if down.scales is None:
        return "bf16" if down.weights.dtype in FLOATS else None
    block = tuple(getattr(module, "block_size", None) or ())
    format = "mxfp4" if down.weights.dtype == torch.int8 else _FP8_FORMATS.get(block)
    if format == "fp8" and intermediate % 128:  # a block of the fused matrix may hold both gate and up rows
        return None
    return None if format in ("mxfp4", "mxfp8") and down.scales.itemsize != 1 else format


def unknown_parts(module: nn.Module, known: list[str]) -> list[str]:
    """Anything here is a step that the library would skip, such as a norm after each expert."""
    parts = [*module._parameters.items(), *module._buffers.items(), *module._modules.items()]
    unknown = [name for name, part in parts if name not in known and part is not None]
    return unknown or (["a norm on their outputs"] if getattr(module, "has_post_expert_norm", False) else [])


def host_operands(module: nn.Module, weight_on_input: bool = False) -> Operands | str:
    """Views of a transformers experts module's weights, FP16 and FP32 ones included, or the reason for none."""
    name = inward_name(module)
    known = ["act_fn", *[weights + suffix for weights in (name, "down_proj") for suffix in _SUFFIXES]]
    if others := unknown_parts(module, known):
        return f"the experts also use {others[0]}"
    inward, outward = getattr(module, name, None), getattr(module, "down_proj", None)
    if not (isinstance(inward, Tensor) and isinstance(outward, Tensor) and inward.dim() == outward.dim() == 3):
        return "the experts are not held as stacked tensors"
    if not (stock.is_plain_tensor(inward) and stock.is_plain_tensor(outward)):
        return "the weights are sharded, or wrapped by another library"
    if inward.dtype != outward.dtype or inward.device != outward.device:
        return "the weights differ in dtype or device"

    gated, interleaved = name == "gate_up_proj", is_interleaved(module)
    fused, down = _matrices(module, name), _matrices(module, "down_proj")
    gate, up = split_gate_up(fused, interleaved) if gated else (Matrices(None), fused)
    assert up.weights is not None and down.weights is not None
    count, intermediate = up.weights.shape[:2]
    obstacle = _device_obstacle(outward.device.type) or size_obstacle(count, down.weights.shape[1], intermediate)
    if obstacle:
        return obstacle
    format = _format_of(module, down, intermediate)
    if format is None:
        return "the weights are quantised in a layout that the library does not read in place"
    options = options_of(module, format, 0, weight_on_input)
    return Operands(flatten(gate, up, down), options) if options else LACKS_ACTIVATION


def lay_out(module: nn.Module) -> None:
    """Makes K the contiguous axis, once. Shapes and values stay, so the host's own code and files see no change."""
    if torch.compiler.is_compiling():
        return
    for name in (inward_name(module), "down_proj"):
        weights = getattr(module, name, None)
        if type(weights) is not nn.Parameter or weights.dtype != torch.bfloat16 or weights.dim() != 3:
            continue
        transposed = getattr(module, "is_transposed", False)
        ready = weights.stride(1 if transposed else 2) == 1 and weights.data_ptr() % 4 == 0
        if ready or (weights.is_cuda and torch.cuda.is_current_stream_capturing()):
            continue
        with torch.inference_mode(False):
            rows = (weights.data.mT if transposed else weights.data).clone(memory_format=torch.contiguous_format)
            weights.data = rows.mT if transposed else rows


def runnable_operands(module: nn.Module, weight_on_input: bool = False) -> Operands | str:
    """What the library can run as it stands, or the reason why it cannot."""
    if hasattr(type(module), "packed_operands"):
        return module.packed_operands()  # type: ignore[operator]
    lay_out(module)
    operands = host_operands(module, weight_on_input)
    if isinstance(operands, str):
        return operands
    down: Any = module.down_proj
    if down.dtype in (torch.float16, torch.float32):
        return "the weights are not BF16: load them as BF16, or name a format"
    if down.stride(1 if getattr(module, "is_transposed", False) else 2) != 1:
        return "the weights are stored transposed: call warpdecode.accelerate(model) first"
    return operands


def is_packed(module: nn.Module) -> bool:
    weights = stock.find(module, ("down", "weights") if hasattr(type(module), "packed_operands") else ("down_proj",))
    return isinstance(weights, Tensor) and weights.dtype not in FLOATS


def host_is_faster(experts: nn.Module, x: Tensor) -> bool:
    """torch's BF16 GEMM wins prefill with instructions that the library lacks. But its bits depend on the batch."""
    return (
        x.is_cpu
        and _TORCH_MAY_HAVE_BETTER_INSTRUCTIONS
        and x.numel() > _CPU_DECODE_TOKENS * x.shape[-1]
        and not is_batch_invariant()
        and not is_packed(experts)
    )


def _forward(host: Callable[..., Tensor], module: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    # The host's kernels for packed weights come from the Hub, so the operator keeps those at any size.
    packed = is_packed(module)
    if host_is_faster(module, x):
        lay_out(module)  # now, since the decode steps that follow may be compiled
        return host(module, x, ids, weights)
    operands = runnable_operands(module) if ids.shape[-1] <= abi.MAX_TOP_K else "top-k is too large"
    if isinstance(operands, str):
        if not torch.compiler.is_compiling():
            warnings.warn(f"warpdecode leaves {type(module).__name__} to transformers: {operands}", stacklevel=1)
        return host(module, x, ids, weights)
    if ops.needs_gradients(x, weights, *operands.tensors) and not packed:
        return host(module, x, ids, weights)
    return ops.experts(x, ids, weights, *operands)


def _register(registry: Any) -> None:
    host = registry["grouped_mm"]

    def forward(self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _forward(host, self, hidden_states, top_k_index, top_k_weights)

    registry.register(NAME, forward)


_register(ALL_EXPERTS_FUNCTIONS)
_register(ALL_FP8_EXPERTS_FUNCTIONS)
