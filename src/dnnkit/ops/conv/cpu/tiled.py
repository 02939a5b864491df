"""The kernel of `direct` and `implicit_gemm`, which differ in how they stage their inputs.

A task is a box of pixels by a block of output channels. The box's inputs and the block's weights stay in the core's
own cache while register tiles pass over them, so the multipliers bound the speed. A long sum is cut into segments:
that keeps its weights in the cache, and its rounding error small.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import NextPanel, row_tiles, tile_cycles
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import I64, Index, Value
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.binding import offer
from dnnkit.ops.conv.cpu.blocking import Blocking, blockings
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.destination import Destination, Place, destination_scratch
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer, output_sizes
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.cpu.staging import Inputs, Staging, in_place
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.conv.cpu.knobs import K

MOST_PIXELS = 512  # in a box
_TASKS_A_THREAD = 8  # so that the last one leaves the other threads idle only briefly


class _PixelTable:
    """For each pixel of a box, the offsets of its inputs, output and residual. So a tile may run over a row's end."""

    def __init__(self, b: KernelBuilder, rows: int) -> None:
        self._b, self._rows, self._start = b, rows, b.stack(24 * (MOST_PIXELS + rows))

    def fill(self, box: Box, inputs: Inputs, destination: Destination) -> None:
        b, cursor = self._b, self._b.variable(self._start)
        for pixel in b.nest(box.size):
            for field, offset in enumerate((inputs.pixels.offset(pixel), *destination.place(pixel))):
                b.store(b.index(offset), cursor.get() + 8 * field)
            cursor.set(cursor.get() + 24)
        # A tile that reaches past the end computes the last pixel again.
        last = b.load(I64.times(3), cursor.get() + -24)
        for extra in range(self._rows):
            b.store(last, cursor.get() + 24 * extra)

    def _column(self, field: int, first: Value, rows: int) -> list[Value]:
        entry = self._start + first * 24
        return [self._b.load(I64, entry + (24 * row + 8 * field)) for row in range(rows)]

    def inputs(self, first: Value, rows: int) -> list[Value]:
        return self._column(0, first, rows)

    def places(self, first: Value, rows: int) -> list[Place]:
        return list(map(Place, self._column(1, first, rows), self._column(2, first, rows)))


