"""Loads a quantised checkpoint with its routed experts still packed. transformers loads the rest, widened to BF16."""

import contextlib
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors import SafetensorError, safe_open

from .. import abi
from .._operands import device_obstacle
from .._structs import code_bits
from ..checkpoint import Checkpoint
from ..options import ExpertsOptions
from . import packed
from .replace import accelerate

_HUB_KEYWORDS = ("revision", "token", "cache_dir", "local_files_only")
_PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")
_PACKED_NAMES = ("weight_packed", "qweight")
_CACHE_SCALES = ("k_scale", "v_scale")


class _Widened:
    """A quantised linear layer's weight, which like a safetensors slice is read only when transformers asks."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint, self._prefix = checkpoint, prefix

    def get_dtype(self) -> str:
        return "BF16"

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._checkpoint.load_matrix(self._prefix)[index]


def _folder(name: str | os.PathLike[str], hub_options: dict[str, Any]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if not isinstance(name, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise abi.BadFileError(f"{os.fspath(name)} is not a folder")
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"], **hub_options))


def _open_tensors(folder: Path, files: contextlib.ExitStack) -> dict[str, Any]:
    index = folder / "model.safetensors.index.json"
    names = {"model.safetensors"}
    if index.exists():
        names = set(json.loads(index.read_text("utf-8-sig"))["weight_map"].values())
    slices = {}
    for name in sorted(names):
        try:
            file = files.enter_context(safe_open(folder / name, framework="pt"))
        except (OSError, SafetensorError) as error:
            raise abi.BadFileError(f"{folder / name}: {error}") from error
        slices.update({key: file.get_slice(key) for key in file.keys()})  # noqa: SIM118
    return slices


def _widen_linear_layers(slices: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    parts = {key: key.rpartition(".") for key in slices}
    quantised = {
        prefix
        for key, (prefix, _, leaf) in parts.items()
        if leaf in _PACKED_NAMES or (leaf == "weight" and slices[key].get_dtype() not in _PLAIN_DTYPES)
    }
    kept = {
        key: slices[key]
        for key, (prefix, _, leaf) in parts.items()
        if (prefix not in quantised or leaf == "bias") and leaf not in _CACHE_SCALES
    }
    return kept | {f"{prefix}.weight": _Widened(checkpoint, prefix) for prefix in quantised}


def _class_and_config(folder: Path) -> tuple[Any, Any]:
    """By architecture first: Kimi K2 names DeepSeek-V3's, under a model type that transformers lacks."""
    fields, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    named = next(filter(None, (getattr(transformers, name, None) for name in fields.get("architectures") or ())), None)
    for part in (fields, fields.get("text_config") or {}):
        part.pop("quantization_config", None)
    model_type = fields.pop("model_type")
    config = (named.config_class if named else transformers.CONFIG_MAPPING[model_type]).from_dict(fields)
    return named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def _layer_bytes(routed: Iterable[Any], checkpoint: Checkpoint, target: ExpertsOptions | None) -> int:
    """About what one layer's experts will take."""
    item_bytes = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}
    total = sum(math.prod(part.get_shape()) * item_bytes.get(part.get_dtype(), 1) for part in routed)
    if target is not None and total:  # one more bit a weight covers any format's scales
        total = total * (code_bits(target) + 1) // code_bits(checkpoint.rules(checkpoint.moe_layers[0]).experts)
    return total // max(len(checkpoint.moe_layers), 1)


def _load_without_experts(folder: Path, checkpoint: Checkpoint, target: ExpertsOptions | None, **options: Any) -> Any:
    model_class, config = _class_and_config(folder)
    in_blocks = {name for layer in checkpoint.moe_layers for name in checkpoint.tensor_names(layer)}
    with contextlib.ExitStack() as files:
        slices = _open_tensors(folder, files)
        stacked = {key for key in in_blocks & slices.keys() if len(slices[key].get_shape()) > 2}
        routed = stacked | {key for key in slices if ".experts." in key}
        room = packed.PackedConfig(_layer_bytes((slices[key] for key in routed & in_blocks), checkpoint, target))
        rest = _widen_linear_layers({key: part for key, part in slices.items() if key not in routed}, checkpoint)
        return model_class.from_pretrained(None, config=config, state_dict=rest, quantization_config=room, **options)


def _load_experts(model: Any, name: str, checkpoint: Checkpoint, target: ExpertsOptions | None) -> None:
    device = model.get_submodule(name).room.device
    layer = packed.layer_of(name)
    obstacle = device_obstacle(device.type)
    if layer is None or obstacle:
        raise abi.UnsupportedError(f"{name} cannot be loaded: {obstacle or 'it is not in a decoder layer'}")
    model.get_submodule(name).room = None
    experts = checkpoint.load_block(layer).experts.to(device)
    if target is not None and target.format != experts.options.format:
        experts = experts.quantized(target.format, target.group_size)
    packed.install(model, name, experts)


def from_pretrained(
    name_or_path: str | os.PathLike[str], *, format: str | None = None, group_size: int = 0, **options: Any
) -> Any:
    """Loads and accelerates a model from a folder or the Hub, with its routed experts as the checkpoint packs them.

    With `format`, each layer's experts are quantised to it as they load. Other keywords, such as `device_map`, go to
    transformers. What `accelerate` reported is kept in `model.warpdecode_report`.
    """
    for keyword in ("config", "distributed_config", "tp_plan", "quantization_config"):
        if keyword in options:
            raise abi.UnsupportedError(f"warpdecode.from_pretrained does not take {keyword}")
    target = None if format is None else ExpertsOptions(format, group_size)
    folder = _folder(name_or_path, {key: options.pop(key) for key in _HUB_KEYWORDS if key in options})
    checkpoint = Checkpoint(folder)
    options.setdefault("dtype", torch.bfloat16)
    model = _load_without_experts(folder, checkpoint, target, **options)
    for name in packed.experts_modules(model):
        _load_experts(model, name, checkpoint, target)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    model.warpdecode_report = accelerate(model)
    return model
