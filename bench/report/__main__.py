"""Draws a report of `python -m peers` beside it, and puts that plot and its table into a page."""

import argparse
import os
import re
from pathlib import Path
from urllib.parse import quote

from .curves import LABELS
from .plot import plot
from .results import Row, is_valid, load
from .table import escaped, overview

PLOT = "time-against-tokens.svg"
_START, _END = "<!-- make bench-render writes from here -->", "<!-- to here -->"


def _not_timed(rows: list[Row]) -> str:
    timed = {row["kernel"] for row in rows if is_valid(row)}
    missing = [label for kernel, label in LABELS.items() if kernel not in timed]
    return f" Not timed: {'; '.join(missing)}." if missing else ""


def render(source: Path, page: Path) -> None:
    report, text = load(source), page.read_text(encoding="utf-8")
    marked = re.search(f"{_START}(.*?){_END}", text, re.DOTALL)
    if not marked:
        raise ValueError(f"{page} lacks the lines {_START} and {_END}")
    picture = source.with_name(PLOT)
    to_picture, to_source = (quote(os.path.relpath(path, page.parent)) for path in (picture, source))
    parts = [
        f"![Time against tokens]({to_picture})",
        overview(report["rows"]),
        f"{escaped(str(report.get('device')))}; [every row]({to_source}).{_not_timed(report['rows'])}",
    ]
    picture.write_text(plot(report["rows"]), encoding="utf-8")
    page.write_text("\n\n".join([text[: marked.start(1)], *parts, text[marked.end(1) :]]), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m report", description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("page", type=Path)
    options = parser.parse_args()
    try:
        render(options.report, options.page)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
