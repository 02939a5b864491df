"""Instructions that LLVM does not find by itself, which each architecture spells its own way: mostly dot products."""

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import BF16, I8, I16, I32, Type, Value


def dot_bfloat16(b: Builder, total: Value, x: Value, y: Value) -> Value:
    """Each lane of `x` and of `y` holds two bfloat16; both products are added to that lane of `total`."""
    on_x86 = b.target.architecture == "x86_64"
    name = "x86.avx512bf16.dpbf16ps.512" if on_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
    pairs = BF16.times(2 * total.type.lanes)
    return b.intrinsic(total.type, name, total, b.reinterpret(x, pairs), b.reinterpret(y, pairs))


def dot_bytes(b: Builder, total: Value, x: Value, w: Value) -> Value:
    """Each lane adds its four products. `w` is signed, and `x` has the type that the target's `byte_dot` names."""
    on_x86 = b.target.architecture == "x86_64"
    name = f"x86.avx512.vpdpbusd.{32 * total.type.lanes}" if on_x86 else "aarch64.neon.sdot.v4i32.v16i8"
    quads = total.type if on_x86 else I8.times(16)  # LLVM 22 upgrades the older x86 signature as it reads it
    return b.intrinsic(total.type, name, total, b.reinterpret(x, quads), b.reinterpret(w, quads))


def dot_words(b: Builder, total: Value, x: Value, w: Value) -> Value:
    """Each lane adds its two products of signed 16-bit integers."""
    x, w = (b.reinterpret(each, I16.times(2 * total.type.lanes)) for each in (x, w))
    if b.target.architecture == "x86_64":
        return total + x86(b, total.type, "pmadd.wd" if b.target.vector_bytes < 64 else "pmaddw.d", x, w)
    return total + _pair_sums(b, *(b.convert(each, x.type.of(I32), signed=True) for each in (x, w)))


def dot_saturating(b: Builder, total: Value, x: Value, w: Value) -> Value:
    """Each 16-bit lane adds its two products of an unsigned and a signed byte. Both additions saturate."""
    return b.math("sadd.sat", total, byte_pairs(b, x, w))


def byte_pairs(b: Builder, x: Value, w: Value) -> Value:
    """For each 16-bit lane, the saturated sum of its two products of an unsigned and a signed byte."""
    size = b.target.vector_bytes
    x, w = (b.reinterpret(each, I8.times(size)) for each in (x, w))
    if b.target.architecture == "x86_64" and size > 16:
        return x86(b, I16.times(size // 2), "pmadd.ub.sw" if size < 64 else "pmaddubs.w", x, w)
    wide = _pair_sums(b, b.convert(x, x.type.of(I32)), b.convert(w, w.type.of(I32), signed=True))
    return b.convert(b.clamp(wide, -32768, 32767), I16.times(size // 2))


def _pair_sums(b: Builder, x: Value, y: Value) -> Value:
    even, odd = (b.shuffle(x * y, range(first, x.type.lanes, 2)) for first in (0, 1))
    return even + odd


def round_to_integers(b: Builder, x: Value) -> Value:
    """With AVX2 or AVX-512, float32 to the nearest integers. NaN and what does not fit give the lowest."""
    if x.type.lanes == 8:
        return b.intrinsic(x.type.integer, "x86.avx.cvt.ps2dq.256", x)
    unmasked = b.constant(x.type.integer, 0), b.constant(I16, -1), b.constant(I32, 4)
    return b.intrinsic(x.type.integer, "x86.avx512.mask.cvtps2dq.512", x, *unmasked)


def x86(b: Builder, returns: Type, name: str, *arguments: Value) -> Value:
    """An integer instruction, at the target's width."""
    pattern = {16: "x86.sse2.{}", 32: "x86.avx2.{}", 64: "x86.avx512.{}.512"}[b.target.vector_bytes]
    return b.intrinsic(returns, pattern.format(name), *arguments)
