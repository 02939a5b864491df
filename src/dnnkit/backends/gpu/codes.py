"""Rounding floats to integer codes inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def to_codes(scaled: tl.tensor, zero_point: tl.tensor, CODE: tl.constexpr, RELU: tl.constexpr) -> tl.tensor:
    """Ties go to even, the zero point is added, and the result saturates. NaN gives the lowest code that is allowed."""
    WIDE: tl.constexpr = CODE.primitive_bitwidth == 32 or scaled.dtype == tl.float64
    REAL: tl.constexpr = tl.float64 if WIDE else tl.float32
    lowest = tl.full((), CODE.get_int_min_value(), REAL) - zero_point.to(REAL)
    highest = tl.full((), CODE.get_int_max_value(), REAL) - zero_point.to(REAL)
    clipped = tl.minimum(tl.maximum(scaled.to(REAL), 0.0 if RELU else lowest), highest)
    # Floats of this size are 1 apart, so the addition rounds, and leaves the integer in the low bits.
    shifted = clipped + tl.full((), 1.5 * 2.0 ** (52 if WIDE else 23), REAL)
    return (shifted.to(tl.int64 if WIDE else tl.int32, bitcast=True).to(tl.int32) + zero_point).to(CODE)
