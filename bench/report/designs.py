"""Times each design of kernel on the batches that miss a required target or lose to a peer.

python -m report.designs COMMAND FOLDER reads FOLDER's reports, and writes designs.json there.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .results import Row, grouped, is_four_bits, load
from .summary import losses
from .targets import MOST_TOKENS, PACKED, ROUTER, standings

NAME = "designs.json"
_TILE, _DIRECT = "ring=0,direct_up=0,direct_down=0", "ring=0,direct_up=1,direct_down=1"
_RING, _BURST = "ring=1,burst=0", "ring=1,burst=1"


def _misses(reports: list[dict[str, Any]]) -> Iterator[Row]:
    for one in standings(reports):
        if one.is_binding and one.target is not ROUTER and one.target.required and one.excess(one.target.required) > 0:
            yield one.row | {"format": "bf16-packed"} if one.target is PACKED else one.row
    for report in reports:
        yield from (row for row in losses(report["rows"]) if row["tokens"] <= MOST_TOKENS)


def runs(reports: list[dict[str, Any]]) -> list[list[str]]:
    """The arguments of `warpdecode bench`, once for each layer and routing."""
    found = []
    layers = grouped(_misses(reports), lambda row: (row["model"], row["format"], row["routing"]))
    for (model, format, routing), rows in sorted(layers.items()):
        tokens = ",".join(map(str, sorted({row["tokens"] for row in rows})))
        # The slowest comes last, since a card that has grown hot is slower.
        designs = ["", _RING, _TILE, _DIRECT, *([_BURST] if is_four_bits(rows[0]) else [])]
        tunings = [word for design in designs for word in ("--tuning", design)]
        found.append([model, "--format", format, "--routing", routing, "--tokens", tokens, *tunings])
    return found


def measure(command: Path, folder: Path) -> None:
    reports = [load(path) for path in sorted(folder.glob("*.json")) if path.name != NAME]
    parts = [
        json.loads(subprocess.check_output([command, "bench", *arguments, "--device", "cuda", "--json"]))
        for arguments in runs(reports)
    ]
    if not parts:
        (folder / NAME).unlink(missing_ok=True)
        return
    report = parts[0] | {"rows": [row for part in parts for row in part["rows"]]}
    (folder / NAME).write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m report.designs", description=__doc__)
    parser.add_argument("command", type=Path, help="the warpdecode program")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    try:
        measure(options.command, options.folder)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
