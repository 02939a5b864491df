"""Pooling of planar images with wide or uneven windows, such as global ones. Vectors run along a row of the image.

Forward, all lanes serve one window and are joined at its end. Backward, each window that touches a vector of cells
adds to its own lanes. Memory bounds both, if the windows fill a vector.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import lanes
from dnnkit.backends.cpu.runs import Span, lane_numbers, spans
from dnnkit.backends.cpu.values import I32, I64, Type, Value
from dnnkit.ops.pool.cpu.axes import Reach
from dnnkit.ops.pool.cpu.layer import CELLS, INDICES, OUT, SOURCE, Point, Tile
from dnnkit.ops.pool.cpu.reducers import reducer


class Wide(NamedTuple):
    """Going backward, it takes no dilation along a row."""

    width: int

    def emit(self, tile: Tile) -> None:
        b, rank = tile.b, tile.layer.rank
        with b.loop(tile.channels) as channel:
            source = tile.source.moved(rank, channel)
            for row, reaches in tile.rows(tile.result.moved(rank, channel)):
                if tile.layer.backward:
                    for span in spans(b, tile.extents[0], self.width):
                        self._backward(tile, source, row, reaches, span)
                else:
                    with b.loop(tile.extents[0]) as column:
                        here = row.moved(0, tile.starts[0] + column)
                        self._forward(tile, source, here, [tile.axes[0].reach(column), *reaches])

    def _forward(self, tile: Tile, source: Point, here: Point, reaches: Sequence[Reach]) -> None:
        b, (first, count, step) = tile.b, reaches[0]
        window = reducer(tile, self.width, reaches, one_window=True)

        def cells(row: Point, span: Span, type: Type) -> Value:
            return row.moved(0, span.first * step).cell(type) + lane_numbers(b, type) * tile.in_every_lane(step, type)

        for row in source.moved(0, first).box(reaches[1:], 1):
            for span in spans(b, count, self.width):
                window.add(row.run(SOURCE, 0, step), span, functools.partial(cells, row, span), exact=True)
        window.close()
        window.store(here, 0, Span(b.index(0), 1), lambda: here.factors(1))

    def _backward(self, tile: Tile, source: Point, row: Point, reaches: Sequence[Reach], span: Span) -> None:
        b, layer, axis, width, one = tile.b, tile.layer, tile.axes[0], self.width, Span(tile.b.index(0), 1)
        first, numbers = axis.start + span.first, lane_numbers(b, I32.times(width))
        windows = axis.windows_touching(span.first, span.first + (width if span.length is None else span.length) - 1)
        total = lanes.Sum(b, layer.real(width), 1, long=layer.long)

        def lane_of(cell: Value) -> Value:
            return tile.in_every_lane(b.clamp(cell - first, -1, width), numbers.type)

        for start in source.box(reaches, 1):
            with b.loop(windows.count) as tap:
                window, cells = start.moved(0, windows.first + tap), axis.cells_of(windows.first + tap)
                dy = window.run(SOURCE, 0).load(b, one)
                if layer.average:
                    dy *= window.factors(1)
                    live = (numbers >= lane_of(cells.first)) & (numbers < lane_of(cells.first + cells.count))
                else:
                    cell = b.convert(b.lane(window.run(INDICES, 0).read(b, one), 0), I64, signed=True) - row.at[CELLS]
                    live = numbers.equals(lane_of(b.select((cell - cells.first).in_range(cells.count), cell, -1)))
                total.add_where(live, lanes.repeated(b, dy, width))
        tile.store(row.moved(0, axis.start).run(OUT, 0), span, total.get())
