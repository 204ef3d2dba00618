"""The rows of the peer benchmark."""

import json
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar

Row = dict[str, Any]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_NEEDED = ("model", "format", "routing", "tokens", "kernel")
_SCOPES = {"from_logits": "with top-k", "block": "whole block"}


def load(path: Path) -> dict[str, Any]:
    """Raises ValueError or OSError."""
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(report, dict) or report.get("version") != 1 or not report.get("rows"):
        raise ValueError(f"{path} is not a version 1 benchmark report with rows")
    for row in report["rows"]:
        if missing := [name for name in _NEEDED if name not in row]:
            raise ValueError(f"{path} has a row without {missing[0]!r}")
    return report


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def is_ours(row: Row) -> bool:
    return str(row["kernel"]).startswith("warpdecode")


def layer_of(row: Row) -> str:
    added = [text for flag, text in _SCOPES.items() if row.get(flag)]
    return ", ".join([str(row["model"]), str(row["format"]), *added])


def times_experts_alone(row: Row) -> bool:
    return not any(row.get(flag) for flag in _SCOPES)


def is_valid(row: Row) -> bool:
    return "microseconds" in row and bool(row.get("passed", True))
