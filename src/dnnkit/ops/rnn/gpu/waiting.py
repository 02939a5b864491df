"""A load that waits until another program has stored what it reads, in PTX.

An element that is yet to be written has all its bits set. Each warp repeats its own loads until it finds none. A loop
written in Gluon would be that of the whole program, and take three barriers a turn.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _assembly(size: int, vector: int, count: int) -> str:
    """For `count` elements of `size` bytes, of which each `vector` lie together. Operands are words, then addresses."""
    bits = max(8 * size, 32)
    words = [f"${index}" for index in range(count * size * 8 // bits)]
    addresses = [f"[${len(words) + index}]" for index in range(0, count, vector)]
    if vector * size == 2:
        loads = [f"ld.relaxed.gpu.global.b16 half{index}, {address};" for index, address in enumerate(addresses)]
        loads += [f"mov.b32 {word}, {{half{2 * index}, half{2 * index + 1}}};" for index, word in enumerate(words)]
    else:
        each = len(words) // len(addresses)
        kind = f"v{each}.b{bits}" if each > 1 else f"b{bits}"
        targets = [", ".join(words[index : index + each]) for index in range(0, len(words), each)]
        loads = [
            f"ld.relaxed.gpu.global.{kind} {{{target}}}, {address};" for target, address in zip(targets, addresses)
        ]

    # Some element's top bit is set in (~word - lowest) & word exactly if some element of the word is all ones.
    lowest = 0x00010001 if size == 2 else 1
    tests = [
        f"sub.s{bits} test, {(1 << bits) - 1 - lowest:#x}, {word}; and.b{bits} test, test, {word};"
        f" or.b{bits} found, found, test;"
        for word in words
    ]
    lines = [
        f"{{ .reg .pred again; .reg .b{bits} test, found; .reg .b16 half<{count}>;",
        f"repeat: mov.b{bits} found, 0;",
        *loads,
        *tests,
        f"and.b{bits} found, found, {lowest << 8 * size - 1:#x}; setp.ne.b{bits} again, found, 0;",
        "vote.sync.any.pred again, again, -1; @again bra.uni repeat; }",
    ]
    return "\n".join(lines)


@gluon.constexpr_function
def _constraints(size: int, count: int) -> str:
    results = ["=r"] * (count // 2) if size == 2 else ["=r" if size == 4 else "=l"] * count
    return ",".join(results + ["l"] * count)


@gluon.jit
def load_when_written(pointers: gl.tensor, VECTOR: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    """Each thread has COUNT elements, in aligned runs of VECTOR."""
    SIZE: gl.constexpr = pointers.dtype.element_ty.primitive_bitwidth // 8
    text: gl.constexpr = _assembly(SIZE, VECTOR, COUNT)
    return gl.inline_asm_elementwise(
        text, _constraints(SIZE, COUNT), [pointers], pointers.dtype.element_ty, is_pure=False, pack=COUNT
    )
