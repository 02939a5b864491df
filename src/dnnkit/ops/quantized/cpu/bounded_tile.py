"""Exact sums from x86's saturating multiplication of bytes, wherever a bound proves that nothing can saturate.

Of a chunk of 32 inputs, each 16-bit lane adds up 16 products before it joins the 32-bit sums. By the inequality of
Cauchy and Schwarz, no part of that sum exceeds the length of its inputs times that of its weights of one sign. The
inputs are measured as they are staged, and the weights as they are packed. A chunk whose bound passes 32,767 is taken
twice, with half the bits of its inputs. Codes that follow a ReLU are mostly small, so few chunks are.
The vector units bound the speed: two instructions make 32 products, where widening to 16 bits takes four.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from dnnkit.backends.cpu.builder import Builder, Variable
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, Sums
from dnnkit.backends.cpu.instructions import byte_pairs, dot_words
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I8, I16, I32, I64, Index, Operand, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import INT16, UINT8, DType
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer

CHUNK = 32  # inputs
QUAD = 4  # the inputs of one 32-bit lane. Its lower half takes the first two, and its upper half the others.
MEASURE_BYTES = 4  # of a chunk's squared lengths, or of its limits for them: 15 bits for each half

_UNIT = 32  # of both
_SHRINK = CHUNK // MEASURE_BYTES


class BoundedTile(NamedTuple):
    """The 32-bit sums stay in memory, which leaves the registers to the 16-bit ones."""

    chunks: int  # in a step, which compares all their bounds at once
    in_matrix: bool = False  # whether the inputs are in the memory that all threads share
    operand: DType = UINT8

    @classmethod
    def of(cls, layer: Layer) -> Self | None:
        """It needs the instruction, and inputs that fill their chunks or nearly so."""
        target, missing = layer.target, -layer.group_inputs % CHUNK
        fills = missing == 0 or (layer.groups == 1 and missing <= layer.group_inputs // 8)
        if not fills or target.architecture != "x86_64" or target.vector_bytes == 16 or target.byte_dot:
            return None
        return cls(next(count for count in (8, 4, 2, 1) if ceil_div(layer.group_inputs, CHUNK) % count == 0))

    @property
    def step_inputs(self) -> int:
        return self.chunks * CHUNK

    def arrange(self, b: Builder, weights: Sequence[Value]) -> list[Value]:
        return list(weights)

    def start(self, b: Builder, initial: Sequence[Value]) -> list[Variable]:
        return [Variable(b, value, in_memory=True) for value in initial]

    def step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        assert isinstance(b, KernelBuilder)
        unsafe = b.variable(self._unsafe_halves(b, inputs, weights, vectors))
        for sources, panel in self._chunks(b, inputs, weights, vectors):
            for safe in b.either((unsafe.get() & 3).equals(0)):
                (_add_chunk if safe else _add_split_chunk)(b, sums, sources, panel, vectors)
            unsafe.set(unsafe.get() >> 2)

    def safe_step(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
        """For weights too small to saturate on any inputs."""
        for sources, panel in self._chunks(b, inputs, weights, vectors):
            _add_chunk(b, sums, sources, panel, vectors)

    def finish(self, b: Builder, sums: Sequence[Variable]) -> list[Value]:
        return [total.get() for total in sums]

    def step_cycles(self, rows: int, vectors: int) -> float:
        """Between the costs of safe chunks and of split ones, since the inputs are not known."""
        return 0.8 * self.step_inputs / 2 * BroadcastTile(INT16).step_cycles(rows, vectors)

    def measure(self, b: KernelBuilder, staged: Value, nbytes: Index) -> None:
        lengths, lanes = self._lengths(b, staged), b.target.vector_bytes // 4
        with b.loop(nbytes, CHUNK) as offset:
            total = b.constant(I32.times(lanes), 0)
            for start in range(0, CHUNK, 2 * lanes):
                codes = b.convert(b.load(I8.times(2 * lanes), staged + offset + start), I16.times(2 * lanes))
                total = dot_words(b, total, codes, codes)
            while (half := total.type.lanes // 2) > 1:
                total = b.resize(total, half) + b.shuffle(total, range(half, 2 * half))
            b.store(b.convert((total + (_UNIT - 1)) // _UNIT, I16.times(2)), lengths + offset // _SHRINK)

    def _lengths(self, b: KernelBuilder, inputs: Value) -> Value:
        """Those of the chunk at that address. They follow the inputs, from the argument "lengths" on."""
        origin = b.shared() if self.in_matrix else b.scratch("staged")
        shift = b.argument("lengths") - b.reinterpret(origin, I64) // _SHRINK
        return origin + shift + b.reinterpret(inputs, I64) // _SHRINK

    def _unsafe_halves(self, b: KernelBuilder, inputs: Sequence[Value], weights: Value, vectors: int) -> Value:
        """A bit for each half of each chunk."""
        packed, halves = b.array(ARRAYS.index("w")), I16.times(2 * self.chunks)
        chunk = (b.reinterpret(weights, I64) - b.reinterpret(packed, I64)) // (CHUNK * _input_bytes(b, vectors))
        limit = b.load(halves, packed + b.argument("limits") + chunk * MEASURE_BYTES)
        longest = functools.reduce(b.at_least, [b.load(halves, self._lengths(b, address)) for address in inputs])
        return b.convert(b.reinterpret(b.resize(longest > limit, 16), I16), I64)

    def _chunks(
        self, b: Builder, inputs: Sequence[Value], weights: Value, vectors: int
    ) -> Iterator[tuple[list[Value], Value]]:
        with b.loop(self.step_inputs, CHUNK) as first:
            yield [address + first for address in inputs], weights + first * _input_bytes(b, vectors)


def with_lengths(nbytes: int) -> int:
    """The room for so many bytes of inputs, and for their lengths."""
    return nbytes + round_up(nbytes // _SHRINK, CACHE_LINE)


def limits(chunks: np.ndarray) -> np.ndarray:
    """The greatest squared lengths of inputs that are safe with each chunk of weights, given as [chunk][quad][byte]."""
    positive, negative = np.maximum(chunks, 0), np.minimum(chunks, 0)
    squares = (np.einsum("cqb,cqb->cb", part, part, dtype=np.int32) for part in (positive, negative))
    lanes = np.maximum(*(each[:, ::2] + each[:, 1::2] for each in squares))
    longest = np.stack([lanes[:, half::2].max(1, initial=1) for half in (0, 1)], 1)
    return np.minimum(32767**2 // _UNIT // longest, 32767)


def _input_bytes(b: Builder, vectors: int) -> int:
    """Of the weights."""
    return vectors * b.target.vector_bytes // QUAD


def _add_chunk(
    b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int, worth: Operand = 1
) -> None:
    """Its sums must fit 16 bits. Each joins its total `worth` times."""
    size = b.target.vector_bytes
    words = I16.times(size // 2)
    short = [[b.constant(words, 0) for _ in row] for row in sums]
    for first in range(0, CHUNK, QUAD):
        start = weights + first * _input_bytes(b, vectors)
        panel = [b.load(words, start + v * size, again=True) for v in range(len(sums[0]))]
        for parts, address in zip(short, inputs):
            x = b.broadcast(b.load(I32, address + first, again=True), size // QUAD)
            parts[:] = [b.settled(part + byte_pairs(b, x, w)) for part, w in zip(parts, panel)]
    factor = b.broadcast(b.constant(I16, worth), words.lanes)
    for row, parts in zip(sums, short):
        for total, part in zip(row, parts):
            total.set(dot_words(b, total.get(), part, factor))


def _add_split_chunk(b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value, vectors: int) -> None:
    """Four bits of each input at a time: 16 products of up to 15 * 128 always fit."""
    half = CHUNK * len(inputs)
    nibbles = b.stack(2 * half)
    for row, address in enumerate(inputs):
        codes = b.load(I8.times(CHUNK), address)
        b.store(codes & 15, nibbles + row * CHUNK)
        b.store(codes >> 4, nibbles + (half + row * CHUNK))
    with b.loop(2) as high:
        rows = [nibbles + high * half + row * CHUNK for row in range(len(inputs))]
        _add_chunk(b, sums, rows, weights, vectors, b.convert(1 + 15 * high, I16))
