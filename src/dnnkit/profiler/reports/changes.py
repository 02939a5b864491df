"""A comparison of two files, for people and for programs."""

import json
import typing
from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean

from dnnkit.profiler.comparison import SPREADS, Change, Kind
from dnnkit.profiler.reports import spelling
from dnnkit.profiler.reports.terminal import Column, Terminal
from dnnkit.profiler.rows import Row

KINDS: tuple[Kind, ...] = typing.get_args(Kind)
QUIET = ("unchanged", "not timed")
STYLES = {
    **dict.fromkeys(("newly failing", "newly unsupported"), "bold red"),
    **dict.fromkeys(("faster", "newly passing"), "green"),
    **{"slower": "red", "still failing": "yellow"},
}


def print_origin(label: str, rows: Sequence[Row]) -> None:
    runs = [row.run for row in rows if row.run]
    facts = (
        spelling.counted(len(rows), "row"),
        spelling.few([run.machine for run in runs if run.machine]),
        spelling.few([f"dnnkit {run.versions['dnnkit']}" for run in runs if "dnnkit" in run.versions]),
        spelling.few([run.date[:10] for run in runs]),
    )
    Terminal().line(f"{label}: {'; '.join(filter(None, facts))}", "bold")


def print_changes(changes: Sequence[Change], floor: float, *, everything: bool) -> None:
    terminal = Terminal()
    shown = [change for change in _ordered(changes) if everything or change.kind not in QUIET]
    if shown:
        terminal.line()
        terminal.table(_columns(shown), [STYLES.get(change.kind, "") for change in shown])
    reasons = [f"{_name(change.row)}: {change.new.reason}" for change in shown if change.new and change.new.reason]
    for line in ("", *dict.fromkeys(reasons)) if reasons else ():
        terminal.line(line)

    counts = Counter(change.kind for change in changes)
    terminal.line()
    terminal.line(", ".join(f"{counts[kind]:,} {kind}" for kind in KINDS if counts[kind]), "bold")
    if slowdowns := [change.slowdown for change in changes if change.slowdown]:
        mean, pairs = geometric_mean(slowdowns) - 1, spelling.counted(len(slowdowns), "pair")
        terminal.line(f"The time moved by {mean:+.1%}, as the geometric mean of {pairs}.")
        terminal.line(f"Noise is {SPREADS} times the sum of a pair's spreads, and at least {floor * 100:g}%.", "dim")


def print_records(changes: Sequence[Change]) -> None:
    for change in _ordered(changes):
        row = change.row
        record = {"change": change.kind, "primitive": row.primitive, "problem": row.problem, "name": row.name}
        sides = {
            f"{side}_{field}": getattr(each, field, None)
            for field in ("algorithm", "status", "seconds")
            for side, each in (("old", change.old), ("new", change.new))
        }
        print(json.dumps(record | sides | {"slowdown": change.slowdown, "noise": change.noise, "reason": row.reason}))


def _ordered(changes: Sequence[Change]) -> list[Change]:
    """The worst kind first, and within a kind the largest move."""
    return sorted(changes, key=lambda c: (KINDS.index(c.kind), min(c.slowdown, 1 / c.slowdown) if c.slowdown else 1))


def _columns(changes: Sequence[Change]) -> list[Column]:
    algorithms = [" -> ".join(dict.fromkeys(row.algorithm for row in (c.old, c.new) if row)) for c in changes]
    return [
        Column("", [change.kind for change in changes], numeric=False),
        Column("layer", [_name(change.row) for change in changes], numeric=False),
        Column("shape", [change.row.shape or "" for change in changes], numeric=False, spare=2),
        Column("algorithm", algorithms, numeric=False),
        Column("old", [_outcome(change.old) for change in changes]),
        Column("new", [_outcome(change.new) for change in changes]),
        Column("time", [f"{change.slowdown - 1:+.0%}" if change.slowdown else "" for change in changes]),
        Column("noise", ["" if change.noise is None else f"{change.noise:.0%}" for change in changes]),
        Column("source", [change.row.source or "" for change in changes], numeric=False, spare=1),
    ]


def _name(row: Row) -> str:
    """A problem that was profiled alone is named only for its primitive."""
    return row.problem if row.name == row.primitive else row.name


def _outcome(row: Row | None) -> str:
    return "" if row is None else spelling.duration(row.seconds, micro="us") if row.seconds else row.status
