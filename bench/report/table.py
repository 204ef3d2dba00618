"""Markdown tables. Times are microseconds, and a peer's time over ours is in bold where the peer is faster."""

import re
from collections.abc import Callable, Iterator

from .curves import LABELS, OURS, PACKED, Curve, Curves, layers_of, ratios
from .results import Row, grouped, is_ours, is_valid, layer_of


def escaped(text: str) -> str:
    return re.sub(r"([\\|<>&`*\[\]])", r"\\\1", " ".join(text.split()))


def _grid(heading: list[str], lines: list[list[str]], text_columns: int = 1) -> str:
    rule = ["---" if column < text_columns else "--:" for column in range(len(heading))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, rule, *lines))


def _ratio(value: float) -> str:
    """A loss is rounded down to show as one."""
    return f"{value:.2f}" if value >= 1 else f"**{min(value, 0.99):.2f}**"


def _time(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def _cell(row: Row | None, ours: Row | None) -> str:
    if row is None:
        return ""
    if not is_valid(row):
        return "wrong" if "microseconds" in row else "did not run"
    time = f"{row['microseconds']:.1f}"
    return time if ours is None or is_ours(row) else f"{time} ({_ratio(row['microseconds'] / ours['microseconds'])})"


def _line(batch: list[Row], kernels: list[str]) -> list[str]:
    by_kernel = {row["kernel"]: row for row in batch}
    ours = next((row for row in batch if row["kernel"] == OURS and is_valid(row)), None)
    timed = next((row for row in batch if "floor_microseconds" in row), None)
    sizes = [f"{timed['bytes'] / 1e6:.1f}", f"{timed['floor_microseconds']:.1f}"] if timed else ["", ""]
    times = [_cell(by_kernel.get(kernel), ours) for kernel in kernels]
    return [escaped(batch[0]["routing"]), str(batch[0]["tokens"]), *sizes, *times]


def _notes(rows: list[Row]) -> list[str]:
    checked = grouped((row for row in rows if row.get("relative_l2") is not None), lambda row: row["kernel"])
    errors = [f"{escaped(name)} {max(row['relative_l2'] for row in own):.2g}" for name, own in checked.items()]
    notes = [f"Largest relative L2 error: {', '.join(errors)}."] if errors else []
    refusals = dict.fromkeys((row["kernel"], row["refused"]) for row in rows if "refused" in row)
    return notes + [f"{escaped(name)} did not run: {escaped(reason)}" for name, reason in refusals]


def _table(title: str, rows: list[Row]) -> str:
    kernels = list(grouped(rows, lambda row: row["kernel"]))
    lines = [_line(batch, kernels) for batch in grouped(rows, lambda row: (row["routing"], row["tokens"])).values()]
    grid = _grid(["routing", "tokens", "MB", "floor", *map(escaped, kernels)], lines)
    return "\n\n".join([f"### {escaped(title)}", grid, *_notes(rows)])


def tables(rows: list[Row]) -> str:
    """Every row: a table for each layer, with a line for each batch and a column for each kernel."""
    return "\n\n".join(_table(title, own) for title, own in grouped(rows, layer_of).items())


def _overview_lines(routings: dict[str, Curves]) -> Iterator[tuple[str, Curve, Callable[[float], str]]]:
    (_, first), *others = routings.items()
    ours = first.kernels.get(OURS, {})
    yield "floor, us", first.floor, _time
    yield "warpdecode, us", ours, _time
    for name, curve in first.peers.items():
        yield LABELS[name], ratios(curve, ours), _ratio
    for routing, curves in others:
        yield f"fastest peer, {routing}", curves.lead(), _ratio
    if PACKED in first.kernels:
        yield "packed, us", first.kernels[PACKED], _time
        yield "fastest peer over packed", first.lead(PACKED), _ratio
        for routing, curves in others:
            yield f"the same, {routing}", curves.lead(PACKED), _ratio


def overview(rows: list[Row]) -> str:
    """One table of all layers, with a column for each batch size."""
    layers = layers_of(rows)
    sizes = sorted({tokens for routings in layers.values() for curves in routings.values() for tokens in curves.floor})
    lines = [
        ["" if index else escaped(layer), escaped(label), *(text(curve[n]) if n in curve else "" for n in sizes)]
        for layer, routings in layers.items()
        for index, (label, curve, text) in enumerate(_overview_lines(routings))
    ]
    return _grid(["layer", "tokens", *(f"{tokens:,}" for tokens in sizes)], lines, text_columns=2)
