"""The Fourier transform of a real tile, in place, with a channel in each lane.

Along its first axis of N cells the tile is a polynomial modulo t**N + 1, which for real numbers is a complex one modulo
t**(N/2) - i. So the first half of the tile is the real part and the second the imaginary, and nothing is redundant.
Each pass splits every modulus t**(r*m) - c into r of degree m. Frequencies come out in no useful order, which
products do not mind. The second-level cache bounds the speed.
"""

import cmath
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I64, POINTER, VOID, Value
from dnnkit.core.arrays import numpy_address
from dnnkit.core.dtypes import DType
from dnnkit.ops.conv.cpu.group_tile import spread

# Each with the cycles that its pass takes for a cell. Larger ones gain nothing: their legs overflow a set of the cache.
RADICES = {4: 2.4, 2: 1.9, 6: 3.2, 3: 2.2, 5: 3.1}


class Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def plus_scaled(self, other: "Complex", factor: float) -> "Complex":
        return Complex(*(part.builder.fma(part, factor, start) for part, start in zip(other, self)))

    def times(self, real: Value | float, imag: Value | float) -> "Complex":
        b = self.real.builder
        return Complex(b.fma(-self.imag, imag, self.real * real), b.fma(self.real, imag, self.imag * real))

    def turned(self, step: int, steps: int) -> "Complex":
        """By so many steps of a whole turn."""
        if 4 * step % steps:
            root = cmath.exp(2j * math.pi * step / steps)
            return self.times(root.real, root.imag)
        return self if step == 0 else Complex(-self.imag, self.real).turned(4 * step // steps - 1, 4)


def add_correlation(total: Complex, x: Complex, y: Complex) -> Complex:
    """total + x times the conjugate of y."""
    fma = x.real.builder.fma
    real = fma(x.imag, y.imag, fma(x.real, y.real, total.real))
    return Complex(real, fma(-x.real, y.imag, fma(x.imag, y.real, total.imag)))


def _at_roots(values: Sequence[Complex]) -> list[Complex]:
    """The polynomial with these coefficients, at each root of unity."""
    count, (first, *rest) = len(values), values
    if count % 2 == 0:
        odd = (value.turned(index, count) for index, value in enumerate(_at_roots(values[1::2])))
        pairs = list(zip(_at_roots(values[::2]), odd))
        return [x.plus(y) for x, y in pairs] + [x.minus(y) for x, y in pairs]
    pairs = list(zip(rest[: count // 2], reversed(rest)))
    sums, differences = [x.plus(y) for x, y in pairs], [x.minus(y) for x, y in pairs]
    results = [functools.reduce(Complex.plus, sums, first)] * count
    for root in range(1, count // 2 + 1):
        turns = [cmath.exp(2j * math.pi * root * power / count) for power in range(1, count // 2 + 1)]
        even, skew = first, Complex(*(part * turns[0].imag for part in differences[0]))
        for total, turn in zip(sums, turns):
            even = even.plus_scaled(total, turn.real)
        for difference, turn in zip(differences[1:], turns[1:]):
            skew = skew.plus_scaled(difference, turn.imag)
        results[root], results[-root] = even.plus(skew.turned(1, 4)), even.minus(skew.turned(1, 4))
    return results


def cycles_a_cell(passes: Sequence[int]) -> float:
    return math.fsum(RADICES[radix] for radix in passes)


@functools.cache
def radices(size: int) -> tuple[int, ...] | None:
    """The cheapest whose product is `size`, or None. Those of 4 come first, while the runs are long powers of two."""
    found = [(radix, *rest) for radix in RADICES if size % radix == 0 and (rest := radices(size // radix)) is not None]
    return () if size == 1 else min(found, key=cycles_a_cell, default=None)


def complex_shape(shape: Sequence[int]) -> list[int]:
    """Of the axes that are transformed."""
    first, *rest = (size for size in shape if size > 1)
    return [first // 2, *rest]


class _Pass(NamedTuple):
    radix: int
    repeats: int  # of the whole axis
    moduli: int
    run: int  # the bytes from one coefficient of a butterfly to the next
    twiddles: int  # an address


class Schedule(NamedTuple):
    """The passes for one shape of tile. Kernels read them at run time, so a new shape compiles nothing."""

    arguments: dict[str, int]
    kept: list[np.ndarray]

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(shape: tuple[int, ...], dtype: DType, vector_bytes: int) -> "Schedule":
        sizes, passes, kept = complex_shape(shape), [], []
        for axis, size in enumerate(sizes):
            turns = np.array([0.25 if axis == 0 else 0.0])  # the constant of each modulus, as a share of the circle
            for radix in radices(size) or ():
                angles = turns[:, None] / radix * np.arange(1, radix)
                kept.append(np.exp(2j * np.pi * angles).view(np.float64).astype(dtype.numpy))
                run = math.prod(sizes[axis:]) // (len(turns) * radix) * vector_bytes
                passes.append(_Pass(radix, math.prod(sizes[:axis]), len(turns), run, numpy_address(kept[-1])))
                turns = ((turns[:, None] + np.arange(radix)) / radix).ravel()
        kept.append(np.array(passes, np.int64))
        arguments = {"fft.table": numpy_address(kept[-1]), "fft.passes": len(passes)}
        return Schedule(arguments | {"fft.half": math.prod(sizes) * vector_bytes}, kept)


class Transform:
    """The forward and inverse functions of one kernel. The inverse gives its tile times the number of frequencies."""

    def __init__(self, b: KernelBuilder, dtype: DType) -> None:
        self._b, self._type, self._half = b, floats.sum_type(b, dtype), b.argument("fft.half")
        self._functions = [self._function(inverse=inverse) for inverse in (False, True)]

    def forward(self, tile: Value) -> None:
        self._call(self._functions[0], tile)

    def inverse(self, spectrum: Value) -> None:
        self._call(self._functions[1], spectrum)

    def load(self, address: Value) -> Complex:
        return Complex(*(self._b.load(self._type, each) for each in self._parts(address)))

    def load_lane(self, address: Value) -> Complex:
        """One channel's, in every lane."""
        b, type = self._b, self._type
        return Complex(*(b.broadcast(b.load(type.times(0), each), type.lanes) for each in self._parts(address)))

    def load_spread(self, address: Value, width: int, channels: int, channel: int) -> Complex:
        """For groups of so many channels that share a vector: that channel of each, in `width` lanes."""
        return Complex(*(spread(self._b, part, width, channels, channel) for part in self.load(address)))

    def store(self, value: Complex, address: Value) -> None:
        for part, each in zip(value, self._parts(address)):
            self._b.store(part, each)

    def _parts(self, address: Value) -> tuple[Value, Value]:
        return address, address + self._half

    def _call(self, function: Builder, tile: Value) -> None:
        b = self._b
        b.call(
            VOID, b.address_of(function), tile, self._half, b.argument("fft.table", POINTER), b.argument("fft.passes")
        )

    def _function(self, *, inverse: bool) -> Builder:
        b = Builder(self._b.module, "inverse" if inverse else "forward", [POINTER, I64, POINTER, I64])
        tile, half, table, passes = b.parameters
        with b.loop(passes) as index:
            entry = table + (passes - 1 - index if inverse else index) * (8 * len(_Pass._fields))
            radix, repeats, moduli, run = (b.load(I64, entry + 8 * field) for field in range(4))
            for each in RADICES:
                with b.when(radix.equals(each)), b.loop(repeats) as repeat, b.loop(moduli) as modulus:
                    twiddles = b.load(POINTER, entry + 32) + modulus * ((each - 1) * self._type.bits // 4)
                    start = tile + (repeat * moduli + modulus) * each * run
                    with b.loop(run, b.target.vector_bytes) as offset:
                        legs = [
                            (start + (offset + leg * run), start + (offset + leg * run + half)) for leg in range(each)
                        ]
                        self._butterfly(b, legs, twiddles, inverse=inverse)
        return b

    def _butterfly(self, b: Builder, legs: list[tuple[Value, Value]], twiddles: Value, *, inverse: bool) -> None:
        """The inverse is the forward steps in reverse, with the real and imaginary parts in each other's places."""
        type, legs = self._type, [leg[::-1] if inverse else leg for leg in legs]

        def twiddled(values: list[Complex]) -> list[Complex]:
            numbers = range(2 * len(values) - 2)
            parts = [b.broadcast(b.load(type.times(0), twiddles + n * type.bits // 8), type.lanes) for n in numbers]
            return [values[0], *(value.times(*root) for value, *root in zip(values[1:], parts[::2], parts[1::2]))]

        values = [Complex(*(b.load(type, address) for address in leg)) for leg in legs]
        for value, leg in zip(twiddled(_at_roots(values)) if inverse else _at_roots(twiddled(values)), legs):
            for part, address in zip(value, leg):
                b.store(part, address)
