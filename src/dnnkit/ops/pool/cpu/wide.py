"""Pooling of planar images with wide or uneven windows, such as global ones. Vectors run along a row of the image.

Forward, all lanes serve one window and are joined at its end. Backward, each window that touches a vector of cells
adds to its own lanes. Memory bounds both, if the windows fill a vector.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import lanes
from dnnkit.backends.cpu.runs import Span, lane_numbers, spans
from dnnkit.backends.cpu.values import I32, I64, Value
from dnnkit.ops.pool.cpu.axes import Reach, box
from dnnkit.ops.pool.cpu.layer import CELLS, INDICES, OUT, SOURCE, Tile
from dnnkit.ops.pool.cpu.reducers import reducer


class Wide(NamedTuple):
    """Going backward, it takes no dilation along a row."""

    width: int

    name = "wide"  # type: ignore[misc]
    column_reaches = True  # type: ignore[misc]

    def emit(self, tile: Tile) -> None:
        b = tile.b
        with b.loop(tile.channels) as channel:
            for row, reaches in tile.rows():
                if tile.layer.backward:
                    for span in spans(b, tile.extents[0], self.width):
                        self._backward(tile, channel, row, reaches, span)
                else:
                    with b.loop(tile.extents[0]) as column:
                        self._forward(
                            tile, channel, [tile.starts[0] + column, *row], [tile.axes[0].reach(column), *reaches]
                        )

    def _forward(self, tile: Tile, channel: Value, position: Sequence[Value], reaches: Sequence[Reach]) -> None:
        b, (first, count, step) = tile.b, reaches[0]
        window = reducer(tile, self.width, reaches, one_window=True)
        for row in box(b, reaches[1:]):
            for span in spans(b, count, self.width):

                def cells(keys: Value, corner: list[Value] = [first + span.first * step, *row]) -> Value:  # noqa: B006
                    return tile.cell(corner, keys.type) + lane_numbers(b, keys.type) * tile.cell([step], keys.type)

                window.add(tile.run(SOURCE, [first, *row], channel, 0, step), span, cells, exact=True)
        window.close()
        window.store(
            lambda place: tile.run(place, position, channel, 0), Span(b.index(0), 1), lambda: tile.factor(position, 1)
        )

    def _backward(self, tile: Tile, channel: Value, row: Sequence[Value], reaches: Sequence[Reach], span: Span) -> None:
        b, layer, axis, width, one = tile.b, tile.layer, tile.axes[0], self.width, Span(tile.b.index(0), 1)
        first, numbers = axis.start + span.first, lane_numbers(b, I32.times(width))
        last = span.first + (width if span.length is None else span.length) - 1
        total = lanes.Sum(b, layer.real(width), 1, long=layer.long)

        def lane_of(cell: Value) -> Value:
            return b.broadcast(b.convert(b.clamp(cell - first, -1, width), I32), width)

        for window in box(b, [axis.windows_touching(span.first, last), *reaches]):
            dy, cells = tile.run(SOURCE, window, channel, 0).load(b, one), axis.cells_of(window[0])
            if layer.average:
                dy *= tile.factor(window, 1)
                live = (numbers >= lane_of(cells.first)) & (numbers < lane_of(cells.first + cells.count))
            else:
                index = b.convert(b.lane(tile.run(INDICES, window, channel, 0).read(b, one), 0), I64, signed=True)
                cell = index - tile.grid.offset(CELLS, [0, *row])
                live = numbers.equals(lane_of(b.select((cell - cells.first).in_range(cells.count), cell, -1)))
            total.add(b.select(live, lanes.repeated(b, dy, width), 0))
        tile.store(tile.run(OUT, [axis.start, *row], channel, 0), span, total.get())
