"""Elementary functions on vectors of float32 or float64, to within a few roundings. NaN gives NaN."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.lanes import by_register, in_step
from dnnkit.backends.cpu.values import I16, I32, Operand, Value


class _Format(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    largest: float
    exp_terms: int
    erfc_degree: int


_FORMATS = {32: _Format(23, 127, 3.4e38, 6, 7), 64: _Format(52, 1023, 1.7e308, 13, 22)}

_POLE = 3.5
_SATURATED = 40  # from here on, a sigmoid is 1 in every type

# The first part has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


def has_avx512(b: Builder, x: Value) -> bool:
    """Whether `x` is whole registers of float32, for the instructions that only AVX-512 has."""
    return b.target.vector_bytes == 64 and x.type.bits == 32 and x.type.lanes % 16 == 0


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = b.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = in_step(b, b.fma(total, x, coefficient))
    return total


@functools.cache
def _exp_series(bits: int, terms: int) -> list[float]:
    """Of (exp(r) - 1) / r for |r| <= log(2) / 2. For float32, Chebyshev's basis saves a term of Taylor's."""
    taylor = [1 / math.factorial(n + 1) for n in range(terms + 3)]
    if bits == 64:
        return taylor[:terms]
    series: Any = np.polynomial.Polynomial(taylor).convert([-0.35, 0.35], np.polynomial.Chebyshev)
    return list(series.truncate(terms).convert(kind=np.polynomial.Polynomial).coef)


class _Split(NamedTuple):
    """exp(x) = 2 ** exponent * (1 + rest * series)."""

    exponent: Value
    power: Value  # 2 ** exponent, halved as asked, if that is a normal number
    rest: Value
    series: Value


def _shifter(x: Value) -> float:
    """Beside this number a float has no fraction, so a sum's last bits are the rounded exponent, with its bias."""
    form = _FORMATS[x.type.bits]
    return 1.5 * (1 << form.mantissa_bits) + form.exponent_bias


def _power_of_two(b: Builder, shifted: Value) -> Value:
    """From an exponent plus `_shifter`."""
    bits = b.reinterpret(shifted, shifted.type.integer)
    return b.reinterpret(bits << _FORMATS[shifted.type.bits].mantissa_bits, shifted.type)


def _split_exp(b: Builder, x: Value, *, halvings: int = 0, quick: bool = False) -> _Split:
    form, quick = _FORMATS[x.type.bits], quick and x.type.bits == 32
    shifter = _shifter(x) - halvings
    shifted = b.fma(x, 1 / math.log(2), shifter)
    exponent = shifted - shifter
    rest = b.fma(exponent, -math.log(2), x) if quick else b.fma(exponent, -_LN2_LOW, b.fma(exponent, -_LN2_HIGH, x))
    power = _power_of_two(b, shifted)
    return _Split(exponent, power, rest, _polynomial(b, rest, _exp_series(x.type.bits, form.exp_terms - quick)))


def _underflow(x: Value) -> float:
    return (2 - _FORMATS[x.type.bits].exponent_bias) * math.log(2)


def overflow(x: Value) -> float:
    """A little more than the largest number whose exponential is finite."""
    return (_FORMATS[x.type.bits].exponent_bias + 1.25) * math.log(2)


def exp(b: Builder, x: Value) -> Value:
    """A result below twice the smallest normal number is 0, since subnormals are slow."""
    _, half, rest, series = _split_exp(b, b.clamp(x, _underflow(x), overflow(x)), halvings=1)
    return b.select(x < _underflow(x), 0, b.fma(rest + rest, series, 2) * half)


def decay(b: Builder, x: Value, *, quick: bool = False) -> Value:
    """`exp`, for x <= 0. With `quick`, float32 takes two steps fewer and is a few roundings less exact."""
    if not has_avx512(b, x):
        vanishes = -_FORMATS[x.type.bits].exponent_bias * math.log(2)  # where the power's bits are all 0
        _, power, rest, series = _split_exp(b, b.at_least(x, vanishes), quick=quick)
        return b.fma(rest, series, 1) * power
    underflows = x < _underflow(x)
    exponent, _, rest, series = _split_exp(b, x, quick=quick)
    mantissa = b.fma(rest, series, 1)

    def scaled(part: Value, by: Value) -> Value:  # which leaves the multipliers free
        return b.intrinsic(
            part.type, "x86.avx512.mask.scalef.ps.512", part, by, part, b.constant(I16, -1), b.constant(I32, 4)
        )

    return b.select(underflows, 0, by_register(b, scaled, mantissa, exponent))


