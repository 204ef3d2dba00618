"""`from_pretrained`: transformers' own, with the routed experts left as the checkpoint packs them."""

import contextlib
import copy
import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import abi
from ..options import ExpertsOptions
from . import hub
from .replace import accelerate
from .weights import Load


def _named_class(architectures: Any) -> Any:
    return next(filter(None, (getattr(transformers, name, None) for name in architectures or ())), None)


def _config(fields: dict[str, Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the overrides among `options`, and the rest of those. Kimi K2 is DeepSeek-V3's class under its own type."""
    model_type, named = fields.pop("model_type", None), _named_class(fields.get("architectures"))
    is_known = model_type in transformers.CONFIG_MAPPING
    if not is_known and named is None:
        raise abi.UnsupportedError(f"transformers has no model_type {model_type!r}")
    kind = transformers.CONFIG_MAPPING[model_type] if is_known else named.config_class
    return kind.from_dict(fields, return_unused_kwargs=True, **options)


def _model_class(config: Any) -> Any:
    named = _named_class(config.architectures)
    if named is not None and isinstance(config, named.config_class):
        return named
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise abi.UnsupportedError(f"transformers has no class that generates text for {config.model_type!r}")


def _take_quantization(config: Any) -> Any:
    found = [each.__dict__.pop("quantization_config", None) for each in (config, config.get_text_config())]
    given = found[0] or found[1]
    return given.to_dict() if hasattr(given, "to_dict") else given


def _load(folder: Path, target: ExpertsOptions | None, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """What transformers returns, and the notes for the report."""
    files, given = folder / (options.get("subfolder") or ""), options.pop("config", None)
    is_object = isinstance(given, transformers.PreTrainedConfig)
    fields, _ = transformers.PreTrainedConfig.get_config_dict(files if is_object else given or files)
    if not fields and not is_object:
        raise abi.BadFileError(f"{files} has no config.json")
    modelopt = (hub.read_json(files / hub.MODELOPT_CONFIG) or {}).get("quantization")
    stored = (
        fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config") or modelopt
    )
    dtype, older_dtype = options.pop("dtype", None), options.pop("torch_dtype", None)
    dtype, notes = dtype or older_dtype, []
    if dtype is None and (own := fields.get("dtype") or fields.get("torch_dtype")) not in (None, "bfloat16"):
        notes.append(f"the model was rounded from {own} to BF16; dtype='auto' keeps it")
    dtype = dtype or torch.bfloat16

    if options.get("trust_remote_code") and "AutoModelForCausalLM" in fields.get("auto_map", ()):
        if stored is None:
            options |= {"config": given} if is_object else {}
            return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options), notes
        notes.append("the model is transformers' own class, not the repository's, whose experts cannot be packed")
    config, options = (copy.deepcopy(given), options) if is_object else _config(fields, options)
    with contextlib.closing(Load(_take_quantization(config) or stored, target)) as load:
        loader = load.loader(_model_class(config))
        loaded = loader.from_pretrained(str(folder), config=config, dtype=dtype, quantization_config=load, **options)
    return loaded, notes + load.notes


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    format: str | None = None,
    group_size: int = 0,
    dense_format: str | None = None,
    **options: Any,
) -> Any:
    """Loads and accelerates a model from a folder or the Hub, with its routed experts as the checkpoint packs them.

    With `format`, each layer's experts are quantised to it as they load. Other keywords, such as `device_map`, go to
    transformers. What `accelerate` reported is kept in `model.warpdecode_report`.
    """
    if options.pop("quantization_config", None) is not None:
        raise abi.UnsupportedError("warpdecode.from_pretrained does not take quantization_config; name a format")
    target = None if format is None else ExpertsOptions(format, group_size)
    loaded, notes = _load(hub.resolve(name_or_path, options), target, options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info
    if not Path(name_or_path).is_dir() and not getattr(model, "_hf_peft_config_loaded", False):
        model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    report = accelerate(model, format, group_size, dense_format=dense_format)
    model.warpdecode_report = dataclasses.replace(report, notes=(*notes, *report.notes))
    if widened := [note for note in notes if "experts are widened" in note]:
        more = f" (and so are those of {len(widened) - 1} more)" if len(widened) > 1 else ""
        warnings.warn(f"warpdecode: {widened[0]}{more}", stacklevel=2)
    return loaded
