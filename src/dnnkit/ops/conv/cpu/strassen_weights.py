"""The seven sums of quarters that Strassen's algorithm takes of the weights: [block][product][input][lane].

The algorithm adds input channels to each other, so one of large values and small weights would drown its partner.
So each channel's weights are divided by the power of two that brings the largest near 1, and its inputs are multiplied
by it. That rounds nothing, and makes each input as large as its share of the result. These scales come first.

A task transposes some inputs of both halves into scratch. Writing the result bounds the speed.
"""

import functools
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.cpu.binding import Packer, packer_of
from dnnkit.ops.conv.cpu.combinations import combine
from dnnkit.ops.conv.cpu.weight_reader import WeightReader

# For each product, its share of each quarter. The quarters are by input, and then by output.
OF_WEIGHTS = ((1, 0, 0, 1), (1, 0, 0, 0), (0, 1, 0, -1), (-1, 0, 1, 0), (0, 0, 0, 1), (1, 1, 0, 0), (0, 0, 1, 1))
PRODUCTS = len(OF_WEIGHTS)

_PIECE = 16  # inputs of each half in a task


class StrassenWeights(NamedTuple):
    """Takes the arrays (w, packed). The halves of a block's outputs lie side by side, each so many `vectors` wide."""

    target: Target
    source: WeightReader
    inputs: int
    vectors: int

    @property
    def half(self) -> int:
        """Of the inputs."""
        return self.inputs // 2

    @property
    def input_bytes(self) -> int:
        return self.vectors * self.target.vector_bytes

    @property
    def blocks(self) -> int:
        return self._row_bytes // (2 * self.input_bytes)

    @property
    def block_bytes(self) -> int:
        return PRODUCTS * self.half * self.input_bytes

    @property
    def scales_bytes(self) -> int:
        return odd_lines(self.inputs * self.source.dtype.accumulator.size)

    @property
    def nbytes(self) -> int:
        return self.scales_bytes + self.blocks * self.block_bytes

    @property
    def cycles(self) -> float:
        return self.nbytes / 2.5

    @property
    def _row_bytes(self) -> int:
        return self.source.group_outputs * self.source.dtype.accumulator.size

    @property
    def scratch_bytes(self) -> int:
        return 2 * _PIECE * odd_lines(self._row_bytes)

    def packer(self, arguments: dict[str, float], threads: int, settings: Settings) -> Packer:
        work = Work(self, ceil_div(self.half, _PIECE), arguments, {"plain": self.scratch_bytes})
        return packer_of(work, self.cycles, threads, settings)

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        type, size = floats.sum_type(b, self.source.dtype), self.source.dtype.accumulator.size
        plain = self.source.panel(b.scratch("plain"), odd_lines(self._row_bytes), 2 * _PIECE)
        with b.tasks() as task:
            first = task * _PIECE
            count = b.at_most(self.half - first, _PIECE)
            with b.loop(2) as half:
                start, panel = half * self.half + first, plain._replace(start=plain.at(0, half * _PIECE))
                self.source.read(b, b.array(0), b.index(0), self.source.group_outputs, start, count, panel)
                with b.loop(count) as input:
                    b.store(self._balance(b, panel.at(0, input)), b.array(1) + (start + input) * size)
            for block, input, vector in b.nest([self.blocks, count, self.vectors]):
                offset = vector * self.target.vector_bytes
                rows = [plain.at(0, input + each) + (2 * block * self.input_bytes + offset) for each in (0, _PIECE)]
                quarters = [b.load(type, row + each) for row in rows for each in (0, self.input_bytes)]
                target = b.array(1) + (
                    self.scales_bytes + block * self.block_bytes + (first + input) * self.input_bytes
                )
                for product, value in enumerate(combine(b, OF_WEIGHTS, quarters)):
                    b.store(value, target + (product * self.half * self.input_bytes + offset))
        return b.module

    def _balance(self, b: KernelBuilder, row: Value) -> Value:
        """Divides one input's weights by their scale, and gives it. If they are all zero, so is the scale."""
        type = floats.sum_type(b, self.source.dtype)
        largest = b.variable(b.constant(type.integer, 0))
        with b.loop(self._row_bytes, self.target.vector_bytes) as offset:
            bits = b.reinterpret(b.math("fabs", b.load(type, row + offset)), type.integer)
            largest.set(b.at_least(largest.get(), bits))
        bits = functools.reduce(b.at_least, (b.lane(largest.get(), lane) for lane in range(type.lanes)))
        fraction, top = (23, 253) if type.bits == 32 else (52, 2045)  # so that it and its inverse are normal numbers
        scale = b.reinterpret(b.clamp(bits >> fraction, 1, top) << fraction, type.times(0))
        inverse = b.broadcast(1 / scale, type.lanes)
        with b.loop(self._row_bytes, self.target.vector_bytes) as offset:
            b.store(b.load(type, row + offset) * inverse, row + offset)
        return b.select(bits.equals(0), 0, scale)
