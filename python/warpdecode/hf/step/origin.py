"""Whether a model runs only the code that transformers ships. A graph would run any other code once, or never."""

import functools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module
from transformers import GenerationMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_OWNERS = tuple(f"{Path(str(sys.modules[name].__file__)).parent}/" for name in ("torch", "transformers", "warpdecode"))
_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward", "repeat_kv", "create_causal_mask")
_GENERATION_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill", "_sample")


def _is_shipped(function: Any) -> bool:
    """Every wrapper counts, since functools.wraps lets a patch borrow the name of what it replaces."""
    while function is not None:
        if isinstance(function, functools.partial | nn.Module):
            function = function.func if isinstance(function, functools.partial) else type(function).forward
        code = getattr(function, "__code__", None)
        if code is None or not code.co_filename.startswith(_OWNERS):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def _has_hooks(module: nn.Module) -> bool:
    """transformers leaves its recording hooks in place for good. They do nothing unless outputs are asked for."""
    hooks = module._forward_hooks.values()
    recorder = "transformers.utils.output_capturing"
    return bool(module._forward_pre_hooks) or any(getattr(hook, "__module__", None) != recorder for hook in hooks)


def _class_obstacle(kind: type[nn.Module]) -> str | None:
    modeling = sys.modules.get(kind.__module__)
    if not (getattr(modeling, "__file__", None) or "").startswith(_OWNERS):
        return f"{kind.__name__} is not one of transformers' classes"
    if not all(_is_shipped(vars(base).get("forward")) for base in kind.__mro__ if base is not nn.Module):
        return f"{kind.__name__}.forward has been replaced"
    replaced = next((name for name in _FUNCTIONS if not _is_shipped(getattr(modeling, name, None))), None)
    return replaced and f"{replaced} has been replaced"


def obstacle(model: Any) -> str | None:
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return "a hook watches every module"
    kinds: dict[type[nn.Module], None] = {}
    for name, module in model.named_modules():
        if _has_hooks(module):
            return f"a hook watches {name or 'the model'}"
        if "forward" in vars(module) or module._compiled_call_impl is not None:
            return f"the forward method of {name or 'the model'} has been replaced"
        if module.training and getattr(module, "gradient_checkpointing", False):
            return "gradient checkpointing turns the cache off"
        kinds[type(module)] = None
    for name in _GENERATION_METHODS:
        owners = [owner for owner in (model, *type(model).__mro__) if name in vars(owner)]
        others = [owner for owner in owners if owner is not GenerationMixin and owner.__module__ != __package__]
        if others or not _is_shipped(getattr(GenerationMixin, name)):
            return f"the model has a {name} of its own"
    implementation = model.config._attn_implementation
    if implementation != "eager" and not _is_shipped(ALL_ATTENTION_FUNCTIONS.get(implementation, print)):
        return f"the attention function {implementation} is not one of transformers' own"
    return next(filter(None, map(_class_obstacle, kinds)), None)


def mode_obstacle(device: torch.device) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are enabled"
    if torch.is_autocast_enabled(device.type):
        return "autocast is enabled"
    modes = torch.overrides._get_current_function_mode_stack()
    if torch._C._len_torch_dispatch_stack() or any(type(mode).__name__ != "DeviceContext" for mode in modes):
        return "a torch mode watches the operations"
    return None
