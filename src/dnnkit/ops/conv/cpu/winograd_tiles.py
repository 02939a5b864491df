"""Walking the image in Winograd's tiles, and transforming the cells that each one reads.

A tile is transformed down its columns into the first-level cache, and from there along its rows. Each pass is a short
loop over the channels, so the code grows with a tile's side and not with its area.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.ops.conv.cpu.boxes import Box, unravel
from dnnkit.ops.conv.cpu.combinations import combine
from dnnkit.ops.conv.cpu.layer import DIMENSIONS, Layer, output_sizes
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.cpu.winograd_scheme import Matrix, Scheme, Tile, transposed
from dnnkit.ops.conv.problem import ConvProblem

_STAGED_VECTORS = 4  # of channels at a time, where the layout is not channels-last
_HALFWAY_BYTES = 12 << 10  # of a tile between its two passes

Column = Callable[[Value], list[Value]]  # the addresses of the cells in one column of a tile


class Run(NamedTuple):
    """Tiles side by side in the image. With a dilation it is one tile, and the box counts only its outputs."""

    box: Box
    first: Value  # within the batch
    tiles: Value


class Terms(NamedTuple):
    """Where transformed tiles go. Channels lie side by side."""

    start: Value
    tile_stride: Index
    term_stride: Index
    depth_stride: int  # for each tap in depth


class Tiles(NamedTuple):
    """Those of x, or in the weights' gradient those of dy, which have a value for each point and not each term."""

    layer: Layer
    tile: Tile

    def _matrix(self, scheme: Scheme) -> Matrix:
        return scheme.of_inputs() if self.layer.input == "x" else transposed(scheme.of_products())

    def _cell_step(self, scheme: Scheme) -> int:
        return scheme.window.dilation if self.layer.input == "x" else scheme.spacing

    def _staging(self, channels: int) -> Staging:
        at_once = min(_STAGED_VECTORS * self.layer.lanes, channels)
        return Staging(self.layer, self.layer.dtype, at_once, (True, self.tile.rows.outputs == 1, False))

    def longest_run(self, problem: ConvProblem, batch: int) -> tuple[int, ...]:
        rows, columns = self.tile
        return 1, 1, rows.outputs, columns.outputs * min(batch, columns.tiles_in(output_sizes(problem)[3]))

    def scratch(self, run: Sequence[int], channels: int) -> dict[str, int]:
        staged = 0 if self.layer.x.interleaved else self._staging(channels).nbytes(run)
        return {"zeros": channels * self.layer.dtype.size, "staged": staged}

    def prepare(self, b: KernelBuilder, channels: int) -> None:
        """Padding is read from a pixel of zeros."""
        fill_zeros(b, b.scratch("zeros"), self.layer.dtype, channels)

    def cycles(self, channels: int) -> float:
        """For one tile."""
        rows, columns = self.tile
        vectors = ceil_div(channels, self.layer.lanes)
        each = vectors * (2 + (rows.points + columns.points) / 8 + 3 * (not self.layer.x.interleaved)) + 3
        return self.layer.window[0] * self.tile.terms * each

    def corner(self, b: KernelBuilder, tile: Value) -> tuple[list[Value], Value]:
        """A tile's first output, and how many tiles there are from it to the end of its row."""
        images, depth, rows, columns = (b.argument(f"outputs.{name}") for name in DIMENSIONS)
        counts = [images, depth, _tiles_in(b, self.tile.rows, rows), _tiles_in(b, self.tile.columns, columns)]
        image, plane, row, column = unravel(tile, counts)
        first = [image, plane, self.tile.rows.first_output(row), self.tile.columns.first_output(column)]
        return first, counts[3] - column

    def runs(self, b: KernelBuilder, first: Value, end: Value) -> Iterator[Run]:
        tile, (rows, columns) = b.variable(first), self.tile
        with b.repeat() as leave_if:
            leave_if(tile.get() >= end)
            corner, in_row = self.corner(b, tile.get())
            count = b.at_most(in_row, end - tile.get()) if columns.spacing == 1 else b.index(1)
            height, width = (
                b.at_most((b.argument(f"outputs.{name}") - start + (scheme.spacing - 1)) // scheme.spacing, most)
                for name, start, scheme, most in zip(
                    DIMENSIONS[2:], corner[2:], self.tile, (b.index(rows.outputs), count * columns.outputs)
                )
            )
            yield Run(Box(tuple(corner), (1, 1, height, width)), tile.get() - first, count)
            tile.set(tile.get() + count)

    def transform_inputs(self, b: KernelBuilder, run: Run, first_channel: Value, channels: int, to: Terms) -> None:
        to = to._replace(start=to.start + run.first * to.tile_stride)
        (self._in_place if self.layer.x.interleaved else self._staged)(b, run, first_channel, channels, to)

    def _staged(self, b: KernelBuilder, run: Run, first_channel: Value, channels: int, to: Terms) -> None:
        staging, (rows, columns) = self._staging(channels), self.tile
        box = run.box._replace(size=(1, 1, rows.outputs, run.tiles * columns.outputs))
        pixels, (depth_stride, row_stride, column_stride) = staging.inputs(box, b.scratch("staged"))
        for start, count in b.pieces(channels, staging.channels):
            staging.stage(b, box, pixels.start, first_channel + start, count)
            for tile, depth in b.nest([run.tiles, self.layer.window[0]]):
                corner = pixels.moved([0, 0, 0, tile * columns.outputs]).start + depth * depth_stride

                def column(x: Value, corner: Value = corner) -> list[Value]:
                    top = corner + x * column_stride
                    return [top + y * row_stride for y in range(len(self._matrix(rows)[0]))]

                moved = to._replace(start=to.start + start * self.layer.dtype.accumulator.size)
                self._one_tile(b, column, count, moved, tile, depth)

    def _in_place(self, b: KernelBuilder, run: Run, first_channel: Value, channels: int, to: Terms) -> None:
        layer, (image, plane, top, left), (rows, columns) = self.layer, run.box.first, self.tile
        x, zeros = layer.tensor(b, "x").moved([image], first_channel), b.scratch("zeros")
        with b.loop(layer.window[0]) as depth:
            source_plane, has_plane = layer.source(b, 0, layer.cell(b, 0, plane) + depth * layer.windows[0].dilation)
            cells = (layer.cell(b, 1, top) + y * self._cell_step(rows) for y in range(len(self._matrix(rows)[0])))
            sources = (layer.source(b, 1, cell) for cell in cells)
            lines = [(x.moved([0, source_plane, row]).start, has_plane & has_row) for row, has_row in sources]
            with b.loop(run.tiles) as tile:
                first = layer.cell(b, 2, left + tile * columns.outputs)

                def column(index: Value) -> list[Value]:
                    cell, has_cell = layer.source(b, 2, first + index * self._cell_step(columns))
                    offset = cell * x.strides[3]
                    return [b.select(has_line & has_cell, line + offset, zeros) for line, has_line in lines]

                self._one_tile(b, column, channels, to, tile, depth)

    def _one_tile(self, b: KernelBuilder, column: Column, channels: int, to: Terms, tile: Value, depth: Value) -> None:
        layer, (down, along) = self.layer, map(self._matrix, self.tile)
        type, wide, width = floats.sum_type(b, layer.dtype), layer.dtype.accumulator.size, len(along[0])
        most = max(_HALFWAY_BYTES // (len(down) * width * layer.target.vector_bytes) // 2 * 2, 2)
        at_once = even_share(ceil_div(channels, layer.lanes), most) * layer.lanes
        row_bytes = odd_lines(width * at_once * wide)
        halfway, target = b.stack(len(down) * row_bytes), to.start + (tile * to.tile_stride + depth * to.depth_stride)
        for first, length in b.pieces(channels, at_once):
            with b.loop(width) as x:
                addresses = column(x)
                for channel, count in b.pieces(length, layer.lanes):
                    offset, place = (first + channel) * layer.dtype.size, halfway + (x * at_once + channel) * wide
                    values = [floats.load(b, layer.dtype, address + offset, count) for address in addresses]
                    for y, value in enumerate(combine(b, down, values)):
                        b.store(value, place + y * row_bytes)
            with b.loop(len(down)) as row, b.loop(length * wide, layer.target.vector_bytes) as offset:
                source = halfway + (row * row_bytes + offset)
                place = target + (row * len(along) * to.term_stride + first * wide + offset)
                values = [b.load(type, source + cell * at_once * wide) for cell in range(width)]
                for term, value in enumerate(combine(b, along, values)):
                    b.store(b.resize(value, min(type.lanes, to.depth_stride // wide)), place + term * to.term_stride)


def tiles_of(b: KernelBuilder, batch: Value) -> list[Value]:
    """A batch's first tile, and its end."""
    return [each * b.argument("tiles") // b.argument("batches") for each in (batch, batch + 1)]


def _tiles_in(b: KernelBuilder, scheme: Scheme, outputs: Value) -> Value:
    period = scheme.outputs * scheme.spacing
    return outputs // period * scheme.spacing + b.at_most(outputs % period, scheme.spacing)
