"""Walking the image in Winograd's tiles, and transforming the cells that each one reads."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.gemm_tile import tile_count
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.cpu import winograd_transforms as transforms
from dnnkit.ops.conv.cpu.boxes import Box, unravel
from dnnkit.ops.conv.cpu.layer import DIMENSIONS, Layer, output_sizes
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.problem import ConvProblem

_STAGED_VECTORS = 4  # of channels at a time, where the layout is not channels-last


class Run(NamedTuple):
    """Tiles side by side in the image."""

    box: Box
    first: Value  # within the batch
    tiles: Value


class Points(NamedTuple):
    """Where transformed tiles go. Channels lie side by side."""

    start: Value
    tile_stride: Index
    point_stride: Index
    depth_stride: int  # for each tap in depth


class Tiles(NamedTuple):
    """It needs the scratch "zeros", a pixel's worth, and "staged"."""

    layer: Layer
    tile: transforms.Tile
    transform: Callable[[Builder, int, transforms.Square], transforms.Results] = transforms.inputs

    @property
    def cells(self) -> tuple[int, int]:
        return self.tile.height + self.layer.window[1] - 1, self.tile.side + self.layer.window[2] - 1

    def _staging(self, channels: int) -> Staging:
        at_once = min(_STAGED_VECTORS * self.layer.lanes, channels)
        return Staging(self.layer, self.layer.dtype, at_once, (True, False, False))

    def longest_run(self, problem: ConvProblem, batch: int) -> tuple[int, ...]:
        side, height = self.tile
        return 1, 1, height, side * min(batch, ceil_div(output_sizes(problem)[3], side))

    def staged_bytes(self, run: Sequence[int], channels: int) -> int:
        return 0 if self.layer.x.interleaved else self._staging(channels).nbytes(run)

    def counts(self, b: KernelBuilder) -> list[Value]:
        images, depth, rows, columns = (b.argument(f"outputs.{name}") for name in DIMENSIONS)
        return [images, depth, tile_count(rows, self.tile.height), tile_count(columns, self.tile.side)]

    def runs(self, b: KernelBuilder, first: Value, end: Value) -> Iterator[Run]:
        counts, rows, columns = self.counts(b), b.argument("outputs.row"), b.argument("outputs.column")
        tile, (side, height) = b.variable(first), self.tile
        with b.repeat() as leave_if:
            leave_if(tile.get() >= end)
            image, plane, row, column = unravel(tile.get(), counts)
            count, top, left = b.at_most(counts[3] - column, end - tile.get()), row * height, column * side
            size = 1, 1, b.at_most(rows - top, height), b.at_most(columns - left, count * side)
            yield Run(Box((image, plane, top, left), size), tile.get() - first, count)
            tile.set(tile.get() + count)

    def transform_inputs(self, b: KernelBuilder, run: Run, first_channel: Value, channels: int, to: Points) -> None:
        to = to._replace(start=to.start + run.first * to.tile_stride)
        (self._in_place if self.layer.x.interleaved else self._staged)(b, run, first_channel, channels, to)

    def _staged(self, b: KernelBuilder, run: Run, first_channel: Value, channels: int, to: Points) -> None:
        staging, (side, height), (rows, columns) = self._staging(channels), self.tile, map(range, self.cells)
        box = run.box._replace(size=(1, 1, height, run.tiles * side))
        pixels, (depth_stride, row_stride, column_stride) = staging.inputs(box, b.scratch("staged"))
        for start, count in b.pieces(channels, staging.channels):
            staging.stage(b, box, pixels.start, first_channel + start, count)
            for tile, depth in b.nest([run.tiles, self.layer.window[0]]):
                corner = pixels.moved([0, 0, 0, tile * side]).start + depth * depth_stride
                square = [[corner + (y * row_stride + x * column_stride) for x in columns] for y in rows]
                moved = to._replace(start=to.start + start * self.layer.dtype.accumulator.size)
                self._one_tile(b, square, count, moved, tile, depth)

    def _in_place(self, b: KernelBuilder, run: Run, first_channel: Value, channels: int, to: Points) -> None:
        layer, (image, plane, top, left) = self.layer, run.box.first
        x, zeros = layer.tensor(b, "x").moved([image], first_channel), b.scratch("zeros")
        for tile, depth in b.nest([run.tiles, layer.window[0]]):
            source_plane, has_plane = layer.source(b, 0, layer.cell(b, 0, plane) + depth * layer.windows[0].dilation)
            corner = layer.cell(b, 1, top), layer.cell(b, 2, left + tile * self.tile.side)
            rows, columns = (
                [layer.source(b, axis, corner[axis - 1] + cell) for cell in range(self.cells[axis - 1])]
                for axis in (1, 2)
            )
            square = [
                [
                    b.select(has_plane & has_row & has_column, x.moved([0, source_plane, row, column]).start, zeros)
                    for column, has_column in columns
                ]
                for row, has_row in rows
            ]
            self._one_tile(b, square, channels, to, tile, depth)

    def _one_tile(
        self, b: KernelBuilder, square: list[list[Value]], channels: int, to: Points, tile: Value, depth: Value
    ) -> None:
        """`square` has the addresses of its cells."""
        dtype, target = self.layer.dtype, to.start + (tile * to.tile_stride + depth * to.depth_stride)
        for channel, count in b.pieces(channels, self.layer.lanes):
            offset, place = b.index(channel * dtype.size), target + channel * dtype.accumulator.size
            values = [[floats.load(b, dtype, address + offset, count) for address in row] for row in square]
            for y, x, value in self.transform(b, self.tile.side, values):
                b.store(value, place + (y * (self.tile.side + 2) + x) * to.point_stride)


def why_not_tiles(problem: ConvProblem) -> str | None:
    _, rows, columns = problem.volume
    for name, wanted in (("window", 3), ("stride", 1), ("dilation", 1)):
        if any(getattr(axis, name) != wanted for axis in ([rows, columns] if rows.window > 1 else [columns])):
            where = "each of the last two spatial axes" if rows.window > 1 else "the last spatial axis"
            return f"needs a {name} of {wanted} on {where}, got {tuple(getattr(axis, name) for axis in problem.axes)}"
    return None
