"""What the tiled kernel's sums start from, and how they become results. Integers have a kind of their own."""

import itertools
from typing import Protocol

from dnnkit.backends.cpu.gemm_tile import Sums
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import BOOL, Value
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.destination import Destination, Place
from dnnkit.ops.conv.cpu.layer import ARRAYS
from dnnkit.ops.conv.cpu.sweeps import Sweep


class Ends(Protocol):
    """What comes before and after the sums of one block."""

    def start(self, segment: Value, rows: int, sweep: Sweep) -> Sums: ...

    def finish(self, totals: list[Value], places: list[Place]) -> None:
        """The totals of each row follow those of the one before."""

    # For sums that start from zero, as those of AMX do.

    def ones(self) -> tuple[Value, Value]:
        """Whether `completed` needs the sums of the inputs alone, and the panel of weights that gives those."""

    def completed(self, sums: list[Value], input_sums: Value) -> list[Value]:
        """The totals of one row. `input_sums` is the address of a vector."""


class FloatEnds:
    def __init__(
        self, b: KernelBuilder, blocking: Blocking, destination: Destination, outputs: int, *, may_flush: bool = False
    ) -> None:
        self._b, self._tile, self._destination, self._may_flush = b, blocking.tile, destination, may_flush
        self._vectors = list(zip(range(0, outputs, blocking.lanes), blocking.lane_counts(outputs)))
        self._bias = [destination.layer.load_bias(b, destination.first_channel + at, n) for at, n in self._vectors]

    def start(self, segment: Value, rows: int, sweep: Sweep) -> Sums:
        initial = [self._b.select(segment.equals(0), value, 0) for value in self._bias]
        return [self._tile.start(self._b, initial) for _ in range(rows)]

    def ones(self) -> tuple[Value, Value]:
        return self._b.constant(BOOL, False), self._b.array(ARRAYS.index("w"))

    def completed(self, sums: list[Value], input_sums: Value) -> list[Value]:
        return [total + bias for total, bias in zip(sums, self._bias)]

    def finish(self, totals: list[Value], places: list[Place]) -> None:
        pairs = zip(totals, itertools.product(places, self._vectors))
        cells = [self._destination.cell(total, place, *v) for total, (place, v) in pairs]
        self._destination.write(self._b, cells, may_flush=self._may_flush)
