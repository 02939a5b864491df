"""Elements as they lie in memory, and the float32 or float64 vectors that kernels compute on.

16-bit floats travel as integers: given their own types, LLVM would call a C library wherever an instruction is missing.
"""

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import BF16, F16, F32, F64, I8, I16, I32, I64, Type, Value
from dnnkit.core.dtypes import BFLOAT16, DType


def stored_type(dtype: DType) -> Type:
    return ({1: I8, 2: I16, 4: I32, 8: I64} if dtype.is_integer else {2: I16, 4: F32, 8: F64})[dtype.size]


def sum_type(b: Builder, dtype: DType) -> Type:
    """A whole vector of the type that `dtype` accumulates in."""
    return stored_type(dtype.accumulator).times(b.target.lanes(dtype))


def load(b: Builder, dtype: DType, address: Value, count: int | None = None) -> Value:
    """A vector to compute on. Only `count` elements are read, and the other lanes are 0."""
    lanes = b.target.lanes(dtype)
    return widen(b, dtype, b.resize(b.load(stored_type(dtype).times(count or lanes), address), lanes))


def store(
    b: Builder, dtype: DType, value: Value, address: Value, count: int | None = None, *, may_flush: bool = False
) -> None:
    """x86 rounds to bfloat16 in one instruction, for a result that `may_flush` its subnormal numbers to zero."""
    if may_flush and dtype == BFLOAT16 and b.target.bfloat16_dot and b.target.architecture == "x86_64":
        rounded = b.intrinsic(value.type.of(BF16), "x86.avx512bf16.cvtneps2bf16.512", value)
        stored = b.reinterpret(rounded, value.type.of(I16))
    else:
        stored = narrow(b, dtype, value)
    b.store(b.resize(stored, count or value.type.lanes), address)


def widen(b: Builder, dtype: DType, stored: Value) -> Value:
    if dtype.size > 2:
        return stored
    single, word = stored.type.of(F32), stored.type.of(I32)
    if dtype == BFLOAT16:
        return b.reinterpret(b.convert(stored, word) << 16, single)
    if b.target.converts_float16:
        return b.convert(b.reinterpret(stored, stored.type.of(F16)), single)
    bits = b.convert(stored, word)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + b.select(magnitude >= 0x7C00, b.constant(word, 224 << 23), 112 << 23)
    subnormal = b.reinterpret(b.convert(magnitude, single) * 2.0**-24, word)
    return b.reinterpret(b.select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16, single)


def narrow(b: Builder, dtype: DType, value: Value, *, exact: bool = False) -> Value:
    """Rounds to the nearest, with ties to even. An `exact` value is one that `dtype` holds."""
    if dtype.size > 2:
        return value
    short, bits = value.type.of(I16), b.reinterpret(value, value.type.integer)
    if dtype == BFLOAT16:
        if not exact:
            bits = b.select(value.differs(value), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1))
        if short.lanes * 2 < b.target.vector_bytes:
            return b.convert(bits >> 16, short)
        return b.shuffle(b.reinterpret(bits, I16.times(2 * short.lanes)), range(1, 2 * short.lanes, 2))
    if b.target.converts_float16:
        return b.reinterpret(b.convert(value, value.type.of(F16)), short)
    magnitude = bits & 0x7FFFFFFF
    normal = b.at_most((magnitude + (0xFFF - (112 << 23)) + (bits >> 13 & 1)) >> 13, 0x7C00)
    # Beside 0.5, a float32 has exactly the spacing of float16's subnormals.
    subnormal = b.reinterpret(b.math("fabs", value) + 0.5, bits.type) - 0x3F000000
    finite = b.select(magnitude < (113 << 23), subnormal, normal)
    return b.convert(b.select(value.differs(value), 0x7E00, finite) | bits >> 16 & 0x8000, short)
