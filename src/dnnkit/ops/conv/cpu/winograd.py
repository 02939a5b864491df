"""Winograd's F(4x4, 3x3) and F(2x2, 3x3): 36 multiplications for 16 outputs instead of 144, or 16 for 4 instead of 36.

A task is a batch of tiles by a block of output channels. The batch's inputs are transformed once and stay in the core's
own cache; each point of the tile is then one matrix product over the channels; and the products are transformed back
into the epilogue. The multipliers bound the speed, or in small images the reading of the transformed weights.
Taps in depth join the sum over channels, so 3-D layers gain as much.
A window of one row takes F(4, 3) or F(2, 3).
"""

import itertools
import math
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, Lookahead, Stream, tile_count
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu import winograd_transforms as transforms
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.blocking import Blocking, blockings
from dnnkit.ops.conv.cpu.boxes import unravel
from dnnkit.ops.conv.cpu.destination import Destination, destination_scratch
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer, output_sizes
from dnnkit.ops.conv.cpu.lookahead import image_stream, lookahead, lookahead_arguments
from dnnkit.ops.conv.cpu.mirrored import why_not_strided
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.cpu.winograd_products import Products
from dnnkit.ops.conv.cpu.winograd_tiles import Points, Run, Tiles, why_not_tiles
from dnnkit.ops.conv.problem import ConvProblem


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
    def tiles(self) -> Tiles:
        return Tiles(self.layer, self.products.tile)

    def generate(self) -> Module:
        b, layer, blocking = KernelBuilder(Module(self.layer.target)), self.layer, self.blocking
        fill_zeros(b, b.scratch("zeros"), layer.dtype, blocking.slab_inputs)
        points = Points(b.scratch("inputs"), *self.products.input_strides, self.products.plane_bytes)
        with b.tasks() as task:
            batch, block = task // blocking.blocks, task % blocking.blocks
            first, end = (n * b.argument("tiles") // b.argument("batches") for n in (batch, batch + 1))
            slab = block // blocking.slab_blocks
            with b.when_changed(batch * blocking.slabs + slab):
                for run in self.tiles.runs(b, first, end):
                    for channels in b.piece_length(slab, layer.groups * layer.group_inputs, blocking.slab_inputs):
                        self.tiles.transform_inputs(b, run, slab * blocking.slab_inputs, channels, points)
            for outputs in blocking.outputs(b, block):
                ahead = self._lookahead(b, first, end, block)
                self.products.emit(b, block, end - first, len(blocking.lane_counts(outputs)), ahead)
                for run in self.tiles.runs(b, first, end):
                    self._transform_outputs(b, run, blocking.first_output(block), outputs)
        return b.module

    def _lookahead(self, b: KernelBuilder, first: Value, end: Value, block: Value) -> Lookahead:
        """The weights a little further on, or this block's share of the next batch's inputs and this one's outputs."""
        layer, blocking, pixels = self.layer, self.blocking, (end - first) * math.prod(self.products.tile)
        distance = max(self.products.panel_bytes, 4096)
        weights = Stream(
            b.array(ARRAYS.index("w")) + (block * self.products.block_bytes + distance), self.products.block_bytes
        )
        streams = []
        for name, tile in (("x", end), ("out", first)):
            image, plane, row, column = unravel(tile, self.tiles.counts(b))
            tensor = layer.tensor(b, name).moved([image, plane, row * self.products.tile.height + (name == "x")])
            start = tensor.start + column * math.prod(self.products.tile) * b.argument(f"ahead.{name}")
            streams.append(image_stream(b, name, start, pixels, block, blocking.blocks))
        turns = tile_count(end - first, blocking.rows) * self.products.turns
        return lookahead(b, weights, (streams[0], streams[1]), turns)

    def _transform_outputs(self, b: KernelBuilder, run: Run, first_channel: Value, outputs: int) -> None:
        layer, side, (tile_stride, point_stride) = self.layer, self.side, self.products.product_strides
        type, (_, _, rows, columns) = floats.sum_type(b, layer.dtype), run.box.size
        destination = Destination.of(b, layer, run.box, first_channel, self.blocking.width)
        with destination.open(b, outputs), b.loop(run.tiles) as tile:
            # An output beyond the image lands on the tile's last one inside it, which is stored after it.
            places = {
                (y, x): destination.place(
                    [0, 0, b.at_most(b.index(y), rows - 1), b.at_most(tile * side + x, columns - 1)]
                )
                for y in range(self.products.tile.height)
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

    def _tile_count(self, problem: ConvProblem) -> int:
        return self.products.tile.tiles_in(output_sizes(problem))

    def _batches(self, problem: ConvProblem, threads: int) -> int:
        """A batch should stay in the cache, but the smaller it is, the more often the weights are read."""
        blocking, tiles = self.blocking, max(self._tile_count(problem), 1)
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
        tiles, batches = self._tile_count(problem), self._batches(problem, threads)
        batch = max(ceil_div(tiles, batches), 1)
        run = self.tiles.longest_run(problem, batch)
        scratch = destination_scratch(layer, math.prod(run), blocking.width) | {
            "zeros": blocking.slab_inputs * layer.dtype.size,
            "inputs": batch * self.products.input_strides[0] + layer.target.vector_bytes,
            "products": (batch + blocking.rows) * self.products.product_strides[0],
            "staged": self.tiles.staged_bytes(run, blocking.slab_inputs),
        }
        pixels = batch * math.prod(self.products.tile)
        ahead = lookahead_arguments(problem, layer, blocking.blocks * self.products.block_bytes, pixels)
        return Work(self, batches * blocking.blocks, {"tiles": tiles, "batches": batches} | ahead, scratch)

    def cycles(self, problem: ConvProblem) -> float:
        layer, blocking, batches = self.layer, self.blocking, self._batches(problem, 1)
        batch = ceil_div(self._tile_count(problem), batches)
        inputs = self.products.depths * blocking.slabs * ceil_div(blocking.slab_inputs, layer.lanes)
        transforming = batch * self.products.points * (6 * inputs + blocking.blocks * (3 * blocking.vectors + 2))
        # Unlike in the direct kernel, no multiplying hides this.
        writing = problem.out.nbytes / (10 if costs.exceeds_caches(problem) else 24)
        return batches * (self.products.cycles(batch) + transforming) + writing


def why_not(problem: ConvProblem, settings: Settings) -> str | None:
    return why_not_strided(problem) or why_not_tiles(problem)


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer, kernels = Layer.of(problem), []
    for blocking, side in itertools.product(blockings(layer, transformed=True), (2, 4)):
        few_tiles = transforms.Tile.of(side, layer.window).tiles_in(output_sizes(problem)) <= 4 < blocking.rows
        kernels.append(Winograd(Products(layer, blocking._replace(rows=4) if few_tiles else blocking, side)))
    # This takes 24 sums, and multiply-adds that broadcast their own input.
    if layer.target.vector_bytes == 64 and layer.group_outputs >= layer.lanes and layer.window[1] > 1:
        shape = layer.lanes, layer.groups, layer.group_inputs, layer.group_outputs
        blocking = Blocking(BroadcastTile(layer.dtype.accumulator), 1, 4, *shape)
        kernels.append(Winograd(Products(layer, blocking, 4, on_the_fly=True)))
    return offers(problem, settings, kernels)
