"""The weights' gradient of planar images of few channels, with the lanes along the rows.

A task is one input plane by a few planes of dy, for one split of the pixels. A box of x is copied with its padding, and
dy is read in place. Each weight has a vector of sums, whose lanes are added up at the end. The loads bound the speed.
"""

import itertools
import math
from typing import NamedTuple, Self

from dnnkit.backends.cpu import lanes
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import keep_sums
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import spans
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share, power_of_two_below
from dnnkit.ops.conv.cpu import costs, planes
from dnnkit.ops.conv.cpu.boxes import Box, Grid, unravel
from dnnkit.ops.conv.cpu.layer import ARRAYS, AXES, Layer, output_sizes
from dnnkit.ops.conv.cpu.weights.splits import splits_of, stretches
from dnnkit.ops.conv.problem import ConvProblem

_SUMS = 12  # vectors in a register tile


class Rows(NamedTuple):
    """The sums are [tap][output]."""

    layer: Layer
    block: int  # the outputs of a task
    taps: int  # of a register tile
    width: int  # the pixels of a step. A small tile takes several vectors, so that none waits for its last sum.

    @classmethod
    def of(cls, problem: ConvProblem) -> Self:
        layer = Layer.of(problem)
        block = even_share(layer.group_outputs, 4 if layer.taps == 1 else 3)
        taps = even_share(layer.taps, _SUMS // block)
        registers = power_of_two_below(max(8 // (block * taps), 1))
        width = lanes.width_for(problem.volume[2].output, layer.target, layer.dtype, min(registers, lanes.WIDEST))
        return cls(layer, block, taps, width)

    @property
    def counts(self) -> list[int]:
        """Of the parts of the weights."""
        return [self.layer.groups, self.layer.group_inputs, ceil_div(self.layer.group_outputs, self.block)]

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        with b.tasks() as task:
            split, group, input, block = unravel(task, [0, *self.counts])
            # A short block repeats its last output.
            own = (b.at_most(block * self.block + each, layer.group_outputs - 1) for each in range(self.block))
            outputs = [group * layer.group_outputs + output for output in own]
            channel = group * layer.group_inputs + input
            for stretch in stretches(b, split, b.index(0), b.argument("boxes")):
                with b.loop(stretch.boxes) as index:
                    box = Box.numbered(b, stretch.first + index)
                    planes.staging(layer).stage(b, box, b.scratch("plane"), channel, 1)
                    for first, count in b.pieces(layer.taps, self.taps):
                        self._add_box(b, box, channel, outputs, [first + tap for tap in range(count)], index > 0)
                start = split * b.argument("split_bytes") + input * b.argument("w.channel")
                with b.loop(b.at_most(layer.group_outputs - block * self.block, self.block)) as output:
                    self._write(b, start + (outputs[0] + output) * b.argument("w.image"), output, stretch.adds)
        return b.module

    def _slot(self, b: KernelBuilder, tap: Index, output: Index) -> Value:
        return b.scratch("sums") + (tap * self.block + output) * (self.width * self.layer.dtype.accumulator.size)

    def _add_box(
        self, b: KernelBuilder, box: Box, input: Value, outputs: list[Value], taps: list[Index], any_earlier: Value
    ) -> None:
        layer, type = self.layer, lanes.sum_type(self.layer.dtype, self.width)
        pixels, strides = planes.staging(layer).inputs(box, b.scratch("plane"))
        offsets = [sum(i * stride for i, stride in zip(unravel(b.index(tap), layer.window), strides)) for tap in taps]
        sums = [[b.variable(b.constant(type, 0)) for _ in outputs] for _ in taps]
        with b.loop(box.size[2]) as row:
            runs = [planes.row(layer.tensor(b, "out").moved(box.first, output), row) for output in outputs]
            below = planes.row(layer.tensor(b, "x").moved(box.first, input), row + box.size[2])
            for span in spans(b, b.index(box.size[3]), self.width):
                if layer.taps == 1:  # where the memory bounds the speed
                    below.prefetch(b, span, 0)
                gradients, x = [run.load(b, span) for run in runs], pixels.moved([0, 0, row, span.first]).start
                for totals, offset in zip(sums, offsets):
                    cells = span.zeroed(b, b.load(type, x + offset))  # What lies beyond the row could be a NaN.
                    for total, gradient in zip(totals, gradients):
                        total.set(b.fma(cells, gradient, total.get()))
        slots = [self._slot(b, tap, output) for tap, output in itertools.product(taps, range(self.block))]
        keep_sums(b, [total.get() for totals in sums for total in totals], slots, any_earlier)

    def _write(self, b: KernelBuilder, offset: Value, output: Value, adds: Value) -> None:
        with b.loop(self.layer.taps) as tap:
            within = sum(i * b.argument(f"w.{name}") for i, name in zip(unravel(tap, self.layer.window), AXES))
            sums = b.load(lanes.sum_type(self.layer.dtype, self.width), self._slot(b, tap, output))
            total = b.lane(lanes.folded(b, sums, Value.__add__, self.width), 0)
            keep_sums(b, [total], [b.array(ARRAYS.index("w")) + (offset + within)], adds)

    # Planning

    @property
    def variant(self) -> str:
        return f"{self.block}x{self.taps} rows"

    def _grid(self, problem: ConvProblem) -> Grid:
        return planes.grid(self.layer, output_sizes(problem), 8 << 10, 512 * self.layer.lanes)

    def splits(self, problem: ConvProblem) -> int:
        return splits_of(math.prod(self.counts), self._grid(problem).boxes, problem.pixels // 768)

    def work(self, problem: ConvProblem, splits: int, threads: int) -> Work:
        grid, step_bytes = self._grid(problem), self.width * self.layer.dtype.accumulator.size
        plane_bytes = planes.staging(self.layer).nbytes(grid.box) + step_bytes
        scratch = {"plane": plane_bytes, "sums": self.layer.taps * self.block * step_bytes}
        return Work(self, splits * math.prod(self.counts), grid.arguments() | {"boxes": grid.boxes}, scratch)

    def cycles(self, problem: ConvProblem, splits: int) -> float:
        grid, layer, vectors = self._grid(problem), self.layer, self.width // self.layer.lanes
        gradients = self.block * (1 if layer.out.column_stride == layer.dtype.size else 2 * layer.lanes)
        step = max(vectors * (self.taps * max(self.block / 2, 0.9) + gradients), 4)
        tile = grid.box[2] * (step * (ceil_div(grid.box[3], self.width) + 0.5) + 8) + 3 * _SUMS
        box = planes.copy_cycles(layer, grid.box) + ceil_div(layer.taps, self.taps) * tile + 100
        part = box * problem.pixels / grid.pixels + 20 * splits * self.block * layer.taps
        # The other kernels' estimates leave out what it takes to copy a part of a vector for each pixel.
        beside_others = 0.5 if problem.in_channels * problem.out_channels <= 16 else 1
        return costs.WORTH_A_KERNEL + beside_others * math.prod(self.counts) * part


def kernels(problem: ConvProblem) -> list[Rows]:
    return [Rows.of(problem)] if problem.volume[2].stride == 1 and problem.taps <= planes.MOST_TERMS else []
