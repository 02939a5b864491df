"""Winograd's F(4x4, 3x3) and F(2x2, 3x3): 36 multiplications for 16 outputs instead of 144, or 16 for 4 instead of 36.

A task is a batch of tiles by a block of output channels. The batch's inputs are transformed once and stay in the core's
own cache; each point of the tile is then one matrix product over the channels; and the products are transformed back
into the epilogue. The multipliers bound the speed, or in small images the reading of the transformed weights.
Taps in depth join the sum over channels, so 3-D layers gain as much.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, Lookahead, Stream, tile_count
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import winograd_transforms as transforms
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.blocking import Blocking, blockings
from dnnkit.ops.conv.cpu.boxes import Box, unravel
from dnnkit.ops.conv.cpu.destination import Destination, destination_scratch
from dnnkit.ops.conv.cpu.layer import ARRAYS, DIMENSIONS, Layer, output_sizes
from dnnkit.ops.conv.cpu.lookahead import image_stream, lookahead, lookahead_arguments
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.cpu.winograd_products import Products
from dnnkit.ops.conv.problem import ConvProblem

_STAGED_VECTORS = 4  # of channels at a time, where the layout is not channels-last


class _Run(NamedTuple):
    """Tiles side by side in the image."""

    box: Box
    first: Value  # within the batch
    tiles: Value


class Winograd(NamedTuple):
    products: Products

    @property
    def layer(self) -> Layer:
        return self.products.layer

    @property
    def blocking(self) -> Blocking:
        return self.products.blocking

    @property
    def side(self) -> int:
        return self.products.side

    @property
    def staging(self) -> Staging | None:
        if self.layer.x.interleaved:
            return None
        channels = min(_STAGED_VECTORS * self.layer.lanes, self.blocking.slab_inputs)
        return Staging(self.layer, self.layer.dtype, channels, (True, False, False))

    def generate(self) -> Module:
        b, layer, blocking = KernelBuilder(Module(self.layer.target)), self.layer, self.blocking
        fill_zeros(b, b.scratch("zeros"), layer.dtype, blocking.slab_inputs)
        with b.tasks() as task:
            batch, block = task // blocking.blocks, task % blocking.blocks
            first, end = (n * b.argument("tiles") // b.argument("batches") for n in (batch, batch + 1))
            slab = block // blocking.slab_blocks
            with b.when_changed(batch * blocking.slabs + slab):
                for run in self._runs(b, first, end):
                    for channels in b.piece_length(slab, layer.groups * layer.group_inputs, blocking.slab_inputs):
                        self._transform_inputs(b, run, slab * blocking.slab_inputs, channels)
            for outputs in blocking.outputs(b, block):
                ahead = self._lookahead(b, first, end, block)
                self.products.emit(b, block, end - first, len(blocking.lane_counts(outputs)), ahead)
                for run in self._runs(b, first, end):
                    self._transform_outputs(b, run, blocking.first_output(block), outputs)
        return b.module

    def _tile_counts(self, b: KernelBuilder) -> list[Value]:
        images, depth, *plane = (b.argument(f"outputs.{name}") for name in DIMENSIONS)
        return [images, depth, *(tile_count(size, self.side) for size in plane)]

    def _runs(self, b: KernelBuilder, first: Value, end: Value) -> Iterator[_Run]:
        counts, rows, columns = self._tile_counts(b), b.argument("outputs.row"), b.argument("outputs.column")
        tile = b.variable(first)
        with b.repeat() as leave_if:
            leave_if(tile.get() >= end)
            image, plane, row, column = unravel(tile.get(), counts)
            count, top, left = b.at_most(counts[3] - column, end - tile.get()), row * self.side, column * self.side
            size = 1, 1, b.at_most(rows - top, self.side), b.at_most(columns - left, count * self.side)
            yield _Run(Box((image, plane, top, left), size), tile.get() - first, count)
            tile.set(tile.get() + count)

    def _transform_inputs(self, b: KernelBuilder, run: _Run, first_channel: Value, channels: int) -> None:
        layer, staging, cells = self.layer, self.staging, range(self.side + 2)
        if staging:
            box = run.box._replace(size=(1, 1, self.side, run.tiles * self.side))
            pixels, (depth_stride, row_stride, column_stride) = staging.inputs(box, b.scratch("staged"))
            for start, count in b.pieces(channels, staging.channels):
                staging.stage(b, box, pixels.start, first_channel + start, count)
                for tile, depth in b.nest([run.tiles, self.products.depths]):
                    corner = pixels.moved([0, 0, 0, tile * self.side]).start + depth * depth_stride
                    square = [[corner + (y * row_stride + x * column_stride) for x in cells] for y in cells]
                    self._transform_tile(b, square, run.first + tile, depth, start, count)
            return

        image, plane, top, left = run.box.first
        x, zeros = layer.tensor(b, "x").moved([image], first_channel), b.scratch("zeros")
        for tile, depth in b.nest([run.tiles, self.products.depths]):
            source_plane, has_plane = layer.source(b, 0, layer.cell(b, 0, plane) + depth * layer.windows[0].dilation)
            rows = [layer.source(b, 1, layer.cell(b, 1, top) + cell) for cell in cells]
            columns = [layer.source(b, 2, layer.cell(b, 2, left + tile * self.side) + cell) for cell in cells]
            square = [
                [
                    b.select(has_plane & has_row & has_column, x.moved([0, source_plane, row, column]).start, zeros)
                    for column, has_column in columns
                ]
                for row, has_row in rows
            ]
            self._transform_tile(b, square, run.first + tile, depth, 0, channels)

    def _transform_tile(
        self, b: KernelBuilder, square: list[list[Value]], tile: Value, depth: Value, start: Index, channels: int
    ) -> None:
        """`square` has the addresses of the tile's inputs, which are channels `start` and up of the slab."""
        dtype, (tile_stride, point_stride) = self.layer.dtype, self.products.input_strides
        target = b.scratch("inputs") + (tile * tile_stride + depth * self.products.plane_bytes)
        for channel, count in b.pieces(channels, self.layer.lanes):
            offset, place = b.index(channel * dtype.size), target + (start + channel) * dtype.accumulator.size
            values = [[floats.load(b, dtype, address + offset, count) for address in row] for row in square]
            for y, x, value in transforms.inputs(b, self.side, values):
                b.store(value, place + (y * (self.side + 2) + x) * point_stride)

    def _lookahead(self, b: KernelBuilder, first: Value, end: Value, block: Value) -> Lookahead:
        """The weights a little further on, or this block's share of the next batch's inputs and this one's outputs."""
        layer, blocking, pixels = self.layer, self.blocking, (end - first) * self.side**2
        distance = max(self.products.panel_bytes, 4096)
        weights = Stream(
            b.array(ARRAYS.index("w")) + (block * self.products.block_bytes + distance), self.products.block_bytes
        )
        streams = []
        for name, tile in (("x", end), ("out", first)):
            image, plane, row, column = unravel(tile, self._tile_counts(b))
            tensor = layer.tensor(b, name).moved([image, plane, row * self.side + (name == "x")])
            start = tensor.start + column * self.side**2 * b.argument(f"ahead.{name}")
            streams.append(image_stream(b, name, start, pixels, block, blocking.blocks))
        turns = tile_count(end - first, blocking.rows) * self.products.turns
        return lookahead(b, weights, (streams[0], streams[1]), turns)

    def _transform_outputs(self, b: KernelBuilder, run: _Run, first_channel: Value, outputs: int) -> None:
        layer, side, (tile_stride, point_stride) = self.layer, self.side, self.products.product_strides
        type, (_, _, rows, columns) = floats.sum_type(b, layer.dtype), run.box.size
        destination = Destination.of(b, layer, run.box, first_channel, self.blocking.width)
        with destination.open(b, outputs), b.loop(run.tiles) as tile:
            # An output beyond the image lands on the tile's last one inside it, which is stored after it.
            places = {
                (y, x): destination.place(
                    [0, 0, b.at_most(b.index(y), rows - 1), b.at_most(tile * side + x, columns - 1)]
                )
                for y in range(side)
                for x in range(side)
            }
            for channel, count in b.pieces(outputs, layer.lanes):
                start = b.scratch("products") + (
                    (run.first + tile) * tile_stride + channel * layer.dtype.accumulator.size
                )
                loaded = [b.load(type, start + point * point_stride) for point in range(self.products.points)]
                square = [loaded[y : y + side + 2] for y in range(0, self.products.points, side + 2)]
                bias = layer.load_bias(b, first_channel + channel, count)
                results = reversed(list(transforms.outputs(b, side, square)))
                destination.write(
                    b, [destination.cell(value + bias, places[y, x], channel, count) for y, x, value in results]
                )

    # Planning

    @property
    def variant(self) -> str:
        return f"F{self.side} {'on the fly' if self.products.on_the_fly else self.blocking.name}"

    def packing(self, w: ArraySpec) -> Packing:
        return self.products.packing(w)

    def _batches(self, problem: ConvProblem, threads: int) -> int:
        """A batch should stay in the cache, but the smaller it is, the more often the weights are read."""
        blocking, tiles = self.blocking, max(_tiles(problem, self.side), 1)
        held = self.products.input_strides[0] + self.products.product_strides[0]
        most = max(self.layer.target.cache_bytes * 3 // 5 // held, 3 * blocking.rows)
        batches = ceil_div(tiles, min(most, 8 * blocking.rows))
        if threads > 1:
            wanted = max(batches, ceil_div(threads, blocking.blocks))
            if tiles // round_up(wanted, threads) >= 2 * blocking.rows:  # then no two threads transform the same inputs
                wanted = round_up(wanted, threads)
            batches = min(wanted, tiles)
        return batches

    def work(self, problem: ConvProblem, threads: int) -> Work:
        layer, blocking = self.layer, self.blocking
        tiles, batches = _tiles(problem, self.side), self._batches(problem, threads)
        batch = max(ceil_div(tiles, batches), 1)
        run = 1, 1, self.side, self.side * min(batch, ceil_div(output_sizes(problem)[3], self.side))
        scratch = destination_scratch(layer, math.prod(run), blocking.width) | {
            "zeros": blocking.slab_inputs * layer.dtype.size,
            "inputs": batch * self.products.input_strides[0] + layer.target.vector_bytes,
            "products": (batch + blocking.rows) * self.products.product_strides[0],
            "staged": self.staging.nbytes(run) if self.staging else 0,
        }
        ahead = lookahead_arguments(problem, layer, blocking.blocks * self.products.block_bytes, batch * self.side**2)
        return Work(self, batches * blocking.blocks, {"tiles": tiles, "batches": batches} | ahead, scratch)

    def cycles(self, problem: ConvProblem) -> float:
        layer, blocking, batches = self.layer, self.blocking, self._batches(problem, 1)
        batch = ceil_div(_tiles(problem, self.side), batches)
        vectors = (
            self.products.depths * blocking.slabs * ceil_div(blocking.slab_inputs, layer.lanes)
            + blocking.blocks * blocking.vectors
        )
        transforming = batch * self.products.points * (4 * vectors + 2 * blocking.blocks)
        writing = problem.out.nbytes / 24  # which, unlike in the direct kernel, no multiplying hides
        return batches * (self.products.cycles(batch) + transforming) + writing


def _tiles(problem: ConvProblem, side: int) -> int:
    images, depth, rows, columns = output_sizes(problem)
    return images * depth * ceil_div(rows, side) * ceil_div(columns, side)


def why_not(problem: ConvProblem, settings: Settings) -> str | None:
    plane = problem.volume[1:]
    for name, wanted in (("window", 3), ("stride", 1), ("dilation", 1)):
        if any(getattr(axis, name) != wanted for axis in plane) or len(problem.axes) < 2:
            given = tuple(getattr(axis, name) for axis in problem.axes)
            return f"needs a {name} of {wanted} on each of the last two spatial axes, got {given}"
    return None


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer, kernels = Layer.of(problem), []
    for blocking, side in itertools.product(blockings(layer, transformed=True), (2, 4)):
        few_tiles = _tiles(problem, side) <= 4 < blocking.rows
        kernels.append(Winograd(Products(layer, blocking._replace(rows=4) if few_tiles else blocking, side)))
    # This takes 24 sums, and multiply-adds that broadcast their own input.
    if layer.target.vector_bytes == 64 and layer.group_outputs >= layer.lanes:
        shape = layer.lanes, layer.groups, layer.group_inputs, layer.group_outputs
        blocking = Blocking(BroadcastTile(layer.dtype.accumulator), 1, 4, *shape)
        kernels.append(Winograd(Products(layer, blocking, 4, on_the_fly=True)))
    return offers(problem, settings, kernels)
