"""Time against tokens, on logarithmic axes, with the floor drawn in. Plain SVG text stays small in the docs."""

import itertools
import math
from dataclasses import dataclass
from html import escape

from .results import Row, grouped, is_valid, layer_of, series_of

_WIDTH, _HEIGHT, _COLUMNS, _LEGEND_HEIGHT = 300, 250, 3, 30
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, _WIDTH - 14, 24, _HEIGHT - 40
# For colour blindness: Okabe and Ito's, with Paul Tol's wine in place of their yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#000000")
_LABEL_WIDTH = 16
_FLOOR_STYLE = 'stroke="#555" stroke-dasharray="4 3"'
# They would hide the lines that they lie next to, or stretch the axis.
_ONLY_IN_TABLES = ("warpdecode-overlap", "warpdecode-invariant", "vllm-gemms-alone", "batched_mm")

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = 0.5 if self.low == self.high else math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        return [
            tick for power in decades for digit in (1, 2, 5) if self.low <= (tick := digit * 10**power) <= self.high
        ]


def _text(x: float, y: float, text: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{extra}>{escape(text)}</text>'


def _polyline(points: Points, style: str) -> str:
    # The first point is repeated so that a line of one point still shows.
    return f'<polyline points="{" ".join(f"{x},{y}" for x, y in [points[0], *points])}" fill="none" {style}/>'


def _spaced(values: list[int], axis: LogAxis) -> list[int]:
    """Those whose labels have room."""
    kept = values[:1]
    for value in values:
        if axis(value) - axis(kept[-1]) >= _LABEL_WIDTH:
            kept.append(value)
    return kept


def _panel(title: str, rows: list[Row], styles: dict[str, str]) -> list[str]:
    floor = {row["tokens"]: row["floor_microseconds"] for row in rows}
    times = [*floor.values(), *(row["microseconds"] for row in rows)]
    x, y = LogAxis(min(floor), max(floor), _LEFT, _RIGHT), LogAxis(min(times) / 1.2, max(times) * 1.2, _BOTTOM, _TOP)
    middle = (_LEFT + _RIGHT) / 2
    parts = [_text(middle, _TOP - 8, title, extra=' font-weight="bold"'), _text(middle, _BOTTOM + 30, "tokens")]
    parts.append(_text(-(_TOP + _BOTTOM) / 2, 14, "microseconds", extra=' transform="rotate(-90)"'))
    for tick in y.ticks():
        parts.append(_polyline([(_LEFT, y(tick)), (_RIGHT, y(tick))], 'stroke="#ddd"'))
        parts.append(_text(_LEFT - 5, y(tick) + 4, f"{tick:g}", "end"))
    parts += [_text(x(tokens), _BOTTOM + 15, str(tokens)) for tokens in _spaced(sorted(floor), x)]
    parts.append(_polyline(sorted((x(tokens), y(time)) for tokens, time in floor.items()), _FLOOR_STYLE))
    for name, own in grouped(rows, series_of).items():
        parts.append(_polyline(sorted((x(row["tokens"]), y(row["microseconds"])) for row in own), styles[name]))
    return parts


def _legend(styles: dict[str, str]) -> tuple[list[str], int]:
    parts, left = [], _LEFT
    for name, style in {**styles, "floor": _FLOOR_STYLE}.items():
        parts += [_polyline([(left, 14), (left + 20, 14)], style), _text(left + 25, 18, name, "start")]
        left += 45 + 7 * len(name)
    return parts, left


def plot(rows: list[Row]) -> str:
    """One panel for each layer, under the first routing that was measured."""
    rows = [row for row in rows if is_valid(row) and row["kernel"] not in _ONLY_IN_TABLES]
    rows = [row for row in rows if row["routing"] == rows[0]["routing"]]
    colours = zip(grouped(rows, series_of), itertools.cycle(_COLOURS))
    styles = {name: f'stroke="{colour}" stroke-width="2" stroke-linecap="round"' for name, colour in colours}
    panels = grouped(rows, layer_of)
    parts, legend_width = _legend(styles)
    for index, (title, own) in enumerate(panels.items()):
        corner = (index % _COLUMNS * _WIDTH, _LEGEND_HEIGHT + index // _COLUMNS * _HEIGHT)
        parts += [f'<g transform="translate{corner}">', *_panel(title, own, styles), "</g>"]
    width = max(legend_width, min(len(panels), _COLUMNS) * _WIDTH)
    height = _LEGEND_HEIGHT + math.ceil(len(panels) / _COLUMNS) * _HEIGHT
    size = f'width="{width}" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([start, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