class Tiled(NamedTuple):
    layer: Layer
    blocking: Blocking
    unfolded: tuple[bool, ...] | None  # None if the inputs are read in place
    segment: int  # input channels

    @property
    def segments(self) -> int:
        return ceil_div(self.layer.group_inputs, self.segment)

    @property
    def staging(self) -> Staging | None:
        if self.unfolded is None:
            return None
        return Staging(self.layer, self.blocking.tile.operand, self.blocking.slab_inputs, self.unfolded)

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.layer.target))
        layer, blocking, staging = self.layer, self.blocking, self.staging
        table = _PixelTable(b, blocking.rows)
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
                table.fill(box, inputs, destination)
            for outputs in blocking.outputs(b, block):
                with destination.open(b, outputs):
                    self._block(b, table, inputs, destination, block, outputs)
        return b.module

    def _block(
        self, b: KernelBuilder, table: _PixelTable, inputs: Inputs, destination: Destination, block: Value, outputs: int
    ) -> None:
        layer, blocking, tile = self.layer, self.blocking, self.blocking.tile
        counts, pixels = blocking.lane_counts(outputs), b.index(destination.box.pixels)
        panel_bytes = layer.taps * self.segment * blocking.input_bytes
        step_bytes, vector_bytes = tile.step_inputs * blocking.input_bytes, layer.target.vector_bytes
        bias = [layer.load_bias(b, destination.first_channel + v * layer.lanes, n) for v, n in enumerate(counts)]

        with b.loop(self.segments) as segment:
            panel = b.array(ARRAYS.index("w")) + (block * self.segments + segment) * panel_bytes
            following = (block * self.segments + segment + 1) % (blocking.blocks * self.segments)
            ahead = NextPanel(b, b.array(ARRAYS.index("w")) + following * panel_bytes, step_bytes, pixels, blocking.rows)
            initial = [b.select(segment.equals(0), value, 0) for value in bias]
            start = inputs.pixels.moved(channel=segment * self.segment).start

            for first, rows in row_tiles(b, pixels, blocking.rows):
                if K("pfout", 1):
                  with b.when(segment.equals(self.segments - 1)):
                    for place in table.places(first, rows):
                        destination.prefetch(b, place, outputs)
                sources = [start + offset for offset in table.inputs(first, rows)]
                sums = [tile.start(b, initial) for _ in range(rows)]
                for addresses, weights in self._steps(b, inputs, segment, sources, panel):
                    tile.step(b, sums, addresses, weights, blocking.vectors)
                    if K("pfw", 1): ahead.fetch()
                totals = [tile.finish(b, row) for row in sums]

                def finish(totals: list[list[Value]], first: Value = first) -> None:
                    cells = [
                        destination.cell(total, place, v * layer.lanes, counts[v])
                        for place, row in zip(table.places(first, len(totals)), totals)
                        for v, total in enumerate(row)
                    ]
                    destination.write(b, cells)

                if self.segments == 1:
                    finish(totals)
                    continue
                partial = b.scratch("partial") + first * (blocking.vectors * vector_bytes)
                slots = [[partial + (r * blocking.vectors + v) * vector_bytes for v in range(len(counts))] for r in range(rows)]
                running = [[b.variable(total) for total in row] for row in totals]
                pairs = [pair for row in zip(running, slots) for pair in zip(*row)]
                with b.when(segment > 0):
                    for total, slot in pairs:
                        total.set(total.get() + b.load(floats.sum_type(b, layer.dtype), slot))
                for last in b.either(segment.equals(self.segments - 1)):
                    if last:
                        finish([[total.get() for total in row] for row in running])
                    else:
                        for total, slot in pairs:
                            b.store(total.get(), slot)

    def _steps(
        self, b: KernelBuilder, inputs: Inputs, segment: Value, sources: Sequence[Value], panel: Value
    ) -> Iterator[tuple[list[Value], Value]]:
        """The loops over one segment of a sum. Gives each step's addresses of inputs and of weights."""
        tile, input_bytes = self.blocking.tile, self.blocking.input_bytes
        step_stride, step_bytes = tile.step_inputs * tile.operand.size, tile.step_inputs * input_bytes
        left = self.layer.group_inputs - segment * self.segment
        channels = b.at_most(left, self.segment) if self.layer.group_inputs % self.segment else self.segment

        # Each is (count, stride of the inputs, stride of the weights). Where taps follow on in memory, loops merge.
        loops: list[tuple[Index, Index, int]] = [(channels // tile.step_inputs, step_stride, step_bytes)]
        weight_stride = self.segment * input_bytes
        for window, stride in reversed(list(zip(self.layer.windows, inputs.tap_strides))):
            count, inner_stride, inner_weight_stride = loops[0]
            if window.taps > 1 and count == 1:
                loops[0] = (window.taps, stride, weight_stride)
            elif window.taps > 1 and isinstance(stride, int) and self.segments == 1 and stride == count * inner_stride:
                loops[0] = (count * window.taps, inner_stride, inner_weight_stride)
            elif window.taps > 1:
                loops.insert(0, (window.taps, stride, weight_stride))
            weight_stride *= window.taps

        def nest(level: int, sources: Sequence[Value], weights: Value) -> Iterator[tuple[list[Value], Value]]:
            count, stride, weight_stride = loops[level]
            with b.loop(count) as i:
                offset = i * stride
                moved = [source + offset for source in sources], weights + i * weight_stride
                yield from nest(level + 1, *moved) if level + 1 < len(loops) else [moved]

        return nest(0, sources, panel)

    # Planning

    def grid(self, problem: ConvProblem, threads: int) -> Grid:
        blocking, staging, outputs = self.blocking, self.staging, output_sizes(problem)
        pixel_bytes = blocking.slab_inputs * blocking.tile.operand.size
        budget = int(self.layer.target.cache_bytes * K("budget", 0.4))

        def fits(box: Sequence[int]) -> bool:
            pixels = math.prod(box)
            held = staging.nbytes(box) if staging else pixels * pixel_bytes
            return pixels <= most and (held <= budget or (pixels <= 4 * blocking.rows and held <= 8 * budget))

        boxes = ceil_div(_TASKS_A_THREAD * threads, blocking.blocks) if threads > 1 else 1
        most = min(K("pixels", MOST_PIXELS), max(ceil_div(problem.pixels, boxes), 4 * blocking.rows))
        return Grid.cut(outputs, fits)

    def work(self, problem: ConvProblem, threads: int) -> Work:
        grid, blocking, vector_bytes = self.grid(problem, threads), self.blocking, self.layer.target.vector_bytes
        scratch = destination_scratch(self.layer, grid.pixels, blocking.width)
        if self.staging:
            scratch["staged"] = self.staging.nbytes(grid.box) + blocking.reads_past_inputs * vector_bytes
        if self.segments > 1:
            scratch["partial"] = (grid.pixels + blocking.rows) * blocking.vectors * vector_bytes
        return Work(self, grid.boxes * blocking.blocks, grid.arguments(), scratch)

    def cycles(self, problem: ConvProblem, packing: Packing) -> float:
        grid, blocking, layer = self.grid(problem, 1), self.blocking, self.layer
        steps = layer.taps * layer.group_inputs // blocking.tile.step_inputs
        multiplying = steps * costs.block_step(blocking, grid.pixels)
        finishing = grid.pixels * blocking.blocks * (blocking.vectors + 1) * self.segments
        staging = costs.staging(layer, self.staging.nbytes(grid.box) * blocking.slabs) if self.staging else 0
        box = max(multiplying + finishing, costs.streaming(layer, packing.nbytes)) + staging
        return box * problem.pixels / grid.pixels


def _segment(layer: Layer, blocking: Blocking) -> int:
    """As many input channels as keep their weights within a quarter of the cache."""
    inputs, step = layer.group_inputs, blocking.tile.step_inputs
    most = int(layer.target.cache_bytes * K("panel", 0.25)) // (layer.taps * blocking.input_bytes)
    if inputs <= max(most, step):
        return inputs
    return round_up(even_share(inputs, most // 16 * 16), 16) if most >= 16 else max(1 << most.bit_length() >> 1, step)


def candidates(problem: ConvProblem, settings: Settings, *, patches: bool) -> list[Candidate]:
    """With `patches`, every axis is unfolded. Otherwise only those whose windows do not overlap."""
    layer, found = Layer.of(problem), []
    for blocking in blockings(layer, steps=layer.taps, dot=True):
        ready = layer.x.interleaved and layer.dtype == blocking.tile.operand and not blocking.reads_past_inputs
        unfolded: tuple[bool, ...] | None = tuple(patches or each.stride >= each.taps for each in layer.windows)
        if ready and layer.padding_mode is None and (layer.taps == 1 or not patches):
            unfolded = None
        kernel = Tiled(layer, blocking, unfolded, _segment(layer, blocking))
        packing = Packing.of(problem.w, layer, blocking, kernel.segment)
        cycles = kernel.cycles(problem, packing)
        found += offer(problem, settings, blocking.name, cycles, lambda n, k=kernel: k.work(problem, n), packing)  # type: ignore[misc]
    return found
