"""Integer codes: rounding floats to them, and widening them. Ties go to even, and NaN gives the lowest code."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.instructions import round_to_integers, x86
from dnnkit.backends.cpu.values import F64, I8, I16, I32, Value
from dnnkit.core.dtypes import DType


def from_codes(b: Builder, stored: Value, dtype: DType) -> Value:
    """As 32-bit integers."""
    return b.convert(stored, stored.type.of(I32), signed=dtype.limits[0] < 0)


def to_codes(b: Builder, scaled: Value, zero_point: Value, dtype: DType) -> Value:
    """rint(scaled) + zero_point, saturated, as stored. The zero point is a vector of 32-bit integers."""
    if dtype.size == 4:
        scaled = b.convert(scaled, scaled.type.of(F64))
    lowest, highest = (limit - b.convert(zero_point, scaled.type) for limit in dtype.limits)
    clamped = b.at_most(b.select(scaled > lowest, scaled, lowest), highest)
    # Beside this number a float has no fraction, so the sum's last bits are the rounded integer.
    bits = b.reinterpret(clamped + 1.5 * 2 ** (23 if scaled.type.bits == 32 else 52), scaled.type.integer)
    stored = scaled.type.of(I32 if dtype.size == 4 else I8)
    return b.convert(bits, stored) + b.convert(zero_point, stored)


class ZeroPoint(NamedTuple):
    """In every lane of a vector, at each width. It is made once, outside the loops that use it."""

    integers: Value
    words: Value
    bytes: Value

    @classmethod
    def of(cls, b: Builder, integers: Value) -> Self:
        zero, lanes = b.lane(integers, 0), integers.type.lanes
        return cls(integers, *(b.broadcast(b.convert(zero, type), lanes * 32 // type.bits) for type in (I16, I8)))


def to_bytes(
    b: Builder,
    scaled: Sequence[Value],
    zero_point: ZeroPoint,
    dtype: DType,
    *,
    relu: bool = False,
    interleave: bool = False,
) -> Value:
    """`to_codes` of up to four vectors of float32, one after the other. x86 saturates them as it packs them.

    With `interleave`, lane 0 of each comes first, then lane 1 of each.
    """
    lanes = scaled[0].type.lanes
    order = sorted(itertools.product(range(len(scaled)), range(lanes)), key=lambda pair: pair[interleave])
    if b.target.architecture != "x86_64" or lanes < 8:
        floored = [b.select(each > 0, each, 0) if relu else each for each in scaled]
        whole = b.concatenate([to_codes(b, each, zero_point.integers, dtype) for each in floored])
        return b.shuffle(whole, [v * lanes + lane for v, lane in order])

    words, codes = I16.times(2 * lanes), I8.times(4 * lanes)
    rounded = [round_to_integers(b, b.at_most(each, 32767)) for each in scaled]
    halves = [
        x86(b, words, "packssdw", rounded[i], rounded[min(i + 1, len(rounded) - 1)]) for i in range(0, len(rounded), 2)
    ]
    halves = [b.math("sadd.sat", half, zero_point.words) for half in halves]
    signed = dtype.limits[0] < 0
    packed = x86(b, codes, "packsswb" if signed else "packuswb", halves[0], halves[-1])
    if relu:
        packed = b.math("smax" if signed else "umax", packed, zero_point.bytes)
    # Packing works within each 16 bytes, and leaves four lanes of each vector there.
    if not interleave:  # which LLVM makes one instruction only if it is told of the fours
        fours = b.shuffle(b.reinterpret(packed, I32.times(lanes)), [lane + v for v, lane in order[::4]])
        return b.reinterpret(fours, I8.times(len(order)))
    return b.shuffle(packed, [lane // 4 * 16 + v * 4 + lane % 4 for v, lane in order])
