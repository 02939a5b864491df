"""Functions that Triton lacks, in float32 or float64, built from those that every backend has.

They keep their relative accuracy near zero and in the tails, and give their limits at the infinities.
"""

import triton
import triton.language as tl


@triton.jit
def at_least(x: tl.tensor, least: tl.tensor) -> tl.tensor:
    return tl.maximum(x, least, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clip(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(at_least(x, least), most, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """exp(x) - 1. Near zero, dividing by the logarithm cancels the rounding of the exponential (Kahan)."""
    power = tl.exp(x)
    near_zero = tl.where(power == 1, x, (power - 1) * x / tl.log(power))
    return tl.where(tl.abs(x) < 0.5, near_zero, power - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x), for finite x."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * x / (rounded - 1))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, decay, -decay) / (2 + decay)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """Far below zero 1 + erf cancels, so there it is the density times Laplace's continued fraction."""
    DOUBLE: tl.constexpr = x.dtype == tl.float64
    TAIL: tl.constexpr = 3.5 if DOUBLE else 2.5
    TERMS: tl.constexpr = 36 if DOUBLE else 12
    depth = clip(-x, TAIL, 40.0)  # The density underflows to 0 before 40.
    numerator, denominator = depth, 1.0
    for term in tl.static_range(TERMS, 0, -1):
        numerator, denominator = depth * numerator + term * denominator, numerator
    tail = tl.exp(-0.5 * depth * depth) * (0.3989422804014327 * denominator / numerator)
    return tl.where(x < -TAIL, tail, 0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
