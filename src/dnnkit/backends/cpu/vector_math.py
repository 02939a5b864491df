"""Elementary functions on vectors of float32 or float64, to within a few roundings. NaN gives NaN."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.lanes import by_register
from dnnkit.backends.cpu.values import I16, Value


class _Format(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    largest: float
    exp_terms: int
    erfc_degree: int


_FORMATS = {32: _Format(23, 127, 3.4e38, 6, 9), 64: _Format(52, 1023, 1.7e308, 13, 22)}

# The first part has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = b.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = b.fma(total, x, coefficient)
    return total


@functools.cache
def _exp_series(bits: int) -> list[float]:
    """Of (exp(r) - 1) / r for |r| <= log(2) / 2. For float32, Chebyshev's basis saves a term of Taylor's."""
    terms = _FORMATS[bits].exp_terms
    taylor = [1 / math.factorial(n + 1) for n in range(terms + 3)]
    if bits == 64:
        return taylor[:terms]
    series: Any = np.polynomial.Polynomial(taylor).convert([-0.35, 0.35], np.polynomial.Chebyshev)
    return list(series.truncate(terms).convert(kind=np.polynomial.Polynomial).coef)


def _split_exp(b: Builder, x: Value, halvings: int = 0) -> tuple[Value, Value]:
    """(power, tail), where exp(x) = 2 ** halvings * power * (1 + tail), if that power of two is a normal number."""
    form = _FORMATS[x.type.bits]
    # Beside this number a float has no fraction, so the sum's last bits are the rounded exponent, with its bias.
    shifter = 1.5 * 2**form.mantissa_bits + form.exponent_bias - halvings
    shifted = b.fma(x, 1 / math.log(2), shifter)
    exponent = shifted - shifter
    rest = b.fma(exponent, -_LN2_LOW, b.fma(exponent, -_LN2_HIGH, x))
    power = b.reinterpret(b.reinterpret(shifted, x.type.integer) << form.mantissa_bits, x.type)
    return power, rest * _polynomial(b, rest, _exp_series(x.type.bits))


def _underflow(x: Value) -> float:
    return (2 - _FORMATS[x.type.bits].exponent_bias) * math.log(2)


def exp(b: Builder, x: Value) -> Value:
    """A result below four times the smallest normal number is 0, since subnormals are slow."""
    overflow = (_FORMATS[x.type.bits].exponent_bias + 1.25) * math.log(2)
    half, tail = _split_exp(b, b.clamp(x, _underflow(x), overflow), 1)
    return b.select(x < _underflow(x), 0, b.fma(tail, 2, 2) * half)


def decay(b: Builder, x: Value) -> Value:
    """`exp`, for x <= 0."""
    underflows = x < _underflow(x)
    power, tail = _split_exp(b, x)
    return b.select(underflows, 0, b.fma(tail, power, power))


def expm1(b: Builder, x: Value) -> Value:
    """For x <= 0."""
    power, tail = _split_exp(b, b.at_least(x, _underflow(x)))
    return b.fma(power, tail, power - 1)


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


def estimate_inverse_root(b: Builder, x: Value) -> Value:
    """With AVX-512, and for float32: 1 / sqrt(x) to 14 bits."""
    every_lane = b.constant(I16, -1)
    return by_register(b, x, lambda part: b.intrinsic(part.type, "x86.avx512.rsqrt14.ps.512", part, part, every_lane))


def sigmoid(b: Builder, x: Value) -> Value:
    small = decay(b, -b.math("fabs", x))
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
    tail = t * _polynomial(b, b.fma(t, scale, offset), [c / 2 for c in coefficients]) * decay(b, x * x * -0.5)
    return b.select(x < 0, tail, 1 - tail)
