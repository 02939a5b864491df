"""Register tiles for groups narrower than a vector. Several groups share one, so no lane multiplies a zero.

A step loads a pixel's inputs as one vector, and shuffles bring each input to the lanes of its group's outputs.
The shuffles, which take slots from the multipliers, bound the speed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder, Variable
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, Sums, multiply_add
from dnnkit.backends.cpu.values import Value
from dnnkit.core.dtypes import DType


class SpreadTile(NamedTuple):
    """For any group: each input in turn is copied to all the outputs of its group. One shuffle a multiply-add."""

    operand: DType
    step_inputs: int
    group_outputs: int

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        return list(weights)

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        return [b.variable(initial[0])]

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        type = floats.sum_type(b, self.operand)
        pixels = [b.load(type, address) for address in inputs]
        for channel in range(self.step_inputs):
            w = b.load(type, weights + channel * b.target.vector_bytes)
            for (total,), x in zip(sums, pixels):
                total.set(b.fma(spread(b, x, self.group_outputs, self.step_inputs, channel), w, total.get()))

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        return [sums[0].get()]

    def step_cycles(self, rows: int, vectors: int) -> float:
        return self.step_inputs * max(rows * 0.9, 4.0)


class SwapTile(NamedTuple):
    """For square groups whose width is a power of two. As r runs over it, lane l ^ r visits every lane of l's group.

    The low bits of r are applied to the sums instead of the inputs: a row keeps `copies` of them, each in its own
    order, and adds them up at the end. So one shuffle serves `copies` multiply-adds.
    """

    operand: DType
    step_inputs: int
    copies: int

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        whole, lanes, width = b.concatenate(weights), weights[0].type.lanes, self.step_inputs
        return [
            b.shuffle(whole, [(lane ^ swap) % width * lanes + (lane ^ copy) for lane in range(lanes)])
            for swap in range(0, width, self.copies)
            for copy in range(self.copies)
        ]

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        # Adding to -0 changes nothing, so the compiler starts these with a plain product.
        return [b.variable(initial[0]), *(b.variable(b.constant(initial[0].type, -0.0)) for _ in range(1, self.copies))]

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        type = floats.sum_type(b, self.operand)
        for swap in range(0, self.step_inputs, self.copies):
            size = b.target.vector_bytes
            panel = [b.load(type, weights + (swap + copy) * size, again=True) for copy in range(self.copies)]
            for row, address in zip(sums, inputs):
                x = _swapped(b, b.load(type, address, again=True), swap)
                for total, w in zip(row, panel):
                    # Left to itself, the compiler may do every load first, and push the sums out of their registers.
                    total.set(b.settled(b.fma(x, w, total.get())))

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        return [sum((_swapped(b, sums[copy].get(), copy) for copy in range(1, self.copies)), sums[0].get())]

    def step_cycles(self, rows: int, vectors: int) -> float:
        swaps = self.step_inputs // self.copies
        return swaps * max(rows * self.copies / 2, rows * 0.9, 4.0) + (swaps - 1) * rows * 0.3 + self.step_inputs / 16


class GroupDotTile(NamedTuple):
    """For square groups of integers whose width is a power of two. A lane holds the 2 or 4 inputs of one dot product.

    A row has as many sums, and lane l of the v-th is channel v of those in lane l. A group wider than a lane takes
    swaps, as above; one narrower, down to depthwise, has zeros for the weights of its neighbours.
    """

    operand: DType
    step_inputs: int

    @property
    def swaps(self) -> int:
        return self.step_inputs // BroadcastTile(self.operand).step_inputs

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        return list(weights)

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        return [b.variable(value) for value in initial]

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        type = floats.sum_type(b, self.operand)
        for swap in range(self.swaps):
            panel = [b.load(type, weights + (swap * vectors + v) * b.target.vector_bytes) for v in range(len(sums[0]))]
            for row, address in zip(sums, inputs):
                x = _swapped(b, b.load(type, address, again=True), swap)
                for total, w in zip(row, panel):
                    total.set(multiply_add(b, self.operand, total.get(), x, w))

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        return [total.get() for total in sums]

    def step_cycles(self, rows: int, vectors: int) -> float:
        return self.swaps * max(rows * vectors / 2, 4.0) + (self.swaps - 1) * rows * 0.3


def spread(b: Builder, x: Value, width: int, channels: int, channel: int) -> Value:
    """`x` holds groups of so many channels. Each group's `channel` is copied to its `width` lanes."""
    return b.shuffle(x, [(lane // width * channels + channel) % x.type.lanes for lane in range(x.type.lanes)])


def _swapped(b: Builder, x: Value, bits: int) -> Value:
    return b.shuffle(x, [lane ^ bits for lane in range(x.type.lanes)]) if bits else x
