"""Pooling with a column in each lane, which suits planar images. Memory or the shuffles bound it.

A wide vector holds all the columns of the source that a piece of a row needs. The rows of the window are combined
first, and its columns then by shuffles that are fixed when the kernel is compiled.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from dnnkit.backends.cpu import lanes
from dnnkit.backends.cpu.runs import Run, Span, lane_numbers, partial_span
from dnnkit.backends.cpu.values import I32, I64, Value
from dnnkit.backends.cpu.window import Window
from dnnkit.core.integers import ceil_div, even_share, power_of_two_above
from dnnkit.ops.pool.cpu.axes import Reach
from dnnkit.ops.pool.cpu.layer import CELLS, INDICES, OUT, SOURCE, Point, Tile, narrowed
from dnnkit.ops.pool.cpu.reducers import reducer
from dnnkit.ops.pool.windows import Windows

Stores = Callable[[], Iterator[Span]]
EmitRow = Callable[[Point, Point, Sequence[Reach]], None]  # takes the source's plane, the row, and its reaches

_MOST_TAPS_A_RESULT = 4  # beyond which a vector along each window is quicker
_MOST_TAPS_BACKWARD = 16  # each of which may need registers of its own


def _lanes_for(count: int) -> int:
    return max(power_of_two_above(count), 4)


class Columns(NamedTuple):
    window: Window
    piece: int  # the results that are made at once; going backward, whole strides
    phase: int  # going backward, the padding before the image, modulo the stride
    planes: int = 1  # that are pooled at once, so that narrow ones share the cost of the loops

    @classmethod
    def fitting(cls, windows: Windows, widest: int, *, backward: bool) -> Self | None:
        axis = windows.axis
        window, stride = Window(axis.window, axis.stride, axis.dilation), axis.stride
        strides = (
            min(widest // stride, widest - axis.extent // stride) if backward else (widest - axis.extent) // stride + 1
        )
        if windows.uneven or strides < 1 or (backward and axis.window > _MOST_TAPS_BACKWARD):
            return None
        if backward:
            return cls(window, stride * even_share(ceil_div(axis.size, stride), strides), axis.before % stride)
        piece = even_share(windows.output, strides)
        return cls(window, piece, 0) if axis.window <= _MOST_TAPS_A_RESULT * piece else None

    @property
    def reads(self) -> int:
        """The lanes of the source that a piece needs, going forward."""
        return _lanes_for((self.piece - 1) * self.window.stride + self.window.extent)

    def emit(self, tile: Tile) -> None:
        b, rank = tile.b, tile.layer.rank
        with b.loop(tile.extents[0], self.piece) as done:
            column = tile.starts[0] + done
            prepare = self._backward if tile.layer.backward else self._forward
            first, emit_row = prepare(tile, column, self._stores(tile, done))
            source, result = tile.source.moved(0, first, factor=False), tile.result.moved(0, column, factor=False)
            with b.loop(tile.channels, self.planes) as start:
                channel = b.at_most(start, tile.channels - self.planes)  # The last step may repeat some.
                plane = source.moved(rank, channel)
                for here, reaches in tile.rows(result.moved(rank, channel)):
                    tile.fetch()
                    emit_row(plane, here, reaches)

    def _forward(self, tile: Tile, column: Value, stores: Stores) -> tuple[Value, EmitRow]:
        """The piece's first column in the source, and what pools one of its rows."""
        b, layer, axis, (taps, stride, dilation) = tile.b, tile.layer, tile.axes[0], self.window
        first, width, results = column * stride - axis["before"], self.reads, _lanes_for(self.piece)
        source, keys = _Segment(tile, first, axis["end"], width), (layer.keys or I32).times(width)
        picks = [[(result * stride + tap * dilation) % width for result in range(results)] for tap in range(taps)]
        columns = tile.in_every_lane(first, keys) + lane_numbers(b, keys)
        divisors = b.load(layer.real(results), axis.factors(column)) if layer.average else None

        def emit_row(plane: Point, here: Point, reaches: Sequence[Reach]) -> None:
            windows = [reducer(tile, width, reaches) for _ in range(self.planes)]
            for corner in plane._replace(at=plane.at | {CELLS: b.index(0)}).box(reaches, 1):
                rows = [corner.moved(layer.rank, b.index(index)) for index in range(self.planes)]
                for span in source.spans(rows[:1] + rows[1:][-1:], SOURCE):
                    for window, row in zip(windows, rows):
                        window.add(row.run(SOURCE, 0), span, corner.cell)
            divisor = here.factors(results) * (1 if divisors is None else divisors)
            for index, window in enumerate(windows):
                window.close()
                window.slide(source.span, columns, picks)
                for span in stores():
                    window.store(here.moved(layer.rank, b.index(index)), 0, span, lambda: divisor)

        return first, emit_row

    def _backward(self, tile: Tile, column: Value, stores: Stores) -> tuple[Value, EmitRow]:
        """Likewise. Sums are kept for each window, and for a maximum for each of its taps, and only then moved."""
        b, layer, axis, (taps, stride, dilation) = tile.b, tile.layer, tile.axes[0], self.window
        lowest, width, picks = self._covering(1 if layer.average else taps)
        first = column // stride + b.argument("whole_strides_before") + lowest
        source = _Segment(tile, first, axis["output"], width)
        uncropped = _Segment(tile, column, axis["end"], _lanes_for(self.piece))
        if layer.keys:
            keys = layer.keys.times(width)
            corners = tile.in_every_lane(first * stride - axis["before"], keys) + lane_numbers(b, keys) * stride
        else:
            real = layer.dtype.accumulator
            factors = Run(axis.factors(first), real, real.size).load(b, source.span)

        def emit_row(plane: Point, here: Point, reaches: Sequence[Reach]) -> None:
            totals = [lanes.Sum(b, layer.real(width), 1, long=layer.long) for _ in range(taps if layer.keys else 1)]
            for row in plane.box(reaches, 1):
                for span in source.spans([row], SOURCE, *[INDICES] * bool(layer.keys)):
                    dy = row.run(SOURCE, 0).load(b, span)
                    if layer.keys:
                        chosen = narrowed(b, row.run(INDICES, 0).read(b, span), layer.keys)
                        chosen -= corners + tile.in_every_lane(here.at[CELLS] - column, keys)
                        for tap, total in enumerate(totals):
                            total.add_where(chosen.equals(tap * dilation), dy)
                    else:
                        totals[0].add(dy, row.factors(width))
            sums = b.concatenate(
                [source.span.zeroed(b, each.get() if layer.keys else each.get() * factors) for each in totals]
            )
            result = uncropped.span.zeroed(
                b, functools.reduce(Value.__add__, (b.shuffle(sums, each) for each in picks))
            )
            for span in stores():
                tile.store(here.run(OUT, 0), span, b.resize(result, span.lanes))

        return first, emit_row

    def _covering(self, vectors: int) -> tuple[int, int, list[list[int]]]:
        """The first window that holds a cell of the piece, and the lanes for all of them.

        Then the lanes of each cell's first window, those of its second, and so on, among one vector or one a tap.
        """
        taps, stride, dilation = self.window
        starts = [[(cell + self.phase - tap * dilation, tap) for tap in range(taps)] for cell in range(self.piece)]
        holders = [[(start // stride, tap) for start, tap in reversed(each) if start % stride == 0] for each in starts]
        windows = [window for each in holders for window, _ in each]
        lowest, width = min(windows), _lanes_for(max(windows) - min(windows) + 1)
        picks = [[tap % vectors * width + window - lowest for window, tap in each] for each in holders]
        picks += [[]] * (_lanes_for(self.piece) - self.piece)
        return lowest, width, [list(each) for each in itertools.zip_longest(*picks, fillvalue=vectors * width)]

    def _stores(self, tile: Tile, done: Value) -> Stores:
        """They emit their body for a whole piece and for a shorter one, or where masks cost nothing, once for both."""
        b, left = tile.b, tile.extents[0] - done
        masked = partial_span(b, b.index(0), _lanes_for(self.piece), b.at_most(left, self.piece))

        def stores() -> Iterator[Span]:
            for is_whole in [False] if b.target.vector_bytes == 64 else b.either(left >= self.piece):
                yield Span(b.index(0), self.piece) if is_whole else masked

        return stores


class _Segment:
    """A vector along a row from column `first` on. Its live lanes are the columns from 0 to below `end`."""

    def __init__(self, tile: Tile, first: Value, end: Value, width: int) -> None:
        b, type = tile.b, I32.times(width)
        low, high = (tile.in_every_lane(b.clamp(bound - first, 0, width), type) for bound in (0, end))
        self._tile, self.span = tile, Span(b.index(0), width, None, (lane_numbers(b, type) - low).in_range(high - low))

    def spans(self, rows: Sequence[Point], *places: int) -> Iterator[Span]:
        """Emits its body without a mask, where the vector is within those arrays, and with one for their ends."""
        b, tile = self._tile.b, self._tile
        if not all(tile.layer.dense[place] for place in places):
            yield self.span
            return
        for within in b.either(
            functools.reduce(Value.__and__, (self._is_within(row, place) for row in rows for place in places))
        ):
            yield self.span._replace(live=None) if within else self.span

    def _is_within(self, row: Point, place: int) -> Value:
        b = self._tile.b
        offset = b.reinterpret(row.at[place], I64) - b.reinterpret(self._tile.arrays[place], I64)
        last = b.argument(f"past{place}") - self.span.lanes * row.run(place, 0).dtype.size
        return (offset >= b.argument(f"least{place}")) & (offset <= last)
