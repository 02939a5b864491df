"""The register tile of accumulate="int16": a step adds a pair of products to each 16-bit lane, saturating twice.

A vector then holds twice the outputs, for two instructions a step. The sums move to 32 bits after each segment.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Builder, Variable
from dnnkit.backends.cpu.gemm_tile import Sums
from dnnkit.backends.cpu.instructions import dot_saturating, dot_words
from dnnkit.backends.cpu.values import I8, I16, I32, Type, Value
from dnnkit.core.dtypes import UINT8, DType
from dnnkit.core.integers import ceil_div


class SaturatingTile(NamedTuple):
    """A row has its 32-bit sums, which only the start and the finish touch, and then its 16-bit ones."""

    operand: DType = UINT8
    step_inputs: int = 2

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        return list(weights)

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        zeros = [b.constant(_words(b), 0)] * ceil_div(len(initial), 2)
        return [b.variable(value) for value in (*initial, *zeros)]

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        wide = _wide_sums(sums[0])
        panel = [b.load(_words(b), weights + v * b.target.vector_bytes) for v in range(len(sums[0]) - wide)]
        for row, address in zip(sums, inputs):
            x = b.broadcast(b.load(I16, address), _words(b).lanes)
            for total, w in zip(row[wide:], panel):
                total.set(dot_saturating(b, total.get(), x, w))

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        wide, lanes = _wide_sums(sums), _words(b).lanes // 2
        halves = [b.shuffle(total.get(), range(start, start + lanes)) for total in sums[wide:] for start in (0, lanes)]
        return [
            total.get() + b.convert(half, I32.times(lanes), signed=True) for total, half in zip(sums[:wide], halves)
        ]

    def step_cycles(self, rows: int, vectors: int) -> float:
        return rows * (ceil_div(vectors, 2) + 0.5)


def exact_step(b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value) -> None:
    """The same step on 32-bit sums, for the terms that must not saturate. Most of the outliers' steps are empty."""
    pairs = I8.times(_words(b).lanes)
    panel = [b.load(pairs, weights + v * pairs.lanes) for v in range(len(sums[0]))]
    with b.when(b.any(b.concatenate(panel).differs(0))):
        for row, address in zip(sums, inputs):
            x = b.broadcast(b.reinterpret(b.convert(b.load(I8.times(2), address), I16.times(2)), I32), pairs.lanes // 2)
            for total, w in zip(row, panel):
                total.set(dot_words(b, total.get(), x, b.convert(w, _words(b), signed=True)))


def _words(b: Builder) -> Type:
    return I16.times(b.target.vector_bytes // 2)


def _wide_sums(row: Sequence[Variable]) -> int:
    return 2 * len(row) // 3
