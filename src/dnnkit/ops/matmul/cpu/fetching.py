"""Fetching a list of regions towards the core's cache at an even pace, while the tiles multiply.

A burst of prefetches would wait for the memory as long as the loads that it replaces.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import I64, POINTER, Index, Value
from dnnkit.core.arrays import CACHE_LINE

_RECORD = 24  # bytes of a region in a list
_ENDLESS = 1 << 62


class Region(NamedTuple):
    """Some cache lines, an equal distance apart."""

    start: Value
    stride: Index
    lines: Index

    @classmethod
    def run(cls, start: Value, nbytes: Index) -> "Region":
        return cls(start, CACHE_LINE, nbytes // CACHE_LINE)


def listed(b: Builder, regions: Sequence[Region]) -> tuple[Value, Value]:
    """The address of a list of those that have any lines, and the number of all their lines."""
    records = b.stack((len(regions) + 1) * _RECORD)
    end, total = records, b.index(0)
    for region in (*regions, Region(records, 0, _ENDLESS)):
        for index, field in enumerate(map(b.index, region)):
            b.store(field, end + 8 * index)
        if region.lines is not _ENDLESS:
            end, total = end + b.select(b.index(region.lines) > 0, _RECORD, 0), total + region.lines
    return records, total


class Fetcher:
    """Goes through a list. The last record never ends, and fetches only the list itself."""

    def __init__(self, b: Builder, records: Value, lines_a_turn: Value) -> None:
        self._b, self._lines = b, lines_a_turn
        self._record, self._at = b.variable(records), b.variable(records)
        self._stride, self._left = b.variable(0), b.variable(0)

    def turn(self) -> None:
        b = self._b
        with b.loop(self._lines):
            with b.when(self._left.get().equals(0)):
                for index, (field, type) in enumerate(((self._at, POINTER), (self._stride, I64), (self._left, I64))):
                    field.set(b.load(type, self._record.get() + 8 * index))
                self._record.set(self._record.get() + _RECORD)
            b.prefetch(self._at.get())
            self._at.set(self._at.get() + self._stride.get())
            self._left.set(self._left.get() - 1)
