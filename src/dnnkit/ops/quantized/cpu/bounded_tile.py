"""Exact sums from x86's saturating multiplication of bytes, wherever a bound proves that nothing can saturate.

A step takes 32 inputs, and each 16-bit lane adds up 16 of their products before it joins the 32-bit sums. By the
inequality of Cauchy and Schwarz, no part of that sum exceeds the length of its inputs times that of its weights of one
sign. The inputs are measured as they are staged, and the weights as they are packed. A step whose bound passes 32,767
is taken twice, with half the bits of its inputs. Codes that follow a ReLU are mostly small, so few steps are.
The vector units bound the speed: two instructions make 32 products, where widening to 16 bits takes four.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnnkit.backends.cpu.builder import Builder, Variable
from dnnkit.backends.cpu.gemm_tile import Sums
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I8, I16, I32, I64, Index, Operand, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import UINT8, DType
from dnnkit.core.integers import round_up
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer

STEP = 32  # inputs
QUAD = 4  # the inputs of one 32-bit lane. Its lower half takes the first two, and its upper half the others.
MEASURE_BYTES = 4  # of a step's squared lengths, or of its limits for them: 15 bits for each half
SHRINK = STEP // MEASURE_BYTES  # the bytes of inputs for one of their lengths

_UNIT = 32  # of both
_SIGNS = 0x8000_8000


def serves(layer: Layer) -> bool:
    """It needs the instruction, and inputs that fill their steps or nearly so."""
    target, missing = layer.target, -layer.group_inputs % STEP
    fills = missing == 0 or (layer.groups == 1 and missing <= layer.group_inputs // 8)
    return fills and target.architecture == "x86_64" and target.vector_bytes > 16 and not target.byte_dot


def with_lengths(nbytes: int) -> int:
    """The room for so many bytes of inputs, and for their lengths."""
    return nbytes + round_up(nbytes // SHRINK, CACHE_LINE)


def limits(steps: np.ndarray) -> np.ndarray:
    """The greatest squared lengths of inputs that are safe with each step of weights, which are [step][quad][byte]."""
    positive, negative = np.maximum(steps, 0), np.minimum(steps, 0)
    squares = (np.einsum("sqb,sqb->sb", part, part, dtype=np.int32) for part in (positive, negative))
    lanes = np.maximum(*(each[:, ::2] + each[:, 1::2] for each in squares))
    longest = np.stack([lanes[:, half::2].max(1, initial=1) for half in (0, 1)], 1)
    return np.minimum(32767**2 // _UNIT // longest, 32767)


class BoundedTile(NamedTuple):
    """The 32-bit sums stay in memory, which leaves the registers to the 16-bit ones."""

    operand: DType = UINT8
    step_inputs: int = STEP
    in_matrix: bool = False  # whether the inputs are in the memory that all threads share

    def _lengths(self, b: KernelBuilder, inputs: Value) -> Value:
        """Those of the step at that address. They follow the inputs, from the argument "lengths" on."""
        origin = b.shared() if self.in_matrix else b.scratch("staged")
        shift = b.argument("lengths") - b.reinterpret(origin, I64) // SHRINK
        return origin + shift + b.reinterpret(inputs, I64) // SHRINK

    def measure(self, b: KernelBuilder, staged: Value, nbytes: Index) -> None:
        lengths, lanes = self._lengths(b, staged), b.target.vector_bytes // 4
        with b.loop(nbytes, STEP) as offset:
            total = b.constant(I32.times(lanes), 0)
            for start in range(0, STEP, 2 * lanes):
                codes = b.convert(b.load(I8.times(2 * lanes), staged + offset + start), I16.times(2 * lanes))
                total = b.dot_words(total, codes, codes)
            while (half := total.type.lanes // 2) > 1:
                total = b.resize(total, half) + b.shuffle(total, range(half, 2 * half))
            b.store(b.convert((total + (_UNIT - 1)) // _UNIT, I16.times(2)), lengths + offset // SHRINK)

    def _is_safe(self, b: KernelBuilder, inputs: Sequence[Value], weights: Value, vectors: int) -> Value:
        packed, step_bytes = b.array(ARRAYS.index("w")), STEP * vectors * b.target.vector_bytes // QUAD
        step = (b.reinterpret(weights, I64) - b.reinterpret(packed, I64)) // step_bytes
        limit, room = b.load(I32, packed + b.argument("limits") + step * MEASURE_BYTES), b.constant(I32, 0)
        for address in inputs:
            room |= limit - b.load(I32, self._lengths(b, address))
        return (room & _SIGNS).equals(0)

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        return list(weights)

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        return [Variable(b, value, in_memory=True) for value in initial]

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        assert isinstance(b, KernelBuilder)
        for safe in b.either(self._is_safe(b, inputs, weights, vectors)):
            (safe_step if safe else _split_step)(b, sums, inputs, weights, vectors)

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        return [total.get() for total in sums]

    def step_cycles(self, rows: int, vectors: int) -> float:
        """Between the costs of a safe step and of a split one, since the inputs are not known."""
        return 0.8 * STEP / 2 * (max(rows * vectors / 2, 4.0) + (rows + vectors) / 16)


def safe_step(
    b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int, worth: Operand = 1
) -> None:
    """For sums that are known to fit 16 bits. Each joins its total `worth` times."""
    size = b.target.vector_bytes
    words = I16.times(size // 2)
    short = [[b.constant(words, 0) for _ in row] for row in sums]
    for first in range(0, STEP, QUAD):
        start = weights + first * vectors * size // QUAD
        panel = [b.load(words, start + v * size, again=True) for v in range(len(sums[0]))]
        for parts, address in zip(short, inputs):
            x = b.broadcast(b.load(I32, address + first, again=True), size // QUAD)
            parts[:] = [b.settled(part + b.byte_pairs(x, w)) for part, w in zip(parts, panel)]
    factor = b.broadcast(b.constant(I16, worth), words.lanes)
    for row, parts in zip(sums, short):
        for total, part in zip(row, parts):
            total.set(b.dot_words(total.get(), part, factor))


def _split_step(b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
    """Four bits of each input at a time: 16 products of up to 15 * 128 always fit."""
    half = STEP * len(inputs)
    nibbles = b.stack(2 * half)
    for row, address in enumerate(inputs):
        codes = b.load(I8.times(STEP), address)
        b.store(codes & 15, nibbles + row * STEP)
        b.store(codes >> 4, nibbles + (half + row * STEP))
    with b.loop(2) as high:
        rows = [nibbles + high * half + row * STEP for row in range(len(inputs))]
        safe_step(b, sums, rows, weights, vectors, b.convert(1 + 15 * high, I16))