def expm1(b: Builder, x: Value) -> Value:
    """For x <= 0."""
    _, power, rest, series = _split_exp(b, b.at_least(x, _underflow(x)))
    return b.fma(power, rest * series, power - 1)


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
    """If `has_avx512`: 1 / sqrt(x) to 14 bits."""
    every_lane = b.constant(I16, -1)
    return by_register(b, lambda part: b.intrinsic(part.type, "x86.avx512.rsqrt14.ps.512", part, part, every_lane), x)


def sigmoid(b: Builder, x: Value, times: Operand = 1) -> Value:
    """A finite `times` gives 0 where exp(-x) overflows."""
    _, power, rest, series = _split_exp(b, -b.clamp(x, -overflow(x), _SATURATED))
    return times / b.fma(b.fma(rest, series, 1), power, 1)


def tanh(b: Builder, x: Value) -> Value:
    """From exp(2 * x) - 1, as a power of two. A large exponent rounds coarsely, but tanh is flat there."""
    form, scale, x = _FORMATS[x.type.bits], 2 / math.log(2), b.clamp(x, -_SATURATED / 2, _SATURATED / 2)
    shifter = _shifter(x)
    shifted = in_step(b, b.fma(x, scale, shifter))
    fraction = in_step(b, b.fma(x, scale, -(shifted - shifter)))  # Negated differences keep the sign of a zero.
    power = _power_of_two(b, shifted)
    series = [each * math.log(2) ** (n + 1) for n, each in enumerate(_exp_series(x.type.bits, form.exp_terms))]
    less_one = in_step(b, b.fma(power * fraction, _polynomial(b, fraction, series), -(1 - power)))
    return less_one / (less_one + 2)


@functools.cache
def _tail_fit(bits: int) -> tuple[float, float, list[float]]:
    """The normal tail over exp(-x * x / 2) is smooth in t = 1 / (x + _POLE).

    Gives offset, scale, and a polynomial in `offset + scale * t`, which times t is that function.
    """
    form = _FORMATS[bits]

    def smooth(t: float) -> float:
        x = 1 / t - _POLE
        if x < 1.5:
            return math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) / 2 / t
        # Further out that product would magnify the rounding of x, and Laplace's continued fraction does not.
        return 1 / (functools.reduce(lambda rest, n: x + n / rest, range(400, 0, -1), x) * math.sqrt(2 * math.pi) * t)

    vanishes = math.sqrt(2 * (form.exponent_bias - 6) * math.log(2))
    interpolate = functools.partial(
        np.polynomial.Chebyshev.interpolate, deg=form.erfc_degree, domain=[1 / (vanishes + _POLE), 1 / _POLE]
    )
    fit = interpolate(np.vectorize(smooth))
    fit += interpolate(lambda t: np.vectorize(smooth)(t) - fit(t))  # which removes the first one's own rounding
    if bits == 32:  # Few terms lose little to cancellation, so they can take t as it is.
        return 0, 1, list(fit.convert(kind=np.polynomial.Polynomial).coef)
    return *fit.mapparms(), list(np.polynomial.chebyshev.cheb2poly(fit.coef))


def normal_tail(b: Builder, x: Value) -> tuple[Value, Value]:
    """For x >= 0, the chance that a standard normal variable is above x, as a factor and exp(-x * x / 2).

    This is erfc, and stays accurate far into the tail.
    """
    offset, scale, coefficients = _tail_fit(x.type.bits)
    t = 1 / (x + _POLE)
    factor = t * _polynomial(b, b.fma(t, scale, offset) if offset else t, coefficients)
    return factor, decay(b, x * x * -0.5, quick=True)
