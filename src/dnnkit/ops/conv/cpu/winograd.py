"""Winograd's algorithm: for 4x4 outputs of a 3x3 window, 36 multiplications instead of 144, and likewise for others.

A task is a batch of tiles by a block of output channels. The batch's inputs are transformed once and stay in the core's
own cache; each point of the tile is then one matrix product over the channels; and the products are transformed back
into the epilogue. The multipliers bound the speed, or in small images the reading of the transformed weights.
Taps in depth join the sum over channels, so 3-D layers gain as much.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, Lookahead, Stream, tile_count
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.backends.cpu.window import Window
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.binding import Weights, offers
from dnnkit.ops.conv.cpu.blocking import Blocking, blockings
from dnnkit.ops.conv.cpu.destination import destination_scratch
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer, output_sizes
from dnnkit.ops.conv.cpu.lookahead import image_stream, lookahead, lookahead_arguments
from dnnkit.ops.conv.cpu.mirrored import why_not_strided
from dnnkit.ops.conv.cpu.weight_reader import WeightReader
from dnnkit.ops.conv.cpu.winograd_choices import tiles_to_offer, why_not_tiles
from dnnkit.ops.conv.cpu.winograd_outputs import transform_outputs
from dnnkit.ops.conv.cpu.winograd_passes import in_passes
from dnnkit.ops.conv.cpu.winograd_products import Products
from dnnkit.ops.conv.cpu.winograd_scheme import Scheme, Tile
from dnnkit.ops.conv.cpu.winograd_tiles import Terms, Tiles, tiles_of
from dnnkit.ops.conv.problem import ConvProblem

_MOST_GROWTH = 16  # of rounding errors. Beyond it, a lone pixel under a lone tap comes close to the promised error.


class Winograd(NamedTuple):
    products: Products

    @property
    def layer(self) -> Layer:
        return self.products.layer

    @property
    def blocking(self) -> Blocking:
        return self.products.blocking

    @property
    def tile(self) -> Tile:
        return self.products.tile

    @property
    def tiles(self) -> Tiles:
        return Tiles(self.layer, self.tile)

    def generate(self) -> Module:
        b, layer, blocking = KernelBuilder(Module(self.layer.target)), self.layer, self.blocking
        self.tiles.prepare(b, blocking.slab_inputs)
        terms = Terms(b.scratch("inputs"), *self.products.input_strides, self.products.plane_bytes)
        with b.tasks() as task:
            batch, block = task // blocking.blocks, task % blocking.blocks
            first, end = tiles_of(b, batch)
            slab = block // blocking.slab_blocks
            with b.when_changed("inputs", batch * blocking.slabs + slab):
                self.products.clear_overhang(b, terms.start, end - first)
                for run in self.tiles.runs(b, first, end):
                    for channels in b.piece_length(slab, layer.groups * layer.group_inputs, blocking.slab_inputs):
                        self.tiles.transform_inputs(b, run, slab * blocking.slab_inputs, channels, terms)
            for outputs in blocking.outputs(b, block):
                ahead = self._lookahead(b, first, end, block)
                self.products.emit(b, block, end - first, len(blocking.lane_counts(outputs)), ahead)
                for run in self.tiles.runs(b, first, end):
                    transform_outputs(b, self.products, b.scratch("products"), run, block, outputs)
        return b.module

    def _lookahead(self, b: KernelBuilder, first: Value, end: Value, block: Value) -> Lookahead:
        """The weights a little further on, or this block's share of the next batch's inputs and this one's outputs."""
        layer, blocking, products, (rows, _) = self.layer, self.blocking, self.products, self.tile
        weights = b.array(ARRAYS.index("w")) + (block * products.block_bytes + products.lead_bytes)
        streams = []
        for name, tile in (("x", end), ("out", first)):
            (image, plane, row, column), _ = self.tiles.corner(b, tile)
            if name == "x":  # the rows that no earlier tile has read
                plane, row = layer.cell(b, 0, plane) + layer.windows[0].extent - 1, layer.cell(b, 1, row)
                row += max(rows.window.extent - rows.window.stride, 0)
            start = layer.tensor(b, name).moved([image, plane, row]).start
            start += column * rows.outputs * b.argument(f"ahead.{name}")
            streams.append(image_stream(b, name, start, (end - first) * self.tile.pixels, block, blocking.blocks))
        turns = tile_count(end - first, blocking.rows) * products.turns
        return lookahead(b, Stream(weights, products.block_bytes), (streams[0], streams[1]), turns)

    # Planning

    @property
    def variant(self) -> str:
        how = self.products.transforming
        return " ".join([self.tile.name, *[self.blocking.name] * (how != "on the fly"), *[how] * (how != "ahead")])

    def packing(self, w: ArraySpec) -> Weights | None:
        return self.products.packing(w)

    def _tile_count(self, problem: ConvProblem) -> int:
        return self.tile.tiles_in(output_sizes(problem))

    def _batches(self, problem: ConvProblem, threads: int) -> int:
        """A batch should stay in the cache, but the smaller it is, the more often the weights are read."""
        blocking, tiles = self.blocking, max(self._tile_count(problem), 1)
        held, cache = self.products.input_strides[0] + self.products.product_strides[0], self.layer.target.cache_bytes
        most = min(max(cache * 3 // 5 // held, 3 * blocking.rows), 8 * blocking.rows)
        if self.products.transforming == "in cache":
            most = 16 * blocking.rows
        elif self.products.nbytes <= cache:
            most = min(most, 4 * blocking.rows)
        elif self.products.nbytes > 8 * cache:
            most = max(most, 6 * blocking.rows)
        batches = ceil_div(tiles, most)
        if threads > 1:
            wanted = max(batches, ceil_div(threads, blocking.blocks))
            if tiles // round_up(wanted, threads) >= 2 * blocking.rows:  # then no two threads transform the same inputs
                wanted = round_up(wanted, threads)
            batches = min(wanted, tiles)
        return batches

    def work(self, problem: ConvProblem, threads: int) -> Work:
        return self._in_passes(problem, threads) or self._in_batches(problem, threads)

    def _in_passes(self, problem: ConvProblem, threads: int) -> Work | None:
        """They pay where the weights outweigh all that passes between cores. They must fit the batches' workspace."""
        products, is_large = self.products, self.products.nbytes > 4 * self.layer.target.cache_bytes
        if threads == 1 or not is_large or self.layer.groups > 1 or products.transforming != "ahead":
            return None
        work = in_passes(products, problem, threads)
        room = threads * (self._in_batches(problem, 1).scratch_bytes - work.scratch_bytes)
        return work if work.shared_bytes <= min(products.nbytes, room) else None

    def _in_batches(self, problem: ConvProblem, threads: int) -> Work:
        layer, blocking = self.layer, self.blocking
        tiles, batches = self._tile_count(problem), self._batches(problem, threads)
        batch = max(ceil_div(tiles, batches), 1)
        run = self.tiles.longest_run(problem, batch)
        scratch = destination_scratch(layer, math.prod(run), blocking.width) | self.products.scratch(batch)
        scratch |= self.tiles.scratch(run, blocking.slab_inputs)
        ahead = lookahead_arguments(problem, layer, self.products.nbytes, batch * self.tile.pixels)
        return Work(self, batches * blocking.blocks, {"tiles": tiles, "batches": batches} | ahead, scratch)

    def cycles(self, problem: ConvProblem) -> float:
        blocking, tiles, (rows, columns) = self.blocking, self._tile_count(problem), self.tile
        batch = max(ceil_div(tiles, self._batches(problem, 1)), 1)
        back = self.tile.points * (rows.outputs > 1) + rows.outputs * columns.points
        transforming = blocking.slabs * self.tiles.cycles(blocking.slab_inputs)
        if blocking.slabs > 1 and columns.window.stride > 1:
            # A slab is a short piece of each pixel, and strided tiles share few pixels, so each one waits for its own.
            transforming += 8 * self.tile.terms * blocking.slabs * ceil_div(blocking.slab_inputs, self.layer.lanes)
        transforming += blocking.blocks * back * (2 * blocking.vectors + 1)
        # Unlike in the direct kernel, no multiplying hides this.
        writing = problem.out.nbytes / (10 if costs.exceeds_caches(problem) else 24)
        footprint = costs.footprint(problem, self.layer, self.products.nbytes)
        return tiles * (self.products.cycles(batch) / batch + transforming) + writing + footprint


def why_not(problem: ConvProblem, settings: Settings) -> str | None:
    return why_not_strided(problem) or why_not_tiles(problem)


def _kernels(problem: ConvProblem, products: Products) -> list[Winograd]:
    """A register tile is made shorter where it would reach past the few tiles that there are."""
    tiles, rows = products.tile.tiles_in(output_sizes(problem)), products.blocking.rows
    heights = [4] if tiles <= 4 < rows else [rows]
    if 4 < tiles < ceil_div(tiles, rows) * (rows - 1) and products.cycles(tiles) / tiles > costs.WORTH_A_KERNEL / 2:
        heights.append(even_share(tiles, rows))
    return [
        Winograd(replace(products, blocking=products.blocking._replace(rows=height), transforming=transforming))
        for height in heights
        for transforming in ("ahead", "in cache")
        if transforming == "ahead" or not problem.w.packed
    ]


def _cycles_with_packing(problem: ConvProblem, kernel: Winograd) -> float:
    weights = None if problem.w.packed else kernel.packing(problem.w)
    return kernel.cycles(problem) + (weights.cycles if weights else 0)


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer = Layer.of(problem)
    source, choices = WeightReader.of(problem.w, layer), list(blockings(layer, transformed=True))

    def kernels_of(blocking: Blocking, tile: Tile) -> list[Winograd]:
        return _kernels(problem, Products(layer, blocking, tile, source))

    def cycles(tile: Tile) -> float:
        return min(_cycles_with_packing(problem, kernel) for kernel in kernels_of(choices[-1], tile))

    pairs = itertools.product(choices, tiles_to_offer(problem, layer, _MOST_GROWTH, cycles))
    kernels = [kernel for pair in pairs for kernel in kernels_of(*pair)]
    # This takes 24 sums, and multiply-adds that broadcast their own input.
    if (
        layer.target.vector_bytes == 64
        and layer.group_outputs >= layer.lanes
        and set(layer.windows[1:]) == {Window(3, 1, 1)}
    ):
        shape = layer.lanes, layer.groups, layer.group_inputs, layer.group_outputs
        scheme = Scheme(layer.windows[2], 4)
        blocking = Blocking(BroadcastTile(layer.dtype.accumulator), 1, 4, *shape)
        kernels.append(Winograd(Products(layer, blocking, Tile(scheme, scheme), source, "on the fly")))
    return offers(problem, settings, kernels)
