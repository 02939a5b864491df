"""One spatial axis in a kernel: which elements of the source each position of the result gathers.

Finding that takes divisions, so a task writes it into tables for its own block, unless the last task had the same.
"""

import math
from typing import NamedTuple

from dnnkit.backends.cpu import tiles
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I64, Index, Type, Value
from dnnkit.ops.pool.windows import Windows

_TABLES = 6
_SOURCE, _SOURCES, _PAST, _FACTOR, _CELL, _CELLS = range(_TABLES)
_SLACK = 64  # entries, for a vector that starts at the last


class Reach(NamedTuple):
    """Evenly spaced positions in the source."""

    first: Value
    count: Value  # type: ignore[assignment]
    step: Value


def arguments(
    depth: int, windows: Windows, block: int, *, backward: bool, count_padding: bool
) -> tuple[dict[str, int], int]:
    """With the bytes of its tables."""
    axis = windows.axis
    covering = block * windows.output // axis.size if windows.uneven else (block + axis.extent) // axis.stride
    entries = _SLACK + max(block, min(covering + 2, windows.output) * backward)
    values = {name: getattr(axis, name) for name in ("size", "window", "stride", "dilation", "before")} | {
        "output": windows.output,
        "uneven": int(windows.uneven),
        "end": windows.end,
        "counted_from": -axis.before if count_padding else 0,
        "counted_to": axis.size + axis.after if count_padding else windows.end,
        "apart": axis.dilation // math.gcd(axis.stride, axis.dilation),  # the windows that hold one cell
        "entries": entries,
    }
    return {f"axis{depth}.{name}": value for name, value in values.items()}, _TABLES * 8 * entries


class AxisTables:
    """Forward, a position is a window and its sources are cells. Backward it is the other way round."""

    def __init__(self, b: KernelBuilder, depth: int, real: Type | None, *, backward: bool) -> None:
        """`real` is the type of an average's factors."""
        self._b, self._depth, self._real, self._backward = b, depth, real, backward
        room = tiles.room(b, f"axis{depth}")
        self._tables = [room + self["entries"] * (8 * index) for index in range(_TABLES)]
        self.step = self["apart" if backward else "dilation"]

    def __getitem__(self, name: str) -> Value:
        return self._b.argument(f"axis{self._depth}.{name}")

    def prepare(self, start: Value, extent: Value, *, reaches: bool) -> None:
        """For that block of positions. Without `reaches`, only an average's factors are needed."""
        b, self.start = self._b, start
        self._first_window = self._windows_about(start)[0] if self._backward else start
        with b.when_changed(f"axis{self._depth}", start):
            if reaches:
                with b.loop(extent) as index:
                    for table, value in enumerate((self._covering if self._backward else self._cells)(start + index)):
                        b.store(value, self._tables[table] + 8 * index)
            windows = self._windows_about(start + extent - 1)[1] - self._first_window if self._backward else extent
            with b.loop(windows if self._real or (self._backward and reaches) else 0) as index:
                self._describe(self._first_window + index, index, cells=self._backward and reaches)

    def first_source(self) -> Value:
        """Roughly, of the block."""
        if self._backward:
            return self._first_window
        return self._b.select(self["uneven"] > 0, self._entry(_SOURCE, 0), self.start * self["stride"] - self["before"])

    def reach(self, index: Index) -> Reach:
        """Of that position in the block."""
        return Reach(self._entry(_SOURCE, index), self._entry(_SOURCES, index), self.step)

    def windows_touching(self, first: Value, last: Value) -> Reach:
        """Backward and without dilation, those of a run of positions in the block."""
        lowest = self._entry(_SOURCE, first)
        return Reach(lowest, self._entry(_PAST, last) - lowest, self._b.index(1))

    def cells_of(self, window: Value) -> Reach:
        """Backward and without dilation."""
        index = window - self._first_window
        return Reach(self._entry(_CELL, index), self._entry(_CELLS, index), self._b.index(1))

    def factors(self, window: Value) -> Value:
        """Where those of the windows from this one on lie. Forward they are divisors, and backward their inverses."""
        assert self._real
        return self._tables[_FACTOR] + (window - self._first_window) * (self._real.bits // 8)

    def _entry(self, table: int, index: Index) -> Value:
        return self._b.load(I64, self._tables[table] + 8 * index)

    def _describe(self, window: Value, index: Value, *, cells: bool) -> None:
        b = self._b
        for table, value in zip((_CELL, _CELLS), self._cells(window) if cells else ()):
            b.store(value, self._tables[table] + 8 * index)
        if self._real:
            divisor = b.convert(b.at_least(self._cells(window, counted=True)[1], 1), self._real)
            b.store(1 / divisor if self._backward else divisor, self.factors(window))

    def _cells(self, window: Value, *, counted: bool = False) -> tuple[Value, Value]:
        """The first and their number; or those that an average counts."""
        b, start, taps, apart = self._b, window * self["stride"] - self["before"], self["window"], self["dilation"]
        low, high = (self["counted_from"], self["counted_to"]) if counted else (b.index(0), self["end"])
        first, count = b.variable(start), b.variable(taps)
        for uneven in b.either(self["uneven"] > 0):
            if uneven:
                lowest, past = _scaled(window, self["size"], self["output"])
                first.set(lowest)
                count.set(past - lowest)
                continue
            with b.when((start < low) | (start + (taps - 1) * apart >= high)):
                skipped, below = (b.at_most((b.at_least(c - start, 0) + apart - 1) // apart, taps) for c in (low, high))
                first.set(start + skipped * apart)
                count.set(below - skipped)
        return first.get(), count.get()

    def _windows_about(self, cell: Value) -> tuple[Value, Value]:
        """The first that does not end before the cell, and the first that starts after it."""
        b, stride, reached = self._b, self["stride"], cell + self["before"] + self["stride"]
        lowest = b.at_least(reached - (self["window"] - 1) * self["dilation"] - 1, 0) // stride
        sliding = (b.at_most(each, self["output"]) for each in (lowest, b.at_least(reached, 0) // stride))
        uneven = _scaled(cell, self["output"], self["size"])
        first, past = (b.select(self["uneven"] > 0, *pair) for pair in zip(uneven, sliding))
        return first, past

    def _covering(self, cell: Value) -> tuple[Value, Value, Value]:
        """The first window that holds the cell, the number of those, and the first that starts after it."""
        b, (lowest, past) = self._b, self._windows_about(cell)
        first = b.variable(lowest)
        with b.when(self["dilation"] > 1), b.repeat() as leave_if:
            is_a_tap = ((cell + self["before"] - first.get() * self["stride"]) % self["dilation"]).equals(0)
            leave_if((first.get() >= past) | is_a_tap)
            first.set(first.get() + 1)
        count = (past - first.get() + self.step - 1) // self.step
        return first.get(), b.select(cell < self["end"], count, 0), past


def _scaled(position: Value, numerator: Value, denominator: Value) -> tuple[Value, Value]:
    """The position rounded down and the next one rounded up, on an axis of another length."""
    return position * numerator // denominator, ((position + 1) * numerator + denominator - 1) // denominator
