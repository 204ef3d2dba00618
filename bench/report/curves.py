"""A report as the docs show it: for each layer, every kernel's time against tokens."""

from dataclasses import dataclass

from .results import Row, grouped, is_ours, is_valid, layer_of, times_experts_alone

Curve = dict[int, float]  # by tokens

OURS, PACKED = "warpdecode", "warpdecode-packed"
# The kernels that are shown. The others are variations of these, or far behind.
LABELS = {
    OURS: "warpdecode",
    PACKED: "warpdecode, packed",
    "vllm": "vLLM's Triton kernel",
    "flashinfer": "FlashInfer CuTe DSL",
    "triton_kernels": "triton_kernels",
    "humming": "Humming",
    "humming-a8": "Humming, FP8 activations",
}


def _curve(rows: list[Row], field: str = "microseconds") -> Curve:
    return dict(sorted((row["tokens"], row[field]) for row in rows))


def ratios(theirs: Curve, ours: Curve) -> Curve:
    """Under 1 where we lose."""
    return {tokens: time / ours[tokens] for tokens, time in theirs.items() if tokens in ours}


@dataclass(frozen=True)
class Curves:
    """Of one layer under one routing."""

    floor: Curve
    kernels: dict[str, Curve]
    peers: dict[str, Curve]

    @property
    def fastest_peer(self) -> Curve:
        sizes = sorted({tokens for curve in self.peers.values() for tokens in curve})
        return {tokens: min(curve[tokens] for curve in self.peers.values() if tokens in curve) for tokens in sizes}

    def lead(self, kernel: str = OURS) -> Curve:
        return ratios(self.fastest_peer, self.kernels.get(kernel, {}))


def _curves(rows: list[Row]) -> Curves:
    by_kernel = grouped(rows, lambda row: row["kernel"])
    kernels = {name: _curve(own) for name, own in by_kernel.items()}
    peers = {name: kernels[name] for name, own in by_kernel.items() if not is_ours(own[0])}
    return Curves(_curve(rows, "floor_microseconds"), kernels, peers)


def layers_of(rows: list[Row]) -> dict[str, dict[str, Curves]]:
    """By layer and then by routing, in the order measured. A kernel that was wrong has no time."""
    shown = [row for row in rows if is_valid(row) and times_experts_alone(row) and row["kernel"] in LABELS]
    if not shown:
        raise ValueError("the report has no time of `python -m peers` to show")
    return {
        layer: {routing: _curves(each) for routing, each in grouped(own, lambda row: row["routing"]).items()}
        for layer, own in grouped(shown, layer_of).items()
    }
