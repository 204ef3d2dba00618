"""Markdown tables: one for each layer, with a row for each batch and a column for each kernel."""

import re
from collections.abc import Sequence

from .results import Row, grouped, is_ours, is_valid, layer_of, series_of
from .targets import INVARIANCE, ONE_TOKEN, PACKED, WHOLE_BLOCK, Standing


def escaped(text: str) -> str:
    return re.sub(r"([\\|<>&`*\[\]])", r"\\\1", " ".join(text.split()))


def grid(heading: list[str], lines: list[list[str]], text_columns: int = 1) -> str:
    rule = ["---" if column < text_columns else "--:" for column in range(len(heading))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, rule, *lines))


def _cell(row: Row | None, ours: Row | None) -> str:
    if row is None:
        return ""
    if not is_valid(row):
        return "wrong" if "microseconds" in row else "did not run"
    if ours is None or is_ours(row):
        return f"{row['microseconds']:.1f}"
    ratio = row["microseconds"] / ours["microseconds"]
    return (
        f"{row['microseconds']:.1f} ({ratio:.2f}x)" if ratio >= 1 else f"{row['microseconds']:.1f} (**{ratio:.2f}x**)"
    )


def _line(batch: list[Row], columns: list[str]) -> list[str]:
    by_series = {series_of(row): row for row in batch}
    ours = next((row for row in batch if is_ours(row) and is_valid(row)), None)
    timed = next((row for row in batch if "floor_microseconds" in row), None)
    sizes = [f"{timed['bytes'] / 1e6:.1f}", f"{timed['floor_microseconds']:.1f}"] if timed else ["", ""]
    rate = f"{ours['bytes'] / ours['microseconds'] / 1e6:.2f}" if ours else ""
    times = [_cell(by_series.get(column), ours) for column in columns]
    return [escaped(batch[0]["routing"]), str(batch[0]["tokens"]), *sizes, times[0], rate, *times[1:]]


def _notes(rows: list[Row]) -> list[str]:
    checked = grouped((row for row in rows if row.get("relative_l2") is not None), series_of)
    errors = [f"{escaped(name)} {max(row['relative_l2'] for row in own):.2g}" for name, own in checked.items()]
    notes = [f"Largest relative L2 error: {', '.join(errors)}."] if errors else []
    refusals = dict.fromkeys((series_of(row), row["refused"]) for row in rows if "refused" in row)
    return notes + [f"{escaped(name)} did not run: {escaped(reason)}" for name, reason in refusals]


def _verdicts(batch: list[Row], standings: Sequence[Standing]) -> str:
    def text(one: Standing) -> str:
        if one.target is INVARIANCE:
            return f"invariance {one.microseconds / one.reference - 1:+.1%}: {one.verdict()}"
        if one.target not in (ONE_TOKEN, WHOLE_BLOCK, PACKED):
            return one.verdict()
        series = "packed " if one.target is PACKED else ""
        return f"{series}{one.reference / one.microseconds:.2f}x vllm: {one.verdict()}"

    return "; ".join(text(one) for one in standings if any(one.row is row for row in batch))


def _router_time(row: Row) -> str:
    return f"{row['router_microseconds']:.1f}" if "router_microseconds" in row else ""


def _table(title: str, rows: list[Row], standings: Sequence[Standing]) -> str:
    columns = list(grouped(rows, series_of))
    heading = ["routing", "tokens", "MB", "floor", escaped(columns[0]), "TB/s", *map(escaped, columns[1:])]
    batches = grouped(rows, lambda row: (row["routing"], row["tokens"])).values()
    lines = [_line(batch, columns) for batch in batches]
    optional = {
        "of which router": [_router_time(batch[0]) for batch in batches],
        "target": [_verdicts(batch, standings) for batch in batches],
    }
    for name, cells in optional.items():
        if any(cells):
            heading.append(name)
            lines = [[*line, cell] for line, cell in zip(lines, cells, strict=True)]
    return "\n\n".join([f"### {escaped(title)}", grid(heading, lines), *_notes(rows)])


def tables(rows: list[Row], standings: Sequence[Standing] = ()) -> str:
    """Times are microseconds. A peer's is followed by its ratio to the library's, in bold where the peer wins."""
    return "\n\n".join(_table(title, own, standings) for title, own in grouped(rows, layer_of).items())
