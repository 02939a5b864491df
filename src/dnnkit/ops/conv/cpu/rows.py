"""Planar images of few channels, with the lanes along the rows: a filter, a first layer, or a head of few classes.

A box of each input plane is copied with its padding, and taken as one flat run, so that short rows fill vectors too.
A tap is then an offset, and weights are broadcast. Only a few planes are in use at a time, which the processor can
follow. The unaligned loads bound the speed, or for a window of one cell the memory.
"""

import contextlib
import math
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, keep_sums
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.runs import Run, Span, spans
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import costs, planes
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.boxes import Box, Grid, unravel
from dnnkit.ops.conv.cpu.layer import ARRAYS, AXES, Layer, output_sizes
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.cpu.weight_reader import first_weight
from dnnkit.ops.conv.problem import ConvProblem

_UNROLLED_TAPS = 7  # of a row of the window


class Rows(NamedTuple):
    """Scratch has a chunk of planes, their weights as [input][tap][output], and a plane of sums for each output."""

    layer: Layer

    @property
    def chunk(self) -> int:
        """The inputs that are copied at a time."""
        return even_share(self.layer.group_inputs, min(4, planes.MOST_TERMS // self.layer.taps))

    @property
    def block(self) -> int:
        """The outputs of a register tile."""
        return even_share(self.layer.group_outputs, 4)

    @property
    def blocks(self) -> int:
        return ceil_div(self.layer.group_outputs, self.block)

    @property
    def vectors(self) -> int:
        return {1: 8, 2: 4}.get(self.block, 4 if self.layer.target.registers > 16 else 3)

    @property
    def staging(self) -> Staging:
        return planes.staging(self.layer)

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        with b.tasks() as task:
            number, group, block = unravel(task, [0, layer.groups, self.blocks])
            box, first_output = Box.numbered(b, number), group * layer.group_outputs + block * self.block
            outputs = b.at_most(layer.group_outputs - block * self.block, self.block)
            with b.loop(layer.group_inputs, self.chunk) as start:
                inputs, is_whole = b.at_most(layer.group_inputs - start, self.chunk), self.chunk == layer.group_inputs
                once = b.when_changed("planes", task // self.blocks) if is_whole else contextlib.nullcontext()
                with once, b.loop(inputs) as input:
                    self.staging.stage(b, box, self._plane(b, input), group * layer.group_inputs + start + input, 1)
                self._copy_weights(b, first_output, outputs, start, inputs)
                soon = self._planes_to_fetch(b, box, group * layer.group_inputs + start + inputs, first_output)
                self._multiply(b, box, inputs, None if is_whole else start > 0, soon)
            with b.loop(outputs) as output:
                self._write(b, box, first_output + output, b.scratch("sums") + output * b.argument("plane_bytes"))
        return b.module

    def _plane(self, b: KernelBuilder, input: Index) -> Value:
        return b.scratch("planes") + input * b.argument("plane_bytes")

    def _weight(self, b: KernelBuilder, input: Value, taps: list[Index], output: Index) -> Value:
        (depth, y, x), (_, height, width) = taps, self.layer.window
        tap = input * self.layer.taps + (depth * height + y) * width + x
        return b.scratch("weights") + (tap * self.block + output) * self.layer.dtype.accumulator.size

    def _copy_weights(self, b: KernelBuilder, first_output: Value, outputs: Value, start: Value, inputs: Value) -> None:
        """A short block repeats its last output."""
        layer = self.layer
        with b.loop(self.block) as output:
            own = first_output + b.at_most(output, outputs - 1)
            first = first_weight(b, b.array(ARRAYS.index("w")), layer.group_outputs, own)
            for input, *taps in b.nest([inputs, *layer.window]):
                offset = sum(
                    tap * b.argument(f"w.{name}") for tap, name in zip((start + input, *taps), ("channel", *AXES))
                )
                weight = floats.load(b, layer.dtype, first + offset, 1)
                b.store(b.lane(weight, 0), self._weight(b, input, [*taps], output))

    def _planes_to_fetch(self, b: KernelBuilder, box: Box, next_input: Value, first_output: Value) -> list[Run]:
        """This block's results, and the next chunk, which after the last channel is in the box below."""
        x, out, is_last = self.layer.tensor(b, "x"), self.layer.tensor(b, "out"), next_input >= b.argument("channels")
        x = x.moved(box.first, b.select(is_last, 0, next_input)).moved([0, 0, b.select(is_last, box.size[2], 0)])
        images = (x, self.chunk), (out.moved(box.first, first_output), self.block)
        return [planes.row(image.moved(channel=c), 0) for image, channels in images for c in range(channels)]

    def _multiply(self, b: KernelBuilder, box: Box, inputs: Value, any_earlier: Value | None, soon: list[Run]) -> None:
        layer, size, type = self.layer, b.target.vector_bytes, floats.sum_type(b, self.layer.dtype)
        tile, (pixels, tap_strides) = (
            BroadcastTile(layer.dtype.accumulator),
            self.staging.inputs(box, b.scratch("planes")),
        )
        length = pixels.offset([0, 0, box.size[2] - 1, box.size[3]])
        with b.loop(length, self.vectors * size) as offset:
            for run in soon:
                run.prefetch(b, Span(offset // layer.dtype.accumulator.size, self.vectors * layer.lanes), 0)
            sums = [tile.start(b, [b.constant(type, -0.0)] * self.vectors) for _ in range(self.block)]
            for input, depth, y in b.nest([inputs, *layer.window[:2]]):
                row = self._plane(b, input) + (offset + depth * tap_strides[0] + y * tap_strides[1])
                for x, _ in b.pieces(layer.window[2], 1, unroll=_UNROLLED_TAPS):
                    panel = [b.load(type, row + (x * tap_strides[2] + v * size)) for v in range(self.vectors)]
                    tile.multiply(b, sums, [self._weight(b, input, [depth, y, x], o) for o in range(self.block)], panel)
            starts = [b.scratch("sums") + (offset + o * b.argument("plane_bytes")) for o in range(self.block)]
            slots = [start + v * size for start in starts for v in range(self.vectors)]
            keep_sums(b, [total for row in sums for total in tile.finish(b, row)], slots, any_earlier)

    def _write(self, b: KernelBuilder, box: Box, channel: Value, sums: Value) -> None:
        layer, type = self.layer, floats.sum_type(b, self.layer.dtype)
        bias, parameters = layer.load_bias_of(b, channel), layer.epilogue.activation_parameters(b, type)
        totals = self.staging.inputs(box, sums).pixels
        with b.loop(box.size[2]) as row:
            out = planes.row(layer.tensor(b, "out").moved(box.first, channel), row)
            residual = layer.residual and planes.row(layer.tensor(b, "residual").moved(box.first, channel), row)
            for span in spans(b, b.index(box.size[3]), layer.lanes):
                total = b.load(type, totals.moved([0, 0, row, span.first]).start)
                layer.epilogue.write_span(b, total + bias, parameters, out, residual, span)

    # Planning

    @property
    def variant(self) -> str:
        return f"{self.block}x{self.vectors * self.layer.lanes} rows"

    def packing(self, w: ArraySpec) -> None:
        return None

    def _grid(self, problem: ConvProblem, threads: int) -> Grid:
        """The planes and the sums stay in the first-level cache."""
        room = (24 << 10) // (self.chunk + self.block)
        alone = planes.grid(self.layer, output_sizes(problem), room, math.inf)
        most = max(ceil_div(problem.pixels * self.layer.groups * self.blocks, 4 * threads), 256)
        return alone._replace(box=planes.grid(self.layer, alone.box, room, most).box) if threads > 1 else alone

    def work(self, problem: ConvProblem, threads: int) -> Work:
        grid, layer = self._grid(problem, threads), self.layer
        plane = odd_lines(self.staging.nbytes(grid.box) + self.vectors * layer.target.vector_bytes)
        weights = self.chunk * layer.taps * self.block * layer.dtype.accumulator.size
        scratch = {"planes": self.chunk * plane, "sums": self.block * plane, "weights": weights}
        arguments = grid.arguments() | {"plane_bytes": plane, "channels": problem.in_channels}
        return Work(self, grid.boxes * layer.groups * self.blocks, arguments, scratch)

    def cycles(self, problem: ConvProblem) -> float:
        grid, layer = self._grid(problem, 1), self.layer
        rows, columns = grid.box[2:]
        tiles = ceil_div((rows - 1) * planes.pitch(layer, grid.box) + columns, self.vectors * layer.lanes)
        chunks = ceil_div(layer.group_inputs, self.chunk)
        step = self.vectors * max(self.block / 2, 0.9)
        multiplying = tiles * (layer.group_inputs * layer.taps * step + chunks * self.block * self.vectors)
        weights = 4 * self.block * layer.group_inputs * layer.taps
        copying = layer.group_inputs * planes.copy_cycles(layer, grid.box) * (self.blocks if chunks > 1 else 1)
        each = 2 if layer.out.column_stride == layer.out.dtype.size else 2 * layer.lanes
        writing = layer.group_outputs * rows * (10 + each * ceil_div(columns, layer.lanes))
        box = self.blocks * (multiplying + weights + 150) + copying + writing
        # The other kernels' estimates leave out what it takes to store a part of a vector for each pixel.
        beside_others = 0.7 if problem.out_channels < 8 else 1
        return costs.WORTH_A_KERNEL + beside_others * box * layer.groups * problem.pixels / grid.pixels


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer = Layer.of(problem)
    in_step = layer.phase_count == 1 and all(window.stride == 1 for window in layer.windows[1:])
    fits = max(layer.taps, layer.group_inputs) <= planes.MOST_TERMS
    return offers(problem, settings, [Rows(layer)]) if in_step and fits else []
