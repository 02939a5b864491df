"""Winograd's F(4x4, 3x3) and F(2x2, 3x3): 36 multiplications for 16 outputs instead of 144, or 16 for 4 instead of 36.

A task is a batch of tiles by a block of output channels. The batch's inputs are transformed once and stay in the core's
own cache; each point of the tile is then one matrix product over the channels; and the products are transformed back
into the epilogue. The multipliers bound the speed, or in small images the reading of the transformed weights.
Taps in depth join the sum over channels, so 3-D layers gain as much.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.gemm_tile import NextPanel, row_tiles
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu import winograd_transforms as transforms
from dnnkit.ops.conv.cpu.binding import offer
from dnnkit.ops.conv.cpu.blocking import Blocking, blockings
from dnnkit.ops.conv.cpu.boxes import Box, unravel
from dnnkit.ops.conv.cpu.destination import Destination, destination_scratch
from dnnkit.ops.conv.cpu.layer import ARRAYS, DIMENSIONS, Layer, output_sizes
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.conv.cpu.knobs import K

_SEGMENT = 256  # the most terms that are summed in one run: the transforms magnify its rounding error
_STAGED_VECTORS = 4  # of channels at a time, where the layout is not channels-last


class _Run(NamedTuple):
    """Tiles side by side in the image."""

    box: Box
    first: Value  # within the batch
    count: Value


class Winograd(NamedTuple):
    layer: Layer
    blocking: Blocking
    side: int  # of an output tile

    @property
    def points(self) -> int:
        return (self.side + 2) ** 2

    @property
    def depths(self) -> int:
        return self.layer.windows[0].taps

    @property
    def plane_bytes(self) -> int:
        """Of a transformed tile, at one point and one tap in depth."""
        return round_up(self.blocking.slab_inputs, self.layer.lanes) * self.layer.dtype.accumulator.size

    @property
    def product_bytes(self) -> int:
        """Of one tile at one point."""
        return self.blocking.vectors * self.layer.target.vector_bytes

    @property
    def staging(self) -> Staging | None:
        if self.layer.x.interleaved:
            return None
        channels = min(_STAGED_VECTORS * self.layer.lanes, self.blocking.slab_inputs)
        return Staging(self.layer, self.layer.dtype, channels, (True, False, False))

    # Transformed inputs are [tile][point][tap in depth][channel], and products [tile][point][channel]. Both have an odd
    # number of cache lines to a point and to a tile, which spreads them over the cache's sets.

    @property
    def input_strides(self) -> tuple[int, int]:
        point = _odd_lines(self.depths * self.plane_bytes)
        return _odd_lines(self.points * point), point

    @property
    def product_strides(self) -> tuple[int, int]:
        return _odd_lines(self.points * self.product_bytes), self.product_bytes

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
                self._multiply(b, block, end - first, len(blocking.lane_counts(outputs)))
                for run in self._runs(b, first, end):
                    self._transform_outputs(b, run, blocking.first_output(block), outputs)
        return b.module

    def _runs(self, b: KernelBuilder, first: Value, end: Value) -> Iterator[_Run]:
        images, depth, rows, columns = (b.argument(f"outputs.{name}") for name in DIMENSIONS)
        down, across = ((size + (self.side - 1)) // self.side for size in (rows, columns))
        tile = b.variable(first)
        with b.repeat() as leave_if:
            leave_if(tile.get() >= end)
            image, plane, row, column = unravel(tile.get(), [images, depth, down, across])
            count, top, left = b.at_most(across - column, end - tile.get()), row * self.side, column * self.side
            size = 1, 1, b.at_most(rows - top, self.side), b.at_most(columns - left, count * self.side)
            yield _Run(Box((image, plane, top, left), size), tile.get() - first, count)
            tile.set(tile.get() + count)

    def _transform_inputs(self, b: KernelBuilder, run: _Run, first_channel: Value, channels: int) -> None:
        layer, staging, cells = self.layer, self.staging, range(self.side + 2)
        if staging:
            box = run.box._replace(size=(1, 1, self.side, run.count * self.side))
            pixels, (depth_stride, row_stride, column_stride) = staging.inputs(b, box)
            for start, count in b.pieces(channels, staging.channels):
                staging.stage(b, box, first_channel + start, count)
                for tile, depth in b.nest([run.count, self.depths]):
                    corner = pixels.moved([0, 0, 0, tile * self.side]).start + depth * depth_stride
                    square = [[corner + (y * row_stride + x * column_stride) for x in cells] for y in cells]
                    self._transform_tile(b, square, run.first + tile, depth, start, count)
            return

        image, plane, top, left = run.box.first
        x, zeros = layer.tensor(b, "x").moved([image], first_channel), b.scratch("zeros")
        for tile, depth in b.nest([run.count, self.depths]):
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
        dtype, (tile_stride, point_stride) = self.layer.dtype, self.input_strides
        target = b.scratch("inputs") + (tile * tile_stride + depth * self.plane_bytes)
        for channel, count in b.pieces(channels, self.layer.lanes):
            offset, place = b.index(channel * dtype.size), target + (start + channel) * dtype.accumulator.size
            values = [[floats.load(b, dtype, address + offset, count) for address in row] for row in square]
            for y, x, value in transforms.inputs(b, self.side, values):
                b.store(value, place + (y * (self.side + 2) + x) * point_stride)

    def _multiply(self, b: KernelBuilder, block: Value, tiles: Value, vectors: int) -> None:
        layer, blocking, tile = self.layer, self.blocking, self.blocking.tile
        (tile_stride, point_stride), (product_tile_stride, product_point_stride) = self.input_strides, self.product_strides
        type, size = floats.sum_type(b, layer.dtype), tile.operand.size
        segment = layer.group_inputs if layer.group_inputs <= _SEGMENT else even_share(layer.group_inputs, _SEGMENT)
        segments, input_bytes = ceil_div(layer.group_inputs, segment), blocking.input_bytes
        inputs = b.scratch("inputs") + blocking.input_in_slab(block) * size

        for point, depth, part in b.nest([self.points, self.depths, segments]):
            first_input = part * segment
            count = b.at_most(layer.group_inputs - first_input, segment) if layer.group_inputs % segment else segment
            before = ((block * self.points + point) * self.depths + depth) * layer.group_inputs + first_input
            panel = b.array(ARRAYS.index("w")) + before * input_bytes
            ahead = NextPanel(b, panel + max(segment * input_bytes, K("wahead", 0)), tile.step_inputs * input_bytes, tiles, blocking.rows)
            start = inputs + (point * point_stride + depth * self.plane_bytes + first_input * size)
            for first, rows in row_tiles(b, tiles, blocking.rows):
                # A register tile that reaches past the batch repeats its last row, into room that is never read.
                sources = [start + b.at_most(first + row, tiles - 1) * tile_stride for row in range(rows)]
                sums = [tile.start(b, [b.constant(type, -0.0)] * vectors) for _ in range(rows)]
                with b.loop(count, tile.step_inputs) as input:
                    offset = input * size
                    tile.step(b, sums, [source + offset for source in sources], panel + input * input_bytes, vectors)
                    if K("pfw", 1): ahead.fetch()
                products = b.scratch("products") + (first * product_tile_stride + point * product_point_stride)
                results = [
                    (b.variable(value), products + (row * product_tile_stride + v * layer.target.vector_bytes))
                    for row in range(rows)
                    for v, value in enumerate(tile.finish(b, sums[row]))
                ]
                if self.depths * segments > 1:
                    with b.when(depth + part > 0):
                        for total, address in results:
                            total.set(total.get() + b.load(type, address))
                for total, address in results:
                    b.store(total.get(), address)

    def _transform_outputs(self, b: KernelBuilder, run: _Run, first_channel: Value, outputs: int) -> None:
        layer, side, (tile_stride, point_stride) = self.layer, self.side, self.product_strides
        type, (_, _, rows, columns) = floats.sum_type(b, layer.dtype), run.box.size
        destination = Destination.of(b, layer, run.box, first_channel, self.blocking.width)
        with destination.open(b, outputs), b.loop(run.count) as tile:
            # An output beyond the image lands on the tile's last one inside it, which is stored after it.
            places = {
                (y, x): destination.place([0, 0, b.at_most(b.index(y), rows - 1), b.at_most(tile * side + x, columns - 1)])
                for y in range(side)
                for x in range(side)
            }
            for channel, count in b.pieces(outputs, layer.lanes):
                start = b.scratch("products") + ((run.first + tile) * tile_stride + channel * layer.dtype.accumulator.size)
                loaded = [b.load(type, start + point * point_stride) for point in range(self.points)]
                square = [loaded[y : y + side + 2] for y in range(0, self.points, side + 2)]
                bias = layer.load_bias(b, first_channel + channel, count)
                results = reversed(list(transforms.outputs(b, side, square)))
                destination.write(b, [destination.cell(value + bias, places[y, x], channel, count) for y, x, value in results])

    # Planning

    def tiles(self, problem: ConvProblem) -> int:
        images, depth, rows, columns = output_sizes(problem)
        return images * depth * ceil_div(rows, self.side) * ceil_div(columns, self.side)

    def batches(self, problem: ConvProblem, threads: int) -> int:
        """A batch should stay in the cache, but the smaller it is, the more often the weights are read."""
        blocking, tiles = self.blocking, max(self.tiles(problem), 1)
        held = self.input_strides[0] + self.product_strides[0]
        most = K("batch", max(int(self.layer.target.cache_bytes * K("wbudget", 0.6)) // held, 3 * blocking.rows))
        most = min(most, K("wmost", 8 * blocking.rows))
        batches = ceil_div(tiles, most)
        if threads > 1:
            wanted = max(batches, ceil_div(threads, blocking.blocks))
            if tiles // round_up(wanted, threads) >= 2 * blocking.rows:  # then no two threads transform the same inputs
                wanted = round_up(wanted, threads)
            batches = min(wanted, tiles)
        return batches

    def work(self, problem: ConvProblem, threads: int) -> Work:
        layer, blocking, tiles, batches = self.layer, self.blocking, self.tiles(problem), self.batches(problem, threads)
        batch = max(ceil_div(tiles, batches), 1)
        run = 1, 1, self.side, self.side * min(batch, ceil_div(output_sizes(problem)[3], self.side))
        scratch = destination_scratch(layer, math.prod(run), blocking.width) | {
            "zeros": blocking.slab_inputs * layer.dtype.size,
            "inputs": batch * self.input_strides[0] + layer.target.vector_bytes,
            "products": (batch + blocking.rows) * self.product_strides[0],
            "staged": self.staging.nbytes(run) if self.staging else 0,
        }
        return Work(self, batches * blocking.blocks, {"tiles": tiles, "batches": batches}, scratch)

    def cycles(self, problem: ConvProblem, packing: Packing) -> float:
        layer, blocking, batches = self.layer, self.blocking, self.batches(problem, 1)
        batch = ceil_div(self.tiles(problem), batches)
        steps = self.points * self.depths * layer.group_inputs // blocking.tile.step_inputs
        multiplying = max(steps * costs.block_step(blocking, batch), costs.streaming(layer, packing.nbytes))
        vectors = self.depths * blocking.slabs * ceil_div(blocking.slab_inputs, layer.lanes) + blocking.blocks * blocking.vectors
        transforming = batch * self.points * (4 * vectors + 2 * blocking.blocks)
        return batches * (multiplying + transforming)


def _odd_lines(nbytes: int) -> int:
    return (ceil_div(nbytes, 64) | 1) * 64


def why_not(problem: ConvProblem, settings: Settings) -> str | None:
    plane = problem.volume[1:]
    for name, wanted in (("window", 3), ("stride", 1), ("dilation", 1)):
        if any(getattr(axis, name) != wanted for axis in plane) or len(problem.axes) < 2:
            given = tuple(getattr(axis, name) for axis in problem.axes)
            return f"needs a {name} of {wanted} on each of the last two spatial axes, got {given}"
    return None


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer, found = Layer.of(problem), []
    for blocking in blockings(layer, steps=1, dot=False):
        for side in (2, 4):
            kernel = Winograd(layer, blocking, side)
            if kernel.tiles(problem) <= 4 < blocking.rows:
                kernel = Winograd(layer, blocking._replace(rows=4), side)
            packing = Packing.of(problem.w, layer, blocking, layer.group_inputs, side)
            variant, cycles = f"F{side} {kernel.blocking.name}", kernel.cycles(problem, packing)
            found += offer(problem, settings, variant, cycles, lambda n, k=kernel: k.work(problem, n), packing)  # type: ignore[misc]
    return found
