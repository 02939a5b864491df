"""Winograd's algorithm in three passes, for many threads and few tiles.

With batches of their own, threads would each transform the same inputs, or each read all the weights. Here they share
the transformed inputs and the products, and a task of the middle pass is one point by one block. So each weight is
read once, which bounds the speed. The sums keep their order, and so the result keeps its bits.
"""

import math
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import Lookahead, Stream, tile_count
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.ops.conv.cpu.destination import destination_scratch
from dnnkit.ops.conv.cpu.layer import ARRAYS, output_sizes
from dnnkit.ops.conv.cpu.winograd_outputs import transform_outputs
from dnnkit.ops.conv.cpu.winograd_products import Batch, Products
from dnnkit.ops.conv.cpu.winograd_tiles import Terms, Tiles, tiles_of
from dnnkit.ops.conv.problem import ConvProblem

_SLAB_CHANNELS = 64  # of the inputs, in one task of the first pass


def in_passes(products: Products, problem: ConvProblem, threads: int) -> Work:
    """For one group, and weights that are transformed ahead."""
    layer, blocking, tiles = products.layer, products.blocking, Tiles(products.layer, products.tile)
    count, slabs = products.tile.tiles_in(output_sizes(problem)), _slabs(products)
    batches = min(ceil_div(2 * threads, min(slabs, blocking.blocks)), count)
    held = products.scratch(count)
    input_bytes, block_bytes = round_up(held["inputs"], CACHE_LINE), held["products"]
    run = tiles.longest_run(problem, ceil_div(count, batches))
    scratch = destination_scratch(layer, math.prod(run), blocking.width) | tiles.scratch(run, _SLAB_CHANNELS)
    arguments = {"tiles": count, "batches": batches, "products": input_bytes, "products.block": block_bytes}

    first = Work(_Inputs(products), batches * slabs, {}, {})
    middle = Work(_Points(products), products.tile.points * blocking.blocks, {}, {}, before=first)
    shared_bytes = input_bytes + blocking.blocks * block_bytes
    return Work(_Outputs(products), batches * blocking.blocks, arguments, scratch, shared_bytes, before=middle)


class _Inputs(NamedTuple):
    products: Products

    def generate(self) -> Module:
        products, layer, slabs = self.products, self.products.layer, _slabs(self.products)
        b, tiles = KernelBuilder(Module(layer.target)), Tiles(layer, products.tile)
        tiles.prepare(b, _SLAB_CHANNELS)
        with b.tasks() as task:
            with b.when(task.equals(0)):
                products.clear_overhang(b, b.shared(), b.argument("tiles"))
            (first, end), slab = tiles_of(b, task // slabs), task % slabs
            start = first * products.input_strides[0] + slab * (_SLAB_CHANNELS * layer.dtype.accumulator.size)
            terms = Terms(b.shared() + start, *products.input_strides, products.plane_bytes)
            for run in tiles.runs(b, first, end):
                for channels in b.piece_length(slab, layer.group_inputs, _SLAB_CHANNELS):
                    tiles.transform_inputs(b, run, slab * _SLAB_CHANNELS, channels, terms)
        return b.module


class _Points(NamedTuple):
    """A thread's next task is most often the next block at the same point, which finds its inputs in the cache."""

    products: Products

    def generate(self) -> Module:
        products, blocking, packed = self.products, self.products.blocking, self.products.weights
        b, columns = KernelBuilder(Module(products.layer.target)), products.tile.columns
        tiles, panels = b.argument("tiles"), products.depths if products.sums_whole_points else 1
        turns = tile_count(tiles, blocking.rows) * (panels * products.segment // blocking.turn_inputs)
        to_next_point = columns.phases * products.depths * packed.panel_bytes - packed.nbytes
        with b.tasks() as task, b.loop(packed.segments) as part:
            number, block = task // blocking.blocks, task % blocking.blocks
            segment = block * packed.segments + part
            is_last = segment.equals(blocking.blocks * packed.segments - 1)
            lead = b.select(is_last, b.index(to_next_point), 0) + packed.segment_bytes

            def lookahead_from(panel: Value) -> Lookahead:
                stream = Stream(panel + lead, panels * packed.panel_bytes)
                return Lookahead(b, (stream, stream._replace(start=stream.start + CACHE_LINE)), turns)

            inputs = b.shared() + part * (products.segment * products.layer.dtype.accumulator.size)
            weights = b.array(ARRAYS.index("w")) + segment * packed.segment_bytes
            batch, point = Batch(inputs, _sums_of(b, block), tiles), (number // columns.points, number % columns.points)
            for outputs in blocking.outputs(b, block):
                products.at_point(b, batch, weights, part, point, len(blocking.lane_counts(outputs)), lookahead_from)
        return b.module


class _Outputs(NamedTuple):
    products: Products

    def generate(self) -> Module:
        products, blocking = self.products, self.products.blocking
        b = KernelBuilder(Module(products.layer.target))
        with b.tasks() as task:
            (first, end), block = tiles_of(b, task // blocking.blocks), task % blocking.blocks
            sums = _sums_of(b, block) + first * products.product_strides[0]
            for outputs in blocking.outputs(b, block):
                for run in Tiles(products.layer, products.tile).runs(b, first, end):
                    transform_outputs(b, products, sums, run, block, outputs)
        return b.module


def _slabs(products: Products) -> int:
    return ceil_div(products.layer.group_inputs, _SLAB_CHANNELS)


def _sums_of(b: KernelBuilder, block: Value) -> Value:
    return b.shared() + (b.argument("products") + block * b.argument("products.block"))
