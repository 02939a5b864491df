"""Elementary functions in float32 or float64, built from what every backend has.

They keep their relative accuracy near zero and in the tails, and give their limits at the infinities.
`benchmarks/gpu_ulp.py` measures their error. ROUGH is for a float32 result that will be rounded to 16 bits: it allows a
relative error of 2e-5, and saves the instructions that would keep a kernel from the speed of memory.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2, _LN_2_REST = tl.constexpr(0.6931471824645996), tl.constexpr(-1.904654323148236e-9)  # as two float32


@triton.jit
def at_least(x: tl.tensor, least: tl.tensor) -> tl.tensor:
    return tl.maximum(x, least, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clip(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(at_least(x, least), most, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def exp(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    """The hardware has only 2 ** t in float32, where rounding t costs as many ulp as t is large. That is put back."""
    if x.dtype == tl.float64:
        power = tl.exp(x)
    elif ROUGH:
        power = tl.exp2(x * _LOG2_E)
    else:
        x = clip(x, -110.0, 110.0)
        t = x * _LOG2_E
        power = tl.exp2(t) * (1 + tl.fma(t, -_LN_2_REST, tl.fma(t, -_LN_2, x)))
    return power


@triton.jit
def expm1(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    """exp(x) - 1. In float64, dividing by the logarithm cancels the rounding of the exponential (Kahan)."""
    power = exp(x, ROUGH)
    if x.dtype == tl.float64:
        near_zero = tl.where(power == 1, x, (power - 1) * x / tl.log(power))
    else:
        high = _polynomial(x, (1.3885482e-3, 1.9839265e-4, 2.5357234e-5, 2.8049008e-6))
        near_zero = x + x * x * _polynomial(x, (0.5, 0.16666667, 0.041666728, 0.008333324, high))
    return tl.where(tl.abs(x) < 1, near_zero, power - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x), for finite x."""
    rounded = 1 + x
    return tl.log(rounded) + (x - (rounded - 1)) / rounded


@triton.jit
def softplus(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    """log(1 + exp(x))."""
    decay = exp(-tl.abs(x), ROUGH)
    if x.dtype == tl.float64:
        excess = log1p(decay)
    else:
        high = _polynomial(decay, (-0.15399258, 0.10756377, -0.058424562, 0.020614207, -3.4102488e-3))
        excess = decay + decay * decay * _polynomial(decay, (-0.4999994, 0.3333076, -0.24961342, 0.19710182, high))
    return at_least(x, 0.0) + excess


@triton.jit
def reciprocal(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    """For positive x. A division takes six instructions, and this way two."""
    if ROUGH:
        root = tl.rsqrt(x)
        inverse = root * root
    else:
        inverse = 1 / x
    return inverse


@triton.jit
def sigmoid(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    return reciprocal(1 + exp(-x, ROUGH), ROUGH)


@triton.jit
def tanh(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    if x.dtype == tl.float64:
        decay = expm1(-2 * tl.abs(x))
        y = tl.where(x < 0, decay, -decay) / (2 + decay)
    else:
        # The exponential counts for less as its error grows, so the rough one serves.
        far = 1 - 2 * reciprocal(1 + tl.exp2(tl.abs(x) * (2 * _LOG2_E)), ROUGH)
        near = x + x * (x * x * _polynomial(x * x, (-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203)))
        y = tl.where(tl.abs(x) < 0.625, near, tl.where(x < 0, -far, far))
    return y


@triton.jit
def gaussian(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    """exp(-x ** 2 / 2). The rounding of the square is put back, as in `exp`."""
    if ROUGH:
        height = tl.exp2(x * x * (-0.5 * _LOG2_E))
    else:
        x = clip(x, -40.0, 40.0)  # It underflows to 0 before then.
        square = x * x
        height = exp(-0.5 * square) * (1 - 0.5 * tl.fma(x, x, -square))
    return height


@triton.jit
def normal_cdf(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    """(1 + erf(x / sqrt(2))) / 2, which cancels below zero. So the tail is the gaussian times a slow factor.

    In float32 that factor is a polynomial in 1 / (1 + c |x|), and in float64 Laplace's continued fraction.
    """
    if x.dtype == tl.float64:
        depth = clip(-x, 2.5, 40.0)
        numerator, denominator = depth, 1.0
        for term in tl.static_range(64, 0, -1):
            numerator, denominator = depth * numerator + term * denominator, numerator
        tail = gaussian(x) * (0.3989422804014327 * denominator / numerator)
        share = tl.where(x < -2.5, tail, 0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    else:
        t = reciprocal(1 + 0.3125 * tl.abs(x), ROUGH)
        if ROUGH:
            factor = _polynomial(t, (0.12479694, 0.12226232, 0.12998149, 0.025691563, 0.16927578, -0.072011024))
        else:
            high = _polynomial(t, (-0.049884886, 0.20986079, -0.19959909, 0.06752805, -6.8673925e-3))
            factor = _polynomial(t, (0.12463311, 0.12545367, 0.105385415, 0.123490386, high))
        tail = gaussian(x, ROUGH) * t * factor
        share = tl.where(x < 0, tail, 1 - tail)
    return share


@triton.jit
def _polynomial(x: tl.tensor, coefficients: tl.tuple) -> tl.tensor:
    """Lowest power first. Those here are minimax fits for float32."""
    total = coefficients[len(coefficients) - 1]
    for power in tl.static_range(len(coefficients) - 2, -1, -1):
        total = total * x + coefficients[power]
    return total
