"""Elementary functions on vectors of float32 or float64, to within a few roundings. NaN gives NaN."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import Value


class _Format(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    largest: float
    exp_terms: int
    erfc_degree: int


_FORMATS = {32: _Format(23, 127, 3.4e38, 7, 9), 64: _Format(52, 1023, 1.7e308, 13, 22)}

# The first part has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = b.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = b.fma(total, x, coefficient)
    return total


def _split_exp(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    """(half, tail, underflows), where exp(x) = 2 * half * (1 + tail) and `half` is a power of two."""
    form = _FORMATS[x.type.bits]
    lowest, highest = (2 - form.exponent_bias) * math.log(2), (form.exponent_bias + 1.25) * math.log(2)
    clamped = b.clamp(x, lowest, highest)
    # Beside this number a float has no fraction, so the sum's last bits are the rounded exponent.
    shifter = 1.5 * 2**form.mantissa_bits
    shifted = b.fma(clamped, 1 / math.log(2), shifter)
    exponent = shifted - shifter
    rest = b.fma(exponent, -_LN2_LOW, b.fma(exponent, -_LN2_HIGH, clamped))
    tail = rest * _polynomial(b, rest, [1 / math.factorial(n + 1) for n in range(form.exp_terms)])
    half = (b.reinterpret(shifted, x.type.integer) + (form.exponent_bias - 1)) << form.mantissa_bits
    return b.reinterpret(half, x.type), tail, x < lowest


def exp(b: Builder, x: Value) -> Value:
    """A result below four times the smallest normal number is 0, since subnormals are slow."""
    half, tail, underflows = _split_exp(b, x)
    return b.select(underflows, 0, b.fma(tail, 2, 2) * half)


def expm1(b: Builder, x: Value) -> Value:
    """For x <= 0."""
    half, tail, _ = _split_exp(b, x)
    return b.fma(half + half, tail, b.fma(half, 2, -1))


def _log_of_ratio(b: Builder, s: Value, bound: float) -> Value:
    """log((1 + s) / (1 - s)) for |s| <= bound."""
    terms = math.ceil(_FORMATS[s.type.bits].mantissa_bits / (-2 * math.log2(bound)))
    return s * _polynomial(b, s * s, [2 / (2 * n + 1) for n in range(terms)])


def log1p(b: Builder, x: Value) -> Value:
    """For 0 <= x <= 1."""
    return _log_of_ratio(b, x / (x + 2), 1 / 3)


def log(b: Builder, x: Value) -> Value:
    """For positive, normal x. Infinity gives the largest finite number, whose product with 0 is still 0."""
    form, integer = _FORMATS[x.type.bits], x.type.integer
    bits, root_half = b.reinterpret(x, integer), b.reinterpret(b.constant(x.type, math.sqrt(0.5)), integer)
    moved = bits - root_half + (form.exponent_bias << form.mantissa_bits)
    exponent = b.convert((moved >> form.mantissa_bits) - form.exponent_bias, x.type)
    mantissa = b.reinterpret((moved & (1 << form.mantissa_bits) - 1) + root_half, x.type)
    result = b.fma(exponent, math.log(2), _log_of_ratio(b, (mantissa - 1) / (mantissa + 1), 0.172))
    return b.select(x < math.inf, result, b.at_most(x, form.largest))


def sigmoid(b: Builder, x: Value) -> Value:
    small = exp(b, -b.math("fabs", x))
    return b.select(x < 0, small, 1) / (small + 1)


def tanh(b: Builder, x: Value) -> Value:
    less_one = expm1(b, b.math("fabs", x) * -2)
    return b.math("copysign", less_one / (less_one + 2), x)


@functools.cache
def _erfc_fit(bits: int) -> tuple[float, float, list[float]]:
    """erfc(z) * exp(z * z) / t is smooth in t = 1 / (1 + z / 2). Gives its polynomial in `offset + scale * t`."""
    form = _FORMATS[bits]

    def smooth(t: float) -> float:
        z = 2 / t - 2
        return math.erfc(z) * math.exp(z * z) / t

    vanishes = math.sqrt((form.exponent_bias - 6) * math.log(2))
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), form.erfc_degree, [1 / (1 + vanishes / 2), 1])
    offset, scale = fit.mapparms()
    return offset, scale, list(np.polynomial.chebyshev.cheb2poly(fit.coef))


def normal_distribution(b: Builder, x: Value) -> Value:
    """The chance that a standard normal variable is below x, accurate far into the lower tail."""
    offset, scale, coefficients = _erfc_fit(x.type.bits)
    t = 1 / b.fma(b.math("fabs", x), math.sqrt(1 / 8), 1)
    tail = t * _polynomial(b, b.fma(t, scale, offset), [c / 2 for c in coefficients]) * exp(b, x * x * -0.5)
    return b.select(x < 0, tail, 1 - tail)
