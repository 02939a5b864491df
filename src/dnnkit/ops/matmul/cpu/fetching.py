"""Fetching a panel and a list of regions towards the core's cache, while the tiles multiply.

A burst of prefetches would wait for the memory as long as the loads that it replaces.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import I64, POINTER, Index, Value
from dnnkit.core.arrays import CACHE_LINE

_RECORD = 24  # of a region in a list


class Region(NamedTuple):
    """Some cache lines, an equal distance apart."""

    start: Value
    stride: Index
    lines: Index


def listed(b: Builder, regions: Sequence[Region]) -> tuple[Value, int]:
    """The address of a list of them, and its length, which is never 0."""
    records = b.stack(max(len(regions), 1) * _RECORD)
    for number, region in enumerate(regions or [Region(records, 0, 0)]):
        for index, field in enumerate(map(b.index, region)):
            b.store(field, records + (number * _RECORD + 8 * index))
    return records, max(len(regions), 1)


class Wanted(NamedTuple):
    panel: Value
    panel_bytes: Index
    records: Value
    regions: Index


class Fetcher:
    """Spreads the fetches over the steps of some tiles, with no branch in the innermost loop."""

    def __init__(self, b: Builder, wanted: Wanted, tiles: Value, steps: Value, step_lines: int) -> None:
        panel, nbytes, self._records, regions = wanted
        self._b, self._tiles, self._steps, self._lines = b, tiles, steps, step_lines
        turns = b.at_least(tiles * steps, 1) * self._lines
        self._at, self._pace = b.variable(panel), b.at_most((turns + nbytes - 1) // turns, CACHE_LINE)
        self._run = b.at_least((steps + regions - 1) // regions, 1)

    def steps(self, tile: Value) -> Iterator[Value]:
        """A loop over a tile's steps, in runs. Before each run, the tile fetches its share of one region."""
        b, record = self._b, self._b.variable(self._records)
        with b.loop(self._steps, self._run) as first:
            start, stride, lines = (b.load(type, record.get() + 8 * n) for n, type in enumerate((POINTER, I64, I64)))
            record.set(record.get() + _RECORD)
            with b.loop(lines - tile, self._tiles) as line:
                b.prefetch(start + (tile + line) * stride)
            with b.loop(b.at_most(self._steps - first, self._run)) as step:
                yield first + step
                for line_number in range(self._lines):
                    b.prefetch(self._at.get() + self._pace * line_number)
                self._at.set(self._at.get() + self._pace * self._lines)
