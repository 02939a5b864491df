"""A group of rows as a kernel walks it: a wide vector at a time, in which each row has a segment of the lanes.

Long rows that lie along memory go one at a time. Short ones go several at once, so that their reductions overlap.
Rows that lie across memory get one lane each, and need no reduction between lanes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import lanes
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.runs import Run, Span, partial_span, spans
from dnnkit.backends.cpu.values import I64, Index, Type, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import DType


class Shape(NamedTuple):
    """What a kernel is specialised on."""

    dtype: DType
    rows: int  # in a vector
    segment: int  # the lanes of each
    dense: tuple[bool, ...]  # for each array, whether a segment's elements, or else the rows, lie side by side
    row_loops: int
    one_vector: bool  # whether a row fits its segment, and so stays in registers

    @property
    def across(self) -> bool:
        return self.segment == 1

    @property
    def type(self) -> Type:
        return lanes.sum_type(self.dtype, self.rows * self.segment)


class Cell:
    """The elements that one vector holds, in each array."""

    def __init__(self, b: KernelBuilder, runs: Sequence[Sequence[Run]], span: Span) -> None:
        self._b, self._runs, self._span = b, runs, span

    def load(self, place: int, filling: float = 0) -> Value:
        b, span = self._b, self._span
        loaded = [run.load(b, span) for run in self._runs[place]]
        return b.concatenate([span.filled(b, each, filling) for each in loaded] if filling else loaded)

    def store(self, value: Value) -> None:
        for run, piece in zip(self._runs[-1], lanes.pieces(self._b, value, self._span.lanes)):
            run.store(self._b, self._span, piece)

    def prefetch(self, place: int, distance: Index) -> None:
        runs = self._runs[place]
        for run in runs[:: max(CACHE_LINE // (self._span.lanes * runs[0].dtype.size), 1)]:
            run.prefetch(self._b, self._span, distance)


class Group(NamedTuple):
    """`extents` and `strides` are those of the loops within a row, innermost first."""

    b: KernelBuilder
    shape: Shape
    starts: Sequence[Value]  # of its first row, in each array
    row_strides: Sequence[Value]
    rows: Span
    extents: Sequence[Value]
    strides: Sequence[Sequence[Value]]  # by array, then by loop

    def cells(self, *, aligned: bool = False) -> Iterator[Cell]:
        """Emits its body inside the loops over a row.

        With `aligned`, a long row's vectors fall on the cache lines of the result. Sums must not depend on that.
        """
        b, shape, inner = self.b, self.shape, int(not self.shape.across)
        for steps in b.nest(self.extents[inner:][::-1]):
            starts = [
                sum((step * stride for step, stride in zip(steps, strides[::-1])), start)
                for start, strides in zip(self.starts, self.strides)
            ]
            if shape.across:
                runs = [[self._run(place, start, self.row_strides[place])] for place, start in enumerate(starts)]
                yield Cell(b, runs, self.rows._replace(first=b.index(0)))
                continue
            runs = [
                [
                    self._run(place, start + row * self.row_strides[place], self.strides[place][0])
                    for row in self._rows()
                ]
                for place, start in enumerate(starts)
            ]
            if shape.one_vector:
                yield Cell(b, runs, partial_span(b, b.index(0), shape.segment, self.extents[0]))
                continue
            head = b.index(0)
            if aligned and shape.rows == 1 and all(shape.dense):
                to_line = (-b.reinterpret(starts[-1], I64) & b.target.vector_bytes - 1) // shape.dtype.size
                head = b.at_most(to_line, self.extents[0])
                with b.when(head > 0):
                    yield Cell(b, runs, partial_span(b, b.index(0), shape.segment, head))
            for span in spans(b, self.extents[0] - head, shape.segment):
                yield Cell(b, runs, span._replace(first=head + span.first))

    def _rows(self) -> list[Index]:
        """A short group repeats its last row. Every vector is read before it is written, so that is safe."""
        count, every = self.rows.length, range(self.shape.rows)
        return [*every] if count is None else [self.b.at_most(count - 1, row) for row in every]

    def _run(self, place: int, start: Value, stride: Value) -> Run:
        return Run(start, self.shape.dtype, self.shape.dtype.size if self.shape.dense[place] else stride)
