"""What changed between two sets of rows.

Rows are matched by problem, whatever their names, and then by algorithm. Where a file has measured the same thing
several times, the median stands for it, and the disagreement between those times counts as noise.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from dnnkit.profiler.rows import Row
from dnnkit.profiler.summary import fastest

Kind = Literal[
    "newly failing", "newly unsupported", "slower", "faster", "newly passing", "still failing",
    "removed", "added", "unchanged", "not timed",
]  # fmt: skip
REGRESSIONS = ("newly failing", "newly unsupported", "slower")
SPREADS = 2  # A change must pass this many times the sum of the two spreads.
DEVICE_FLAG = re.compile(r" --device \S+")
SEVERITY = ("failed", "passed", "unsupported", "listed")  # the first that any repeated row has stands for them all

Pair = tuple[Row | None, Row | None]


@dataclass(frozen=True)
class Change:
    kind: Kind
    old: Row | None
    new: Row | None
    slowdown: float | None = None  # the new time over the old
    noise: float | None = None  # the share by which the longer time may pass the shorter without counting

    @property
    def row(self) -> Row:
        """The later one."""
        return next(row for row in (self.new, self.old) if row)


def compare(old: Sequence[Row], new: Sequence[Row], floor: float) -> list[Change]:
    """`floor` is the least noise, as a share."""
    before, after = _by_problem(old), _by_problem(new)
    return [
        _judge(*pair, floor)
        for problem in after | before
        for sides in _by_conditions(before.get(problem, []), after.get(problem, []))
        for pair in _pairs(*map(_by_algorithm, sides))
    ]


def _by_problem(rows: Sequence[Row]) -> dict[str, list[Row]]:
    problems: dict[str, list[Row]] = {}
    for row in rows:
        problems.setdefault(DEVICE_FLAG.sub("", row.problem), []).append(row)
    return problems


def _by_conditions(old: list[Row], new: list[Row]) -> list[tuple[list[Row], list[Row]]]:
    """A file that sweeps devices, threads or caches has like compared with like. Otherwise these may differ."""
    before, after = (dict.fromkeys(map(_conditions, rows)) for rows in (old, new))
    if len(before) <= 1 and len(after) <= 1:
        return [(old, new)]
    return [
        ([row for row in old if _conditions(row) == each], [row for row in new if _conditions(row) == each])
        for each in after | before
    ]


def _conditions(row: Row) -> tuple[object, ...]:
    return row.problem, row.threads, row.cold, row.max_isa


def _by_algorithm(rows: list[Row]) -> dict[str, Row]:
    repeated: dict[str, list[Row]] = {}
    for row in rows:
        repeated.setdefault(row.algorithm, []).append(row)
    return {algorithm: _merged(each) for algorithm, each in repeated.items()}


def _merged(rows: list[Row]) -> Row:
    first = min(rows, key=lambda row: SEVERITY.index(row.status))
    times = [row.seconds for row in rows if row.seconds]
    if first.status != "passed" or not times:
        return replace(first, seconds=None)
    middle = median(times)
    between = median(abs(seconds - middle) for seconds in times) / middle
    return replace(first, seconds=middle, spread=max(between, median(row.spread or 0 for row in rows if row.seconds)))


def _pairs(old: dict[str, Row], new: dict[str, Row]) -> Iterator[Pair]:
    """Each algorithm with itself, and auto's choice with auto's, since a worse choice slows no algorithm."""
    names = [(name, name) for name in new if name in old]
    was, now = _automatic(old), _automatic(new)
    if was and now and was != now:
        names.append((was, now))
    if old and new and not names:
        names.append((_leader(old), _leader(new)))
    yield from ((old[before], new[after]) for before, after in names)
    yield from ((row, None) for name, row in old.items() if all(name != before for before, _ in names))
    yield from ((None, row) for name, row in new.items() if all(name != after for _, after in names))


def _automatic(rows: dict[str, Row]) -> str | None:
    return next((name for name, row in rows.items() if row.auto), None)


def _leader(rows: dict[str, Row]) -> str:
    return (fastest(list(rows.values())) or next(iter(rows.values()))).algorithm


def _judge(old: Row | None, new: Row | None, floor: float) -> Change:
    if new is None:
        return Change("removed", old, new)
    if new.status == "failed":
        return Change("still failing" if old and old.status == "failed" else "newly failing", old, new)
    if old is None:
        return Change("added", old, new)
    if new.status == "unsupported" and old.status in ("passed", "failed"):
        return Change("newly unsupported", old, new)
    if new.status == "passed" and old.status in ("failed", "unsupported"):
        return Change("newly passing", old, new)
    if not old.seconds or not new.seconds:
        return Change("not timed", old, new)
    noise = max(floor, SPREADS * ((old.spread or 0) + (new.spread or 0)))
    longer, shorter = max(old.seconds, new.seconds), min(old.seconds, new.seconds)
    kind: Kind = "unchanged" if longer <= shorter * (1 + noise) else "slower" if longer == new.seconds else "faster"
    return Change(kind, old, new, new.seconds / old.seconds, noise)
