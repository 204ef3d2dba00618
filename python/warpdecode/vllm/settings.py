"""The plugin's settings. They are keys of vLLM's additional config, which reaches every worker."""

from typing import Any, NamedTuple

from .. import abi
from ..options import PACKED_BF16

# The first of each is the default.
_CHOICES = {"warpdecode": ("steps", "blocks", "off"), "warpdecode_format": ("stored", PACKED_BF16)}


class Settings(NamedTuple):
    scope: str
    format: str


def settings_of(config: Any) -> Settings:
    """Also writes the defaults into the config. It keys vLLM's compile cache, whose stock graphs do not fit ours."""
    given = config.additional_config
    if not isinstance(given, dict):  # another plugin's object, which has no room for them
        return Settings("off", "stored")
    for key, choices in _CHOICES.items():
        if given.setdefault(key, choices[0]) not in choices:
            raise abi.InvalidArgumentError(
                f"additional_config's {key} is {given[key]!r}; it must be one of {', '.join(choices)}"
            )
    return Settings(*(given[key] for key in _CHOICES))
