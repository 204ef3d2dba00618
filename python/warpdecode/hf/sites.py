"""Where a model's routed experts are, and what the library knows of their family."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from ..checkpoint import Checkpoint


class Site(NamedTuple):
    name: str  # of the experts module
    layer: int | None
    config: Any  # of the innermost model around it

    @property
    def block_name(self) -> str:
        return self.name.rpartition(".")[0]


def sites_of(model: nn.Module) -> list[Site]:
    """Of modules inside one another, such as an adapter and what it wraps, only the outermost counts."""
    configs: dict[str, Any] = {}
    sites: list[Site] = []
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            configs[f"{name}." if name else ""] = module.config
        inside_last = bool(sites) and name.startswith(f"{sites[-1].name}.")
        if not inside_last and (name.rpartition(".")[2] == "experts" or hasattr(module, "is_concatenated")):
            layer = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
            config = configs[max((start for start in configs if name.startswith(start)), key=len)]
            sites.append(Site(name, int(layer[1]) if layer else None, config))
    return sites


def describe(config: Any, quantization: Any = None, files: Sequence[str] | None = None) -> Checkpoint:
    """The config as it is now, with `quantization` in place of its own."""
    fields = json.loads(config.to_json_string(use_diff=False))
    (fields.get("text_config") or {}).pop("quantization_config", None)
    return Checkpoint(config_json=json.dumps(fields | {"quantization_config": quantization}), files=files)
