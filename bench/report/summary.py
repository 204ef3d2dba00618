"""The top of the results page: the targets that are met, and where a peer is faster."""

import itertools

from .results import Row, grouped, is_default, is_rival, is_valid, layer_of
from .table import escaped, grid
from .targets import MODELS, MOST_TOKENS, TARGETS, Standing, batch_of


def _tally(standings: list[Standing]) -> list[str]:
    target = standings[0].target
    batches = grouped(standings, lambda one: batch_of(one.row)).values()
    own = [max(repeats, key=lambda one: one.excess(target.lowest)) for repeats in batches]
    counts = [
        f"{target.text(level)}: {sum(one.excess(level) <= 0 for one in own)} of {len(own)}" if level else ""
        for level in (target.required, target.aim)
    ]
    worst = max(own, key=lambda one: one.microseconds / max(one.microseconds - one.excess(target.lowest), 1e-9))
    where = escaped(f"{layer_of(worst.row)}, {worst.row['routing']}, batch of {worst.row['tokens']}")
    missed = worst.excess(target.lowest) > 0
    return [target.name, *counts, f"{where}: {worst.verdict()}" if missed else ""]


def targets_section(standings: list[Standing]) -> list[str]:
    binding = [one for one in standings if one.is_binding]
    by_target = [own for target in TARGETS if (own := [one for one in binding if one.target is target])]
    if not by_target:
        return []
    about = (
        f"The project's targets hold for an H100, at 1 to {MOST_TOKENS} tokens, on {', '.join(MODELS)}. "
        "Most have a required level and an aim. Below is how many batches meet each; one that several reports time "
        "counts at its worst. Every table's last column gives a row's own level, or its microseconds over the lowest."
    )
    heading = ["target", "required", "aim", "worst miss"]
    return ["## Targets", about, grid(heading, [_tally(own) for own in by_target], text_columns=4)]


def losses(rows: list[Row]) -> list[Row]:
    """The library's rows that a peer beats."""
    batches = grouped(filter(is_valid, rows), batch_of).values()
    return [
        ours
        for batch in batches
        for ours in filter(is_default, batch)
        if any(is_rival(row) and row["microseconds"] < ours["microseconds"] for row in batch)
    ]


def _contest(rows: list[Row]) -> list[str] | None:
    ours = {row["tokens"]: row["microseconds"] for row in rows if is_default(row)}
    rivals = grouped((row for row in rows if is_rival(row) and row["tokens"] in ours), lambda row: row["tokens"])
    if not rivals:
        return None
    best = {tokens: min(rivals[tokens], key=lambda row: row["microseconds"]) for tokens in sorted(rivals)}
    ratios = {tokens: row["microseconds"] / ours[tokens] for tokens, row in best.items()}
    losses = [f"{tokens}: {best[tokens]['kernel']} ({ratio:.2f}x)" for tokens, ratio in ratios.items() if ratio < 1]
    lost_to_the_end = list(itertools.takewhile(lambda tokens: ratios[tokens] < 1, reversed(ratios)))
    crossover = f"{lost_to_the_end[-1]} tokens" if lost_to_the_end else f"no size up to {max(ratios)}"
    span = f"{min(ratios.values()):.2f} to {max(ratios.values()):.2f}x"
    layer = escaped(f"{layer_of(rows[0])}, {rows[0]['routing']}")
    return [layer, span, escaped("; ".join(losses)) or "none", crossover]


def peers_section(rows: list[Row]) -> list[str]:
    contests = grouped(filter(is_valid, rows), lambda row: (layer_of(row), row["routing"])).values()
    lines = [line for own in contests if (line := _contest(own))]
    if not lines:
        return []
    about = (
        "Against the fastest peer of each batch size. The last column is the first measured size from which an "
        "expert-centric kernel stays ahead."
    )
    heading = ["layer", "its time over ours", "tokens at which we lose", "a peer wins from"]
    return ["## Where we lose", about, grid(heading, lines, text_columns=4)]
