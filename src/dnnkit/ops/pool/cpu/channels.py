"""Pooling with a channel in each lane, which suits channels last. Memory bounds it, or for stride 1 the loads.

Every position of the result gathers from a box of the source. The loops over that box are not unrolled, so one kernel
serves every window, and each step takes several vectors.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import floats, lanes
from dnnkit.backends.cpu.runs import Span, spans
from dnnkit.ops.pool.cpu.axes import Reach
from dnnkit.ops.pool.cpu.layer import INDICES, OUT, SOURCE, Point, Tile
from dnnkit.ops.pool.cpu.reducers import reducer


class Channels(NamedTuple):
    width: int

    def emit(self, tile: Tile) -> None:
        b, columns = tile.b, tile.axes[0]
        for row, outer in tile.rows(tile.result):
            with b.loop(tile.extents[0]) as column:
                here, reaches = row.moved(0, columns.start + column), [columns.reach(column), *outer]
                for span in spans(b, tile.channels, self.width):
                    tile.fetch()
                    (self._backward if tile.layer.backward else self._forward)(tile, here, reaches, span)

    def _forward(self, tile: Tile, here: Point, reaches: Sequence[Reach], span: Span) -> None:
        along, window = tile.layer.rank, reducer(tile, self.width, reaches)
        for cell in tile.source.box(reaches):
            window.add(cell.run(SOURCE, along), span, cell.cell)
        window.close()
        window.store(here, along, span, lambda: here.factors(self.width))

    def _backward(self, tile: Tile, here: Point, reaches: Sequence[Reach], span: Span) -> None:
        b, layer, along = tile.b, tile.layer, tile.layer.rank
        total = lanes.Sum(b, layer.real(self.width), 1, long=layer.long)
        own = here.cell(floats.stored_type(layer.index_dtype).times(self.width)) if layer.index_dtype else None
        for window in tile.source.box(reaches):
            dy = window.run(SOURCE, along).load(b, span)
            if own is None:
                total.add(dy, window.factors(self.width))
            else:
                total.add_where(window.run(INDICES, along).read(b, span).equals(own), dy)
        tile.store(here.run(OUT, along), span, total.get())
