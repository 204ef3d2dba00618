"""What `accelerate` did to each block."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from .step import Path


@dataclass(frozen=True)
class Entry:
    """`replaced` is the whole `block`, its `experts` alone, or `nothing`. `reason` says why it is not the block."""

    name: str
    replaced: Literal["block", "experts", "nothing"]
    format: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Report:
    """`step` is how generate() decodes. `dense_formats` are those of layers outside the blocks, BF16 aside.

    `notes` say what was rounded or widened on the way.
    """

    entries: tuple[Entry, ...]
    step: Path | None = None
    dense_formats: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        groups = defaultdict(list)
        for entry in self.entries:
            groups[entry.replaced, entry.format, entry.reason].append(entry.name)
        verbs = {"block": "replaced whole", "experts": "replaced the experts of", "nothing": "left"}
        lines = []
        for (replaced, format, reason), names in groups.items():
            span = names[0] if len(names) == 1 else f"{len(names)} blocks, {names[0]} to {names[-1]}"
            details = (f" ({format})" if format else "") + (f": {reason}" if reason else "")
            lines.append(f"warpdecode {verbs[replaced]} {span}{details}")
        if self.dense_formats:
            lines.append(f"warpdecode holds dense layers in {' and '.join(self.dense_formats)}")
        lines += [str(self.step)] if self.step else []
        return "\n".join([*(lines or ["warpdecode found no MoE blocks"]), *(f"note: {note}" for note in self.notes)])
