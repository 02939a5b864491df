"""8-bit codes inside a kernel.

Triton multiplies only int8, so a uint8 code and its zero point are both lowered by 128, which keeps their difference.
With x and w so lowered, and their zero points a and b, a sum of n terms is

    sum((x - a) * (w - b)) = sum(x * w) + sum(~x * b) + n * b * (a + 1) - a * sum(w)

since ~x is -x - 1. Tensor cores take the first two sums, and the second only for asymmetric weights, whose b is not 0.
Neither can pass int32 unless the whole could. The rest is one number for each filter.
"""

import triton
import triton.language as tl


@triton.jit
def lowered(value: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """A code or a zero point of that type, as the int32 value of its int8 counterpart."""
    return value.to(tl.int32) - (128 if CODE.is_uint8() else 0)


@triton.jit
def as_int8(codes: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """A tile of codes, lowered."""
    result = codes.to(tl.int8, bitcast=True)
    if codes.dtype == tl.uint8:
        result = _flipped(result, -128, PTX)
    return result


@triton.jit
def complement(codes: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _flipped(codes, -1, PTX)


@triton.jit
def _flipped(codes: tl.tensor, BITS: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Triton would take each register apart into its four bytes."""
    bits = tl.full(codes.shape, BITS, tl.int8)
    if PTX:
        result = tl.inline_asm_elementwise("xor.b32 $0, $1, $2;", "=r,r,r", [codes, bits], tl.int8, True, pack=4)
    else:
        result = codes ^ bits
    return result
