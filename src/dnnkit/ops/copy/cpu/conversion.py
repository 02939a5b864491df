"""Vectors of one type to vectors of another, both as they are stored."""

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import F32, F64, I8, I32, Value
from dnnkit.core.dtypes import BOOLEAN, DType


def converted(b: Builder, stored: Value, source: DType, result: DType) -> Value:
    if source == result:
        return stored
    value, wanted = stored if source.is_integer else floats.widen(b, source, stored), floats.stored_type(result)
    if result == BOOLEAN:
        return b.convert(value.differs(0), value.type.of(I8))
    if result.is_integer:
        if source.is_integer:
            return b.convert(value, value.type.of(wanted), signed=source.limits[0] < 0)
        return _saturated(b, value, result)
    if source.is_integer and source.size == 1:
        value = b.convert(b.convert(value, value.type.of(I32), signed=source.limits[0] < 0), value.type.of(F32))
    if result.size > 2:
        return b.convert(value, value.type.of(wanted))
    single = value if value.type.element == F32.element else _rounded_to_odd(b, b.convert(value, value.type.of(F64)))
    return floats.narrow(b, result, single)


def _saturated(b: Builder, x: Value, result: DType) -> Value:
    (lowest, highest), stored = result.limits, x.type.of(floats.stored_type(result))
    x = b.at_least(b.select(x.equals(x), x, 0), lowest)
    if result.size == 1:
        return b.convert(b.convert(b.at_most(x, highest), x.type.of(I32)), stored)
    return b.select(x >= highest + 1, highest, b.convert(x, stored))  # The highest itself may be no float.


def _rounded_to_odd(b: Builder, x: Value) -> Value:
    """A float32 whose last bit says whether anything was cut off, so that rounding it again equals rounding once."""
    nearest = b.convert(x, x.type.of(F32))
    back, bits = b.convert(nearest, x.type), b.reinterpret(nearest, nearest.type.integer)
    overshot, inexact = b.math("fabs", back) > b.math("fabs", x), back.differs(x)
    return b.reinterpret(bits - b.convert(overshot, bits.type) | b.convert(inexact, bits.type), nearest.type)
