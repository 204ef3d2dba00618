"""Packed experts inside a transformers model."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import abi
from ..modules import Experts
from .experts import NAME


class _EveryTokenExperts(Experts):
    """For Llama 4, whose block hands every expert its own weighted copy of the tokens."""

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        count = self.up.weights.shape[0]
        ids = torch.arange(count, device=x.device).repeat_interleave(x.shape[0] // count)[:, None]
        return super().forward(x, ids, torch.ones_like(ids, dtype=torch.float32))


def install(model: nn.Module, name: str, experts: Experts) -> None:
    if experts.options.weight_on_input:
        experts = _EveryTokenExperts.from_tensors(experts.tensors(), experts.options)
    model.set_submodule(name, experts)


def experts_modules(model: nn.Module) -> list[str]:
    """The names of the modules that hold routed experts. Names alone, so that a replaced module is freed at once."""
    return [
        name
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == "experts" or hasattr(module, "is_concatenated")
    ]


def layer_of(name: str) -> int | None:
    found = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
    return int(found[1]) if found else None


class Placeholder(nn.Module):
    """Stands in for a layer's experts while transformers loads, so that a device map leaves room for them."""

    room: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)


@register_quantization_config(NAME)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, layer_bytes: int = 0, **_: Any) -> None:
        self.quant_method = NAME
        self.layer_bytes = layer_bytes


@register_quantizer(NAME)
class PackedQuantizer(HfQuantizer):
    """Keeps transformers from building BF16 experts, and from saving a file that nothing could load."""

    is_compileable = True
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise abi.UnsupportedError("the device map needs offloading, which packed experts do not support")

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        for name in experts_modules(model):
            model.set_submodule(name, Placeholder(self.quantization_config.layer_bytes))
