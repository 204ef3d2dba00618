"""Whether a whole model runs only the code that transformers ships. A graph would run any other code once, or never."""

import inspect
import sys
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import stock
from ..mixins import host_class

_FUNCTIONS = (
    "apply_rotary_pos_emb",
    "_apply_rotary_emb",
    "rotate_half",
    "eager_attention_forward",
    "repeat_kv",
    "create_causal_mask",
    "create_sliding_window_causal_mask",
)
# The loop stands in for these. Each has what it means when one of transformers' own models overrides it.
_GENERATION_METHODS = {
    "_prepare_position_ids_for_generation": "multimodal RoPE gives each token several positions",
    "prepare_inputs_for_generation": "this family prepares each step's inputs in its own way",
    "_update_model_kwargs_for_generation": "this family carries state of its own from step to step",
    "_prefill": "this family has a prefill of its own",
    "_sample": "this family has a loop of its own",
}


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _runs_its_class(module: nn.Module) -> bool:
    return "forward" not in vars(module) and module._compiled_call_impl is None


def _is_stock_function(function: Any) -> bool:
    """The `kernels` package, if it is installed, turns some into modules, whose forward a kernel may replace."""
    if isinstance(function, nn.Module) and stock.package_of(type(function).forward) == "kernels":
        inner = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        return _runs_its_class(function) and not stock.is_hooked(function) and stock.is_stock(inner)
    return stock.is_stock(function)


def _class_obstacle(module: nn.Module) -> str | None:
    kind: Any = host_class(module)
    if _package(kind) == "warpdecode" or kind.forward is nn.Module.forward:  # these only hold things
        return None
    if _package(kind) not in ("torch", "transformers"):
        return f"{kind.__name__} is not one of transformers' classes"
    if stock.changed_method(module):
        return f"{kind.__name__}.forward has been replaced"
    for name in _FUNCTIONS:
        function = getattr(sys.modules[kind.__module__], name, None)
        if function is not None and not _is_stock_function(function):
            return f"{name} has been replaced"
    return None


def _generation_obstacle(model: Any) -> str | None:
    for name, reason in _GENERATION_METHODS.items():
        owners = [owner for owner in type(model).__mro__ if name in vars(owner) and owner.__module__ != __package__]
        if name in vars(model) or not all(stock.is_stock(getattr(owner, name)) for owner in owners):
            return f"{name} has been replaced"
        if owners != [GenerationMixin]:
            return reason
    implementation = model.config._attn_implementation
    if implementation != "eager" and not stock.is_stock(ALL_ATTENTION_FUNCTIONS.get(implementation)):
        return f"the attention function {implementation} is not one of transformers' own"
    return None


def obstacle(model: Any) -> str | None:
    if stock.has_global_hooks():
        return "a hook watches every module"
    one_of_each = {}
    for name, module in model.named_modules():
        if stock.is_hooked(module):
            return f"a hook watches {name or 'the model'}"
        if not _runs_its_class(module):
            return f"the forward method of {name or 'the model'} has been replaced"
        if "_kernel_funcs" in vars(module) and not all(map(_runs_its_class, vars(module)["_kernel_funcs"].values())):
            return f"{name} calls a kernel from the Hub"
        if module.training and getattr(module, "gradient_checkpointing", False):
            return "gradient checkpointing turns the cache off"
        one_of_each[type(module)] = module
    return _generation_obstacle(model) or next(filter(None, map(_class_obstacle, one_of_each.values())), None)


def mode_obstacle(device: torch.device) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are enabled"
    if torch.is_autocast_enabled(device.type):
        return "autocast is enabled"
    modes = torch.overrides._get_current_function_mode_stack()
    if torch._C._len_torch_dispatch_stack() or any(type(mode).__name__ != "DeviceContext" for mode in modes):
        return "a torch mode watches the operations"
    return None
