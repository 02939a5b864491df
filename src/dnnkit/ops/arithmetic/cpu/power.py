"""C's `pow` on vectors, as exp(y * log|x|). That magnifies the logarithm's rounding, so it is done in float64."""

import math

from dnnkit.backends.cpu import lanes, vector_math
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import F64, I64, Value

_MOST_FACTORS = 8
_LEAST_NORMAL = 2.0**-1022


def power(b: Builder, x: Value, y: Value, *, one_exponent: bool) -> Value:
    """With `one_exponent`, every lane of `y` is like the first. Then 0.5 and small whole ones take short cuts."""
    if not one_exponent:
        return _by_registers(b, x, y)
    exponent, result = b.lane(y, 0), b.variable(x)
    for multiplies in b.either((exponent >= 1) & (exponent <= _MOST_FACTORS) & _is_whole(b, exponent)):
        if multiplies:
            with b.loop(b.convert(exponent, I64) - 1):
                result.set(result.get() * x)
            continue
        for is_root in b.either(exponent.equals(0.5)):
            if is_root:
                result.set(b.select(x.equals(-math.inf), math.inf, b.math("sqrt", x + 0)))  # -0 + 0 is +0.
            else:
                result.set(_by_registers(b, x, y))
    return result.get()


def _by_registers(b: Builder, x: Value, y: Value) -> Value:
    """Calls one function for each few registers of float64, since that is long to compile."""
    wide = F64.times(min(x.type.lanes, b.target.vector_bytes // 2))
    name = f"power{wide.lanes}"
    if name not in b.module.functions:
        function = Builder(b.module, name, [wide, wide], wide)
        function.give(_power(function, *function.parameters))
    callee = b.address_of(b.module.functions[name])
    bases, exponents = (lanes.pieces(b, b.convert(each, each.type.of(F64)), wide.lanes) for each in (x, y))
    return b.concatenate([b.convert(b.call(wide, callee, *pair), wide.of(x.type)) for pair in zip(bases, exponents)])


def _power(b: Builder, x: Value, y: Value) -> Value:
    size = b.math("fabs", x)
    root = vector_math.exp(b, y * 0.5 * _log(b, size))  # Its square, unlike `exp`, can be subnormal.
    magnitude = b.select(y.equals(0) | size.equals(1), 1, root * root)
    is_whole = _is_whole(b, y)
    signed = b.select(is_whole & ~_is_whole(b, y * 0.5), b.math("copysign", magnitude, x), magnitude)
    return b.select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)


def _log(b: Builder, x: Value) -> Value:
    """For any x that is not negative."""
    subnormal = x < _LEAST_NORMAL
    found = vector_math.log(b, b.select(subnormal, x * 2.0**64, x))
    found = b.select(subnormal, found - 64 * math.log(2), found)
    return b.select(x.equals(0), -math.inf, b.select(x < math.inf, found, x))


def _is_whole(b: Builder, x: Value) -> Value:
    """An infinity is."""
    size, fractionless = b.math("fabs", x), 2.0 ** (23 if x.type.bits == 32 else 52)
    return (size >= fractionless) | (size + fractionless - fractionless).equals(size)
