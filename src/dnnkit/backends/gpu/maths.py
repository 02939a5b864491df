"""Elementary functions in float32 or float64, built from what every backend has.

They keep their relative accuracy near zero and in the tails, and give their limits at the infinities.
`benchmarks/gpu_ulp.py` measures their error. ROUGH is for a float32 result that will be rounded to 16 bits: it allows a
relative error of 2e-5, and saves the instructions that would keep a kernel from the speed of memory.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2, _LN_2_REST = tl.constexpr(0.6931471824645996), tl.constexpr(-1.904654323148236e-9)  # as two float32
_LN_2_SHORT, _LN_2_SHORT_REST = tl.constexpr(0.693359375), tl.constexpr(-2.1219444005469058e-4)  # exact in products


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
        x = clip(x, -750.0, 750.0)
        exponent = tl.floor(x * _LOG2_E + 0.5)
        rest = x - exponent * _LN_2_SHORT - exponent * _LN_2_SHORT_REST
        high = _polynomial(rest, (1 / 40320, 1 / 362880, 1 / 3628800, 1 / 39916800, 1 / 479001600, 1 / 6227020800))
        series = _polynomial(rest, (1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040, high))
        power = _scaled(1 + (rest + rest * rest * series), exponent.to(tl.int32))
    elif ROUGH:
        power = tl.exp2(x * _LOG2_E)
    else:
        x = clip(x, -110.0, 110.0)
        t = x * _LOG2_E
        power = tl.exp2(t) * (1 + tl.fma(t, -_LN_2_REST, tl.fma(t, -_LN_2, x)))
    return power


@triton.jit
def _scaled(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """x * 2 ** exponent in float64. In two steps, it can overflow or become subnormal."""
    half = exponent >> 1
    first, second = (half + 1023).to(tl.int64) << 52, (exponent - half + 1023).to(tl.int64) << 52
    return x * first.to(tl.float64, bitcast=True) * second.to(tl.float64, bitcast=True)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """With x = 2 ** exponent * (1 + f) for the least |f|, log(1 + f) is 2 * atanh(s), where s = f / (2 + f)."""
    if x.dtype == tl.float64:
        exponent, f = _split(x, tl.int64, 52, 2.0**-1022, 0x3FE6A09E667F3BCD)
    else:
        exponent, f = _split(x, tl.int32, 23, 2.0**-126, 0x3F3504F3)
    s = f / (2 + f)
    if x.dtype == tl.float64:
        series = _polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9, 2 / 11, 2 / 13, 2 / 15, 2 / 17, 2 / 19, 2 / 21))
    else:
        series = _polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9))
    # 2 * s is f - s * f, which keeps the division's error out of the leading term.
    found = exponent * _LN_2_SHORT + (f + (exponent * _LN_2_SHORT_REST - s * (f - s * s * series)))
    return tl.where(x > 0, tl.where(x == float("inf"), x, found), tl.where(x == 0, float("-inf"), float("nan")))


@triton.jit
def _split(
    x: tl.tensor, INTEGER: tl.constexpr, MANTISSA: tl.constexpr, LEAST_NORMAL: tl.constexpr, ROOT_HALF: tl.constexpr
) -> tl.tuple:
    """The exponent and f of `log`. ROOT_HALF is the bits of sqrt(1 / 2)."""
    subnormal = x < LEAST_NORMAL
    bits = tl.where(subnormal, x * 2.0**64, x).to(INTEGER, bitcast=True)
    exponent = (bits - ROOT_HALF) >> MANTISSA
    mantissa = (bits - (exponent << MANTISSA)).to(x.dtype, bitcast=True)
    return (exponent.to(tl.int32) - tl.where(subnormal, 64, 0)).to(x.dtype), mantissa - 1


@triton.jit
def expm1(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    """exp(x) - 1. In float64, dividing by the logarithm cancels the rounding of the exponential (Kahan)."""
    power = exp(x, ROUGH)
    if x.dtype == tl.float64:
        near_zero = tl.where(power == 1, x, (power - 1) * x / log(power))
    else:
        high = _polynomial(x, (1.3885482e-3, 1.9839265e-4, 2.5357234e-5, 2.8049008e-6))
        near_zero = x + x * x * _polynomial(x, (0.5, 0.16666667, 0.041666728, 0.008333324, high))
    return tl.where(tl.abs(x) < 1, near_zero, power - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x), for finite x."""
    rounded = 1 + x
    return log(rounded) + (x - (rounded - 1)) / rounded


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

    That factor is a polynomial in 1 / (1 + c |x|).
    """
    if x.dtype == tl.float64:
        depth = clip(tl.abs(x), 0.0, 39.0)
        t = 1 / (depth + 5)
        u = (depth - 5) * t
        high = _polynomial(u, (-6.667529339e-8, -1.061827417e-8, 7.630410418e-9, 2.224938768e-9))
        high = _polynomial(u, (-2.77032094415e-6, -3.3749652035e-7, 4.3443907264e-7, 4.375841598e-8, high))
        high = _polynomial(u, (-5.937586616736e-5, -4.976285316503e-5, 1.668170360977e-5, 3.98118274153e-6, high))
        high = _polynomial(u, (-2.993376769094473e-3, -7.978693748911934e-4, 5.44899062695852e-4, high))
        high = _polynomial(
            u, (-0.3135331566712971, 0.1650203661705007, -0.06911863870647982, 0.020795066797569855, high)
        )
        factor = _polynomial(u, (0.769193049750063, -0.6653825028900567, 0.49530561596997413, high))
    else:
        t = reciprocal(1 + 0.3125 * tl.abs(x), ROUGH)
        if ROUGH:
            factor = _polynomial(t, (0.12479694, 0.12226232, 0.12998149, 0.025691563, 0.16927578, -0.072011024))
        else:
            high = _polynomial(t, (-0.049884886, 0.20986079, -0.19959909, 0.06752805, -6.8673925e-3))
            factor = _polynomial(t, (0.12463311, 0.12545367, 0.105385415, 0.123490386, high))
    tail = gaussian(x, ROUGH) * t * factor
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _polynomial(x: tl.tensor, coefficients: tl.tuple) -> tl.tensor:
    """Lowest power first. Those given as decimals are minimax or Chebyshev fits."""
    total = coefficients[len(coefficients) - 1] * x + coefficients[len(coefficients) - 2]
    for power in tl.static_range(len(coefficients) - 3, -1, -1):
        total = total * x + coefficients[power]
    return total
