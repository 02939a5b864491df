"""The gradient of depthwise weights, read in place with one channel to a lane.

A tile of a few rows and columns of dy stays in registers, and each cell of x is loaded once for all the taps that it
meets. The tile runs through the channels before it moves on. Memory bounds the speed, except in wide windows.
"""

import itertools
import math
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.boxes import unravel
from dnnkit.ops.conv.cpu.layer import DIMENSIONS, Layer, output_sizes
from dnnkit.ops.conv.cpu.weights.parts import Part, Place, Row
from dnnkit.ops.conv.cpu.weights.splits import splits_of, stretches, with_tasks_for
from dnnkit.ops.conv.problem import ConvProblem

_TILES = 8  # in a box

Addresses = dict[tuple[int, int], Value]  # by row and column


class Depthwise(NamedTuple):
    """The sums are [vector][tap]. A pass over a tile takes `window_rows` rows of one plane of the window."""

    part: Part
    shape: tuple[int, int]  # of a tile
    window_rows: int

    @property
    def layer(self) -> Layer:
        return self.part.layer

    @property
    def uses(self) -> list[list[tuple[int, int, int]]]:
        """Down and across: a cell of x, a pixel of the tile, and the tap between them."""
        return [
            [(p * window.stride + t * window.dilation, p, t) for p in range(pixels) for t in range(taps)]
            for pixels, taps, window in zip(
                self.shape, (self.window_rows, self.layer.window[2]), self.layer.windows[1:]
            )
        ]

    @property
    def cells(self) -> list[list[int]]:
        return [sorted({cell for cell, _, _ in uses}) for uses in self.uses]

    def generate(self) -> Module:
        b, part, layer = KernelBuilder(Module(self.layer.target)), self.part, self.layer
        size, sums = layer.target.vector_bytes, b.scratch("sums")
        fill_zeros(b, b.scratch("zeros"), layer.dtype, part.groups)

        def row(vector: Value, output: Value) -> Row:
            return Row(sums + vector * (layer.taps * size), layer.window[2] * size, size)

        with b.tasks() as task:
            split, place = task // part.parts, part.place(task % part.parts)
            for stretch in stretches(b, split, b.index(0), b.argument("boxes")):
                fill_zeros(b, sums, layer.dtype.accumulator, part.bundles * layer.taps * layer.lanes)
                first = stretch.first * _TILES
                with b.loop(b.at_most(stretch.boxes * _TILES, b.argument("tiles") - first)) as tile:
                    self._tile(b, place, first + tile)
                part.write(b, place, split, stretch.adds, row)
        return b.module

    def _tile(self, b: KernelBuilder, place: Place, number: Value) -> None:
        """One that would overhang steps back instead, and takes zeros for the pixels that another has had."""
        layer, zeros, channel = self.layer, b.scratch("zeros"), place.groups * self.part.groups
        sizes = [b.argument(f"outputs.{name}") for name in DIMENSIONS]
        image, plane, *tile = unravel(
            number, [*sizes[:2], *((n + (m - 1)) // m for n, m in zip(sizes[2:], self.shape))]
        )
        top, left = (b.at_most(index * m, n - m) for index, m, n in zip(tile, self.shape, sizes[2:]))
        dy, x = layer.tensor(b, "out").moved([image, plane], channel), layer.tensor(b, "x").moved([image], channel)
        gradients = {
            (y, c): b.select(
                (top + y >= tile[0] * self.shape[0]) & (left + c >= tile[1] * self.shape[1]),
                dy.moved([0, 0, top + y, left + c]).start,
                zeros,
            )
            for y, c in itertools.product(*map(range, self.shape))
        }
        columns = {cell: layer.source(b, 2, layer.cell(b, 2, left) + cell) for cell in self.cells[1]}
        with b.loop(layer.window[0]) as depth, b.loop(layer.window[1], self.window_rows) as down:
            source, has_plane = layer.source(b, 0, layer.cell(b, 0, plane) + depth * layer.windows[0].dilation)
            corner = layer.cell(b, 1, top) + down * layer.windows[1].dilation
            rows = {cell: layer.source(b, 1, corner + cell) for cell in self.cells[0]}
            inputs = {
                (y, c): b.select(has_plane & has_row & has_column, x.moved([0, source, row, column]).start, zeros)
                for (y, (row, has_row)), (c, (column, has_column)) in itertools.product(rows.items(), columns.items())
            }
            first_tap = (depth * layer.window[1] + down) * layer.window[2]
            sums = b.scratch("sums") + first_tap * layer.target.vector_bytes
            steps = x.strides[3] * (self.shape[1] * layer.windows[2].stride), dy.strides[3] * self.shape[1]
            for channels in b.piece_length(place.groups, layer.groups, self.part.groups):
                for first, count in b.pieces(channels, layer.lanes):
                    with b.when(b.argument("prefetch") > 0):
                        self._prefetch_next_tile(b, inputs, gradients, [s + first * layer.dtype.size for s in steps])
                    self._vector(b, inputs, gradients, sums, first, count)

    def _prefetch_next_tile(
        self, b: KernelBuilder, inputs: Addresses, gradients: Addresses, steps: list[Index]
    ) -> None:
        """Those of its cells that no earlier tile has read."""
        fresh = (cells[-n * w.stride :] for cells, n, w in zip(self.cells, self.shape, self.layer.windows[1:]))
        for y, c in itertools.product(*fresh):
            b.prefetch(inputs[y, c] + steps[0], level=1)
        for address in gradients.values():
            b.prefetch(address + steps[1], level=1)

    def _vector(
        self, b: KernelBuilder, inputs: Addresses, gradients: Addresses, sums: Value, channel: Index, count: int
    ) -> None:
        layer, type, offset = self.layer, floats.sum_type(b, self.layer.dtype), channel * self.layer.dtype.size
        dy = {pixel: floats.load(b, layer.dtype, address + offset, count) for pixel, address in gradients.items()}
        uses = sorted(tuple(zip(*use)) for use in itertools.product(*self.uses))
        totals: dict[tuple[int, int], Value] = {}
        for cell, of_cell in itertools.groupby(uses, key=lambda use: use[0]):
            x = floats.load(b, layer.dtype, inputs[cell] + offset, count)
            for _, pixel, tap in of_cell:
                totals[tap] = b.fma(x, dy[pixel], totals[tap]) if tap in totals else x * dy[pixel]
        start = sums + channel * (layer.taps * layer.dtype.accumulator.size)
        for (y, c), total in totals.items():
            slot = start + (y * layer.window[2] + c) * layer.target.vector_bytes
            b.store(b.load(type, slot) + total, slot)

    # Planning

    @property
    def variant(self) -> str:
        return f"depthwise {self.shape[0]}x{self.shape[1]}"

    def _tiles(self, problem: ConvProblem) -> int:
        return math.prod(ceil_div(*pair) for pair in zip(output_sizes(problem), (1, 1, *self.shape)))

    def splits(self, problem: ConvProblem) -> int:
        return splits_of(self.part.parts, ceil_div(self._tiles(problem), _TILES), problem.pixels // 768)

    def work(self, problem: ConvProblem, splits: int, threads: int) -> Work:
        part, layer, tiles = with_tasks_for(threads, splits, self.part), self.layer, self._tiles(problem)
        arguments = {"tiles": tiles, "boxes": ceil_div(tiles, _TILES), "prefetch": costs.exceeds_caches(problem)}
        scratch = {"sums": part.bundles * part.line_bytes, "line": part.line_bytes}
        scratch["zeros"] = part.groups * layer.dtype.size
        return Work(self._replace(part=part), splits * part.parts, arguments, scratch)

    def cycles(self, problem: ConvProblem, splits: int) -> float:
        layer, pixels = self.layer, math.prod(self.shape)
        passes = layer.window[0] * layer.window[1] // self.window_rows
        tile = layer.taps * (pixels / 2 + 1) + passes * (pixels + math.prod(map(len, self.cells))) / 2
        return self._tiles(problem) * ceil_div(layer.groups, layer.lanes) * tile


def kernels(problem: ConvProblem) -> list[Depthwise]:
    layer, (_, _, rows, columns) = Layer.of(problem), output_sizes(problem)
    _, height, width = layer.window
    is_depthwise = layer.group_inputs == layer.group_outputs == 1 and layer.groups > 1
    if not (is_depthwise and layer.x.interleaved and layer.out.interleaved) or width > layer.target.registers // 2:
        return []
    window_rows = height if height * width <= 9 else 1
    pixels = 4 if layer.target.registers < 32 else 16 if window_rows > 1 and layer.windows[2].stride == 1 else 8
    down = 1 if window_rows == 1 or rows == 1 else 4 if pixels == 16 and rows % 4 != 2 else 2
    shape = down, min(pixels // down, 8 if down == 1 else 4)
    vectors = even_share(ceil_div(layer.groups, layer.lanes), (24 << 10) // (layer.taps * layer.target.vector_bytes))
    part = Part(layer, False, min(layer.lanes, layer.groups), vectors, 1, 1)
    return [Depthwise(part, shape, window_rows)] if rows >= shape[0] and columns >= shape[1] else []
