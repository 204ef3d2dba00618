"""A model's folder, with what transformers would download for it. transformers then chooses among the files there."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers import utils
from transformers.modeling_utils import _add_variant

from .. import abi

MODELOPT_CONFIG = "hf_quant_config.json"

_HUB_KEYWORDS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_SMALL_FILES = (
    utils.CONFIG_NAME,
    utils.GENERATION_CONFIG_NAME,
    MODELOPT_CONFIG,
    "adapter_config.json",
    "adapter_model.*",
)
_WEIGHTS = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)


def read_json(path: Path) -> Any:
    """None if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise abi.BadFileError(f"{path}: is not valid JSON: {error}") from error


def _folder(name: str | os.PathLike[str], options: dict[str, Any], hub_options: dict[str, Any]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if not isinstance(name, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise abi.BadFileError(f"{os.fspath(name)} is not a folder")
    subfolder = Path(options.get("subfolder") or "")

    def download(*files: str) -> Path:
        patterns = [str(subfolder / file) for file in files]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, **hub_options))

    folder = download(*_SMALL_FILES, *(["*.py"] if options.get("trust_remote_code") else []))
    named = (read_json(folder / subfolder / utils.CONFIG_NAME) or {}).get("transformers_weights")
    usual = _WEIGHTS[2:] if options.get("use_safetensors") is False else _WEIGHTS
    for file in [named] if named else [_add_variant(file, options.get("variant")) for file in usual]:
        folder = download(file)
        if (found := folder / subfolder / file).exists():
            return download(*set(read_json(found)["weight_map"].values())) if found.suffix == ".json" else folder
    return folder


def resolve(name: str | os.PathLike[str], options: dict[str, Any]) -> Path:
    """The base model's folder. Takes the Hub's keywords out of `options`, and points them at any adapter."""
    hub_options = {key: options.pop(key) for key in _HUB_KEYWORDS if key in options}
    folder = _folder(name, options, hub_options)
    files = folder / (options.get("subfolder") or "")
    adapter = read_json(files / "adapter_config.json")
    if adapter is None:
        return folder
    if not utils.is_peft_available():
        raise abi.UnsupportedError(f"{os.fspath(name)} holds an adapter, which needs the package peft")
    if Path(name).is_dir() and (files / utils.CONFIG_NAME).exists():
        return folder
    options.pop("subfolder", None)
    hub_options.pop("revision", None)
    options["adapter_kwargs"] = {**(options.get("adapter_kwargs") or {}), "_adapter_model_path": str(files)}
    return _folder(adapter["base_model_name_or_path"], options, hub_options)
