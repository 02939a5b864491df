"""What the page's sections share: the rows by layer, and each one's number, colour and setup."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dnnkit.profiler.rows import WHOLE_MODEL, Row, Run, by_layer
from dnnkit.profiler.summary import fastest

COLOURS = 8  # c0 to c7 in page.css
OTHERS = "others"


class Results:
    def __init__(self, rows: Sequence[Row]) -> None:
        # `best` is worked out again, since a saved file may have been filtered.
        self.rows = [replace(row, best=False, seconds=row.seconds if row.status == "passed" else None) for row in rows]
        self.models = [row for row in self.rows if row.primitive == WHOLE_MODEL]
        parts = [row for row in self.rows if row.primitive != WHOLE_MODEL]
        self.layers = by_layer(parts)
        self.leaders = [leader for layer in self.layers if (leader := fastest(layer))]
        for leader in self.leaders:
            leader.best = True
        self.timed = [row for row in parts if row.seconds]
        self.has_rivals = len(parts) > len(self.layers)

        self._numbers = {id(row): number for number, row in enumerate(self.rows)}
        setups: dict[str, list[Row]] = {}
        for row in self.rows:
            setup = vars(row.run or Run()) | {"title": "", "date": ""}
            setups.setdefault(json.dumps(setup, sort_keys=True), []).append(row)
        self.setups = list(setups.values())  # the rows of runs that differ at most in their titles and dates
        self._setup_numbers = {id(row): number for number, each in enumerate(self.setups, 1) for row in each}

        self.coloured_by = "primitive" if len({row.primitive for row in self.timed}) > 1 else "algorithm"
        weights: dict[str, float] = defaultdict(float)
        for row in self.timed:
            weights[getattr(row, self.coloured_by)] += weighted_seconds(row) * row.best
        self._groups = sorted(weights, key=lambda name: -weights[name])[:COLOURS]

    def number(self, row: Row) -> int:
        """It ties a mark in a picture to its line of the table."""
        return self._numbers[id(row)]

    def setup(self, row: Row) -> str | None:
        """Its label, where there are several."""
        return f"setup {self._setup_numbers[id(row)]}" if len(self.setups) > 1 else None

    def group(self, row: Row) -> str:
        name: str = getattr(row, self.coloured_by)
        return name if name in self._groups else OTHERS

    def colour(self, group: str) -> str:
        """Its class."""
        return f"c{self._groups.index(group)}" if group in self._groups else OTHERS

    def groups(self, rows: Iterable[Row]) -> list[str]:
        """Those present, in the same order in every legend."""
        present = set(map(self.group, rows))
        return [group for group in dict.fromkeys((*self._groups, OTHERS)) if group in present]


def weighted_seconds(row: Row) -> float:
    return (row.seconds or 0) * row.repeats
