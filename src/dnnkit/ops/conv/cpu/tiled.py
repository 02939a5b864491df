"""The kernel of `direct` and `implicit_gemm`, which differ in how they stage their inputs.

A task is a box of pixels by a block of output channels. The box's inputs and the block's weights stay in the core's
own cache while register tiles pass over them, so the multipliers bound the speed. A long sum is cut into segments:
that keeps its weights in the cache, and its rounding error small.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import Lookahead, Stream, row_tiles, tile_count, with_earlier
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.blocking import Blocking, blockings
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.destination import Destination, destination_scratch
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer, output_sizes
from dnnkit.ops.conv.cpu.lookahead import image_stream, lookahead, lookahead_arguments
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.cpu.pixel_table import MOST_PIXELS, PixelTable
from dnnkit.ops.conv.cpu.staging import Inputs, Staging, in_place
from dnnkit.ops.conv.problem import ConvProblem


class _Loop(NamedTuple):
    trips: Index
    input_stride: Index
    weight_stride: int


class Tiled(NamedTuple):
    layer: Layer
    blocking: Blocking
    unfolded: tuple[bool, ...] | None  # None if the inputs are read in place

    @property
    def segment(self) -> int:
        """As many input channels as keep their weights within a quarter of the cache."""
        most = self.layer.target.cache_bytes // 4 // (self.layer.taps * self.blocking.input_bytes)
        return round_up(even_share(self.blocking.padded_inputs, most), self.blocking.turn_inputs)

    @property
    def segments(self) -> int:
        return ceil_div(self.layer.group_inputs, self.segment)

    @property
    def panel_bytes(self) -> int:
        """The weights of one block and segment."""
        return self.layer.taps * self.segment * self.blocking.input_bytes

    @property
    def staging(self) -> Staging | None:
        channels = max(self.blocking.slab_inputs, self.blocking.padded_inputs)
        return Staging(self.layer, self.blocking.tile.operand, channels, self.unfolded) if self.unfolded else None

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.layer.target))
        layer, blocking, staging = self.layer, self.blocking, self.staging
        table = PixelTable(b, blocking.rows)
        if staging and staging.channels > blocking.slab_inputs:
            staging.clear(b)
        with b.tasks() as task:
            number, block = task // blocking.blocks, task % blocking.blocks
            box, slab = Box.numbered(b, number), block // blocking.slab_blocks
            if staging:
                with b.when_changed(number * blocking.slabs + slab):
                    for channels in b.piece_length(slab, layer.groups * layer.group_inputs, blocking.slab_inputs):
                        staging.stage(b, box, slab * blocking.slab_inputs, channels)
            inputs = staging.inputs(b, box) if staging else in_place(b, layer, box, slab * blocking.slab_inputs)
            inputs = inputs._replace(pixels=inputs.pixels.moved(channel=blocking.input_in_slab(block)))
            destination = Destination.of(b, layer, box, blocking.first_output(block), blocking.width)
            with b.when_changed(number):
                table.fill(inputs.pixels, destination)
            for outputs in blocking.outputs(b, block):
                with destination.open(b, outputs):
                    self._block(b, table, inputs, destination, block, outputs)
        return b.module

    def _block(
        self, b: KernelBuilder, table: PixelTable, inputs: Inputs, destination: Destination, block: Value, outputs: int
    ) -> None:
        layer, blocking, tile = self.layer, self.blocking, self.blocking.tile
        counts = blocking.lane_counts(outputs)
        bias = [layer.load_bias(b, destination.first_channel + v * layer.lanes, n) for v, n in enumerate(counts)]
        with b.loop(self.segments) as segment:
            panel, is_last = block * self.segments + segment, segment.equals(self.segments - 1)
            weights = b.array(ARRAYS.index("w")) + panel * self.panel_bytes
            start = inputs.pixels.moved(channel=segment * self.segment).start
            initial = [b.select(segment.equals(0), value, 0) for value in bias]
            ahead = self._lookahead(b, destination.box, panel)

            for first, rows in row_tiles(b, b.index(destination.box.pixels), blocking.rows):
                with b.when(is_last):
                    destination.prefetch(b, table.places(first, rows), outputs)
                sources = [start + offset for offset in table.inputs(first, rows)]
                sums = [tile.start(b, initial) for _ in range(rows)]
                for addresses in _turns(b, self._loops(b, inputs, segment), sources, weights):
                    blocking.turn(b, sums, *addresses)
                    ahead.fetch()

                totals = [total for row in sums for total in tile.finish(b, row)]
                for whole in self._whole_sums(b, totals, first, segment):
                    cells = zip(whole, itertools.product(table.places(first, rows), enumerate(counts)))
                    destination.write(
                        b, [destination.cell(t, place, v * layer.lanes, n) for t, (place, (v, n)) in cells]
                    )

    def _whole_sums(self, b: KernelBuilder, totals: list[Value], first: Value, segment: Value) -> Iterator[list[Value]]:
        """The body runs after the last segment. Until then, the totals wait in scratch."""
        if self.segments == 1:
            yield totals
            return
        size = self.layer.target.vector_bytes
        start = b.scratch("partial") + first * (self.blocking.vectors * size)
        slots = [start + index * size for index in range(len(totals))]
        totals = with_earlier(b, totals, slots, segment > 0)
        for last in b.either(segment.equals(self.segments - 1)):
            if last:
                yield totals
            else:
                for total, slot in zip(totals, slots):
                    b.store(total, slot)

    def _loops(self, b: KernelBuilder, inputs: Inputs, segment: Value) -> list[_Loop]:
        """Over one segment of a sum, outermost first. Where taps follow on in memory, their loops merge."""
        turn, padded, input_bytes = self.blocking.turn_inputs, self.blocking.padded_inputs, self.blocking.input_bytes
        channels = b.at_most(padded - segment * self.segment, self.segment) if padded % self.segment else self.segment
        loops = [_Loop(channels // turn, turn * self.blocking.tile.operand.size, turn * input_bytes)]
        weight_stride = self.segment * input_bytes
        for window, stride in reversed(list(zip(self.layer.windows, inputs.tap_strides))):
            inner = loops[0]
            if inner.trips == 1:
                loops[0] = _Loop(window.taps, stride, weight_stride)
            elif isinstance(stride, int) and self.segments == 1 and stride == inner.trips * inner.input_stride:
                loops[0] = inner._replace(trips=inner.trips * window.taps)
            elif window.taps > 1:
                loops.insert(0, _Loop(window.taps, stride, weight_stride))
            weight_stride *= window.taps
        return loops

    def _lookahead(self, b: KernelBuilder, box: Box, panel: Value) -> Lookahead:
        """The next panel of weights, or this panel's share of the next box's inputs."""
        layer, blocking, pixels = self.layer, self.blocking, b.index(box.pixels)
        panels = blocking.blocks * self.segments
        weights = Stream(b.array(ARRAYS.index("w")) + (panel + 1) % panels * self.panel_bytes, self.panel_bytes)
        last_taps = [layer.cell(b, axis, box.first[1 + axis]) + (w.extent - 1) for axis, w in enumerate(layer.windows)]
        beyond = layer.tensor(b, "x").moved([box.first[0], *last_taps]).start + pixels * b.argument("ahead.x")
        first, second = (image_stream(b, "x", beyond, pixels, 2 * panel + half, 2 * panels) for half in (0, 1))
        turns = tile_count(pixels, blocking.rows) * (layer.taps * self.segment // blocking.turn_inputs)
        return lookahead(b, weights, (first, second), turns)

    # Planning

    @property
    def variant(self) -> str:
        return self.blocking.name

    @property
    def weight_bytes(self) -> int:
        return self.blocking.blocks * self.segments * self.panel_bytes

    def packing(self, w: ArraySpec) -> Packing:
        return Packing.of(w, self.layer, self.blocking, self.segment)

    def _grid(self, problem: ConvProblem, threads: int) -> Grid:
        """Small boxes share out evenly. But each reads all the weights, so if those come from afar it is large."""
        blocking, staging, cache = self.blocking, self.staging, self.layer.target.cache_bytes
        budget, tasks_a_thread = (
            (cache // 5, 8) if costs.stays_in_cache(self.layer, self.weight_bytes) else (cache // 2, 3)
        )
        boxes = ceil_div(tasks_a_thread * threads, blocking.blocks) if threads > 1 else 1
        few = 4 * blocking.rows
        most = min(MOST_PIXELS, max(ceil_div(problem.pixels, boxes), few))
        cell_bytes = blocking.slab_inputs * blocking.tile.operand.size

        def fits(box: Sequence[int]) -> bool:
            pixels = math.prod(box)
            held = (staging.cells(box) if staging else pixels) * cell_bytes
            return pixels <= most and held <= (budget if pixels > few else 4 * cache)

        return Grid.cut(output_sizes(problem), fits)

    def work(self, problem: ConvProblem, threads: int) -> Work:
        grid, blocking, vector_bytes = self._grid(problem, threads), self.blocking, self.layer.target.vector_bytes
        arguments = grid.arguments() | lookahead_arguments(problem, self.layer, self.weight_bytes, grid.pixels)
        scratch = destination_scratch(self.layer, grid.pixels, blocking.width)
        if staging := self.staging:
            arguments["staged_cells"] = staging.cells(grid.box)
            scratch["staged"] = staging.nbytes(grid.box) + blocking.reads_past_inputs * vector_bytes
        if self.segments > 1:
            scratch["partial"] = (grid.pixels + blocking.rows) * blocking.vectors * vector_bytes
        return Work(self, grid.boxes * blocking.blocks, arguments, scratch)

    def cycles(self, problem: ConvProblem) -> float:
        grid, blocking, layer = self._grid(problem, 1), self.blocking, self.layer
        steps = layer.taps * blocking.padded_inputs // blocking.tile.step_inputs
        multiplying = steps * costs.block_step(blocking, grid.pixels)
        finishing = grid.pixels * blocking.blocks * (blocking.vectors + 1) * self.segments
        staging = costs.staging(layer, self.staging.nbytes(grid.box) * blocking.slabs) if self.staging else 0
        box = max(multiplying + finishing, costs.streaming(layer, self.weight_bytes)) + staging
        return box * problem.pixels / grid.pixels


def _turns(
    b: KernelBuilder, loops: Sequence[_Loop], sources: list[Value], weights: Value
) -> Iterator[tuple[list[Value], Value]]:
    """Each turn's addresses of inputs and of weights. Every loop moves them all, which keeps the innermost short."""
    if not loops:
        yield sources, weights
        return
    with b.loop(loops[0].trips) as index:
        offset, weights = index * loops[0].input_stride, weights + index * loops[0].weight_stride
        yield from _turns(b, loops[1:], [source + offset for source in sources], weights)


def kernels(layer: Layer, *, patches: bool) -> Iterator[Tiled]:
    """With `patches`, every axis is unfolded. Otherwise only those whose windows do not overlap."""
    unfolded = tuple(patches or window.stride >= window.taps for window in layer.windows)
    as_they_lie = layer.x.interleaved and layer.padding_mode is None and (layer.taps == 1 or not patches)
    for blocking in blockings(layer, transformed=False):
        whole_steps = blocking.padded_inputs == layer.group_inputs and not blocking.reads_past_inputs
        ready = as_they_lie and whole_steps and layer.dtype == blocking.tile.operand
        yield Tiled(layer, blocking, None if ready else unfolded)
