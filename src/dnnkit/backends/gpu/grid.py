"""How many programs a kernel runs, how they are numbered, and how wide their integers are."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.arguments import Scalar
from dnnkit.backends.gpu.card import Card
from dnnkit.core.integers import ceil_div

ROW = 1 << 22  # programs along the first dimension of a grid; AMD allows 2**32 threads there

# Half the range of a 32-bit integer, which leaves room for the lanes of a tile that overhang an array.
_NARROW_LIMIT = 1 << 30


class Grid(NamedTuple):
    """Every kernel has one, as its argument `grid`, and calls `begin` before it touches memory."""

    wide: Any  # whether indices and offsets are 64-bit
    chained: Any  # whether the kernel may start while the one before it on the stream is ending

    def integer(self, value: int, multiple: int = 1) -> Scalar:
        return Scalar("i64" if self.wide else "i32", value, multiple)


class Divisor(NamedTuple):
    """A run-time number, with what turns a 32-bit division by it into a multiplication."""

    value: Any
    multiplier: Any
    shift: Any


def divisor_of(value: int, grid: Grid) -> Divisor:
    shift = 0 if grid.wide else (value - 1).bit_length()
    multiplier = (1 << 31 + shift) // value + 1
    return Divisor(grid.integer(value), Scalar("i32", 0 if grid.wide else multiplier - (1 << 32)), Scalar("i32", shift))


def divisors_of(sizes: Iterable[int], grid: Grid) -> tuple[Divisor, ...]:
    return tuple(divisor_of(size, grid) for size in sizes)


def is_wide(magnitudes: Iterable[int]) -> bool:
    """`magnitudes` are the largest counts, coordinates and offsets that a kernel computes."""
    return max(magnitudes) >= _NARROW_LIMIT


def grid_for(card: Card, magnitudes: Iterable[int]) -> Grid:
    return Grid(wide=is_wide(magnitudes), chained=card.generation >= 9)


def dimensions(programs: int) -> tuple[int, int, int]:
    """A grid of at least that many programs. Those past the count must find that their tile is empty."""
    rows = ceil_div(programs, ROW)
    return ceil_div(programs, rows), rows, 1


@triton.jit
def begin(grid: Grid) -> tl.tensor:
    """Wait until earlier work on the stream is complete, and give this program's number."""
    if grid.chained:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )
    return as_index(tl.program_id(1), grid) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def as_index(value: tl.tensor, grid: Grid) -> tl.tensor:
    return tl.cast(value, tl.int64 if grid.wide else tl.int32)


@triton.jit
def divided(number: tl.tensor, divisor: Divisor) -> tl.tuple:
    """The quotient and the remainder of a number that is not negative."""
    if divisor.value.dtype == tl.int64:
        quotient = number // divisor.value
    else:
        high = tl.umulhi(number.to(tl.uint32) * 2, divisor.multiplier.to(tl.uint32))
        quotient = (high >> divisor.shift.to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * divisor.value
