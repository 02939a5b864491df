"""The sigmoid and tanh of a cell's gates, in half the operations of the general ones. NaN gives NaN.

Both come from one power of two, whose exponent is rounded once. That costs a tiny sigmoid a few more roundings of
relative error, which a gate cannot show; tanh stays exact to a few roundings near 0.
"""

import functools
import math

import numpy as np

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.lanes import in_step
from dnnkit.backends.cpu.values import Value

_FORMATS = {32: (23, 127, 4), 64: (52, 1023, 10)}  # the mantissa's bits, the exponent's bias, and the fit's degree


def sigmoid(b: Builder, x: Value) -> Value:
    """The highest exponent is that of infinity, so a closed gate is exactly 0."""
    bias = _FORMATS[x.type.bits][1]
    whole, fraction, slope = _power_of_two(b, x * -math.log2(math.e), bias + 1)
    return 1 / in_step(b, b.fma(whole, in_step(b, b.fma(fraction, slope, 1)), 1))


def tanh(b: Builder, x: Value) -> Value:
    whole, fraction, slope = _power_of_two(b, x * (2 * math.log2(math.e)), 64)
    less_one = in_step(b, b.fma(whole * fraction, slope, whole - 1))
    return less_one / (less_one + 2)


def _power_of_two(b: Builder, exponent: Value, highest: int) -> tuple[Value, Value, Value]:
    """(whole, fraction, slope), where the power is whole * (1 + fraction * slope)."""
    mantissa_bits, bias, degree = _FORMATS[exponent.type.bits]
    exponent = in_step(b, b.clamp(exponent, -64, highest))
    shifter = 1.5 * 2**mantissa_bits + bias  # Beside it a float has no fraction, and its last bits are an exponent.
    shifted = in_step(b, exponent + shifter)
    fraction, (*lower, top) = in_step(b, exponent - in_step(b, shifted - shifter)), _fit(degree)
    slope = b.constant(exponent.type, top)
    for coefficient in reversed(lower):
        slope = in_step(b, b.fma(slope, fraction, coefficient))
    return b.reinterpret(b.reinterpret(shifted, exponent.type.integer) << mantissa_bits, exponent.type), fraction, slope


@functools.cache
def _fit(degree: int) -> list[float]:
    """(2 ** f - 1) / f for f from -1/2 to 1/2: its Taylor series, economized by Chebyshev's polynomials."""
    series = [(math.log(2) / 2) ** n * math.log(2) / math.factorial(n + 1) for n in range(degree + 6)]
    shortened = np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.poly2cheb(series)[: degree + 1])
    return [float(coefficient) * 2**n for n, coefficient in enumerate(shortened)]
