"""Time against tokens for each layer, above a strip that shows where a peer is faster."""

import io
import math

import matplotlib
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator

from .curves import LABELS, OURS, Curves, layers_of
from .results import Row

_COLUMNS = 3
# For colour blindness: Okabe and Ito's, with Paul Tol's wine in place of their yellow.
_COLOURS = dict(zip(LABELS, ("#0072b2", "#56b4e9", "#d55e00", "#882255", "#009e73", "#cc79a7", "#e69f00"), strict=True))
# Text stays text, and the same rows give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "warpdecode", "font.size": 8, "text.parse_math": False}


def _panel(figure: SubFigure, title: str, routings: dict[str, Curves]) -> None:
    times, lead = figure.subplots(2, sharex=True, height_ratios=[3, 1.3])
    routing, first = next(iter(routings.items()))
    times.plot(*zip(*first.floor.items(), strict=True), "--", color="0.4", linewidth=1, label="read floor")
    for name, curve in first.kernels.items():
        width, layer = (2, 3) if name == OURS else (1, 2)
        style = {"color": _COLOURS[name], "linewidth": width, "zorder": layer, "label": LABELS[name]}
        times.plot(list(curve), list(curve.values()), ".-", markersize=3, **style)
    times.set(title=f"{title}, {routing}", ylabel="microseconds", yscale="log")
    times.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    times.yaxis.set_major_formatter("{x:,g}")
    times.yaxis.set_minor_formatter("")
    times.legend(fontsize=7, frameon=False)

    for (name, curves), line in zip(routings.items(), (".-", ".:"), strict=False):
        lead.plot(list(curves.lead()), list(curves.lead().values()), line, color=_COLOURS[OURS], label=name)
    low, high = lead.get_ylim()
    low, high = min(low, 0.8), max(high, 1.2)
    lead.axhspan(low, 1, color="#d55e00", alpha=0.15, linewidth=0, label="we lose")
    lead.set(xlabel="tokens", ylabel="fastest peer / ours", ylim=(low, high))
    lead.set_xscale("log", base=2)
    lead.xaxis.set_major_formatter("{x:,g}")
    lead.legend(fontsize=6, frameon=False, ncols=3, loc="upper right")
    for axes in (times, lead):
        axes.grid(color="0.9")


def plot(rows: list[Row]) -> str:
    """As SVG. The times are those of the first routing measured."""
    layers = layers_of(rows)
    columns, lines = min(len(layers), _COLUMNS), math.ceil(len(layers) / _COLUMNS)
    with matplotlib.rc_context(_STYLE), io.StringIO() as text:
        figure = Figure(figsize=(3.7 * columns, 3.9 * lines), layout="constrained")
        for panel, layer in zip(figure.subfigures(lines, columns, squeeze=False).flat, layers.items(), strict=False):
            _panel(panel, *layer)
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return text.getvalue()
