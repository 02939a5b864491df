"""Pooling with a channel in each lane, which suits channels last. Memory bounds it, or for stride 1 the loads.

Every position of the result gathers from a box of the source. The loops over that box are not unrolled, so one kernel
serves every window, and each step takes several vectors.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import floats, lanes
from dnnkit.backends.cpu.runs import Span, spans
from dnnkit.backends.cpu.values import Value
from dnnkit.ops.pool.cpu.axes import Reach, box
from dnnkit.ops.pool.cpu.layer import INDICES, OUT, SOURCE, Tile
from dnnkit.ops.pool.cpu.reducers import reducer


class Channels(NamedTuple):
    width: int

    name = "channels"  # type: ignore[misc]
    column_reaches = True  # type: ignore[misc]

    def emit(self, tile: Tile) -> None:
        b, columns = tile.b, tile.axes[0]
        for row, reaches in tile.rows():
            with b.loop(tile.extents[0]) as column:
                position, box_reaches = [columns.start + column, *row], [columns.reach(column), *reaches]
                for span in spans(b, tile.channels, self.width):
                    (self._backward if tile.layer.backward else self._forward)(tile, position, box_reaches, span)

    def _forward(self, tile: Tile, position: Sequence[Value], reaches: Sequence[Reach], span: Span) -> None:
        along, window = tile.layer.rank, reducer(tile, self.width, reaches)
        for cell in box(tile.b, reaches):
            window.add(tile.run(SOURCE, cell, 0, along), span, lambda keys: tile.cell(cell, keys.type))  # noqa: B023
        window.close()
        window.store(lambda place: tile.run(place, position, 0, along), span, lambda: tile.factor(position, self.width))

    def _backward(self, tile: Tile, position: Sequence[Value], reaches: Sequence[Reach], span: Span) -> None:
        b, layer, along = tile.b, tile.layer, tile.layer.rank
        total = lanes.Sum(b, layer.real(self.width), 1, long=layer.long)
        own = (
            tile.cell(position, floats.stored_type(layer.index_dtype).times(self.width)) if layer.index_dtype else None
        )
        for window in box(b, reaches):
            dy = tile.run(SOURCE, window, 0, along).load(b, span)
            if own is None:
                total.add(dy, tile.factor(window, self.width))
            else:
                total.add(b.select(tile.run(INDICES, window, 0, along).read(b, span).equals(own), dy, 0))
        tile.store(tile.run(OUT, position, 0, along), span, total.get())
