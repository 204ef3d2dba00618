"""The project's speed targets, for an H100 at 1 to 64 tokens, and how each measured row stands against them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .results import Row, is_default, is_four_bits, is_valid, layer_of, times_experts_alone

MOST_TOKENS = 64
MODELS = ("qwen3-30b", "qwen3-next", "dsv3-tp8", "mixtral", "gpt-oss-20b")

Level = tuple[float, float]


@dataclass(frozen=True)
class Target:
    """A time of at most `factor * reference + microseconds`, at each of two levels. Some have only an aim."""

    name: str
    reference: str
    required: Level | None
    aim: Level

    @property
    def lowest(self) -> Level:
        return self.required or self.aim

    def text(self, level: Level) -> str:
        factor, microseconds = level
        if factor < 1:
            return f"{1 / factor:.2f}x as fast as {self.reference}"
        scaled = self.reference if factor == 1 else f"{factor:.2f} x {self.reference}"
        return f"{scaled} + {microseconds:g} us" if microseconds else scaled


WIDE = Target("8- and 16-bit experts", "floor", (1.08, 5), (1.03, 3))
NARROW = Target("4-bit experts", "floor", (1.25, 6), (1.10, 4))
ROUTER = Target("the router and top-k", "their floor", (1, 4), (1, 2))
ONE_TOKEN = Target("one FP8 token on Qwen3-30B-A3B", "vLLM", (1 / 1.35, 0), (1 / 1.55, 0))
WHOLE_BLOCK = Target("the same with the router", "vLLM", None, (1 / 1.84, 0))
PACKED = Target("packed BF16 on Qwen3-30B-A3B", "vLLM in BF16", (1 / 1.28, 0), (1 / 1.40, 0))
INVARIANCE = Target("batch invariance", "the default", (1.10, 0), (1, 0))
TARGETS = (WIDE, NARROW, ROUTER, ONE_TOKEN, WHOLE_BLOCK, PACKED, INVARIANCE)


@dataclass(frozen=True)
class Standing:
    target: Target
    row: Row
    microseconds: float
    reference: float

    @property
    def is_binding(self) -> bool:
        """Rows of other models are marked too, for comparison."""
        return self.row["model"] in MODELS

    def excess(self, level: Level) -> float:
        """Microseconds over the limit; not positive where it is met."""
        return self.microseconds - (level[0] * self.reference + level[1])

    def verdict(self) -> str:
        if self.excess(self.target.aim) <= 0:
            return "aim"
        excess = self.excess(self.target.lowest)
        return "required" if excess <= 0 else f"**{max(excess, 0.1):.1f} over**"


def batch_of(row: Row) -> tuple[str, str, int]:
    return layer_of(row), row["routing"], row["tokens"]


def _of_experts(rows: list[Row]) -> Iterator[Standing]:
    vllm = {batch_of(row): row["microseconds"] for row in rows if row["kernel"] == "vllm"}
    default = {batch_of(row): row["microseconds"] for row in rows if is_default(row)}
    for row in rows:
        time = row["microseconds"]
        if row.get("batch_invariant") and not row.get("tuning") and batch_of(row) in default:
            yield Standing(INVARIANCE, row, time, default[batch_of(row)])
        if is_default(row) and times_experts_alone(row):
            target = NARROW if is_four_bits(row) else WIDE
            yield Standing(target, row, time, row["floor_microseconds"])
        if row["model"] != "qwen3-30b" or batch_of(row) not in vllm:
            continue
        if row["kernel"] == "warpdecode-packed" and times_experts_alone(row):
            yield Standing(PACKED, row, time, vllm[batch_of(row)])
        elif is_default(row) and (row["format"], row["tokens"]) == ("fp8", 1):
            yield Standing(WHOLE_BLOCK if row.get("block") else ONE_TOKEN, row, time, vllm[batch_of(row)])


def standings(reports: list[dict[str, Any]]) -> list[Standing]:
    found: list[Standing] = []
    for report in reports:
        if "H100" not in str(report.get("device")) or report.get("overlap_launch") or report.get("block"):
            continue
        rows = [row for row in report["rows"] if is_valid(row) and row["tokens"] <= MOST_TOKENS]
        if report.get("route"):
            found += [
                Standing(ROUTER, row, row["microseconds"], row["floor_microseconds"]) for row in rows if is_default(row)
            ]
        else:
            found += _of_experts(rows)
    return found
