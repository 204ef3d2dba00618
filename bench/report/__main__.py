"""Writes README.md and a plot for each JSON report in a folder: python -m report FOLDER"""

import argparse
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .plot import plot
from .results import load
from .summary import peers_section, targets_section
from .table import escaped, tables
from .targets import Standing, standings

_INTRODUCTION = """# Benchmark results

`make bench-report` writes this page; [Benchmarks](../benchmarks.md) gives the method. Times are microseconds a layer.
A peer's time is followed by its ratio to ours, in bold where the peer is faster."""
_PACKAGES = ("warpdecode", "vllm", "humming-kernels", "flashinfer-python", "triton", "torch")


def _scope(report: dict[str, Any]) -> str:
    if report.get("route"):
        return "the router and top-k alone, against the floor of the router's bytes"
    if report.get("block"):
        return "the whole block, with its router"
    weights = f", on the weights of {Path(report['weights']).name}" if "weights" in report else ""
    return f"the experts, with routing supplied unless a table's title says otherwise{weights}"


def _section(path: Path, report: dict[str, Any], judged: list[Standing]) -> str:
    versions = [f"{name} {report[name]}" for name in _PACKAGES if name in report]
    setting = escaped(f"{report.get('device')}; {', '.join(versions)}. Timed: {_scope(report)}.")
    links = f"[Raw JSON]({quote(path.name)}).\n\n![Time against tokens]({quote(path.stem)}.svg)"
    return f"## {escaped(path.stem)}\n\n{setting} {links}\n\n{tables(report['rows'], judged)}"


def render(folder: Path) -> None:
    reports = {path: load(path) for path in sorted(folder.glob("*.json"))}
    if not reports:
        raise ValueError(f"{folder} holds no JSON reports")
    files = {path.with_suffix(".svg"): plot(report["rows"]) for path, report in reports.items()}
    judged = standings(list(reports.values()))
    sections = targets_section(judged)
    sections += [part for report in reports.values() for part in peers_section(report["rows"])]
    sections += [_section(path, report, judged) for path, report in reports.items()]
    files[folder / "README.md"] = "\n\n".join([_INTRODUCTION, *sections]) + "\n"
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m report", description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        render(parser.parse_args().folder)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
