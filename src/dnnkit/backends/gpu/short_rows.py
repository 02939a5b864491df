"""Short rows that follow each other without gaps, and whose length is no multiple of a vector.

Memory is read and written as one flat run of vectors. A gather through shared memory hands each thread a whole row,
so that reducing it takes no exchange between threads.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.arguments import Scalar
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.rows import Rows
from dnnkit.core.loops import Loop

_LONGEST = 64
_CELLS = 2048  # in a program


class Packing(NamedTuple):
    total: Any  # of elements in the array
    SIZE: Any  # of a row
    ROWS: Any  # in a program
    CELLS: Any  # in its flat tile
    LANES: Any  # ROWS, as a power of two
    WIDTH: Any  # SIZE, likewise
    RAGGED: Any  # whether the array ends within a vector


def suits(rows: Rows, arrays: int) -> bool:
    """Whether so many of the first arrays are of this kind."""

    def is_even(loops: Sequence[Loop], stride: int) -> bool:
        return len(loops) == 1 and set(loops[0].strides[:arrays]) == {stride}

    dense = is_even(rows.along, 1) and is_even(rows.across, rows.size)
    return (
        dense and rows.size < _LONGEST and rows.size % rows.vector > 0 and all(s.aligned for s in rows.specs[:arrays])
    )


def packing_of(rows: Rows, grid: Grid) -> tuple[Packing, int]:
    """With the number of warps."""
    taken, total = _CELLS // rows.size // rows.vector * rows.vector, rows.count * rows.size
    lanes, width = triton.next_power_of_2(taken), triton.next_power_of_2(rows.size)
    known: Scalar = grid.integer(total, math.gcd(total, rows.vector))
    packing = Packing(known, rows.size, taken, _CELLS, lanes, width, total % rows.vector > 0)
    # With one warp Triton would gather by thousands of shuffles.
    return packing, min(max(lanes // rows.card.warp_size, 2), 4)


@triton.jit
def load(start: tl.tensor, packing: Packing, program: tl.tensor) -> tl.tensor:
    """The program's flat tile."""
    first, cell = program * (packing.ROWS * packing.SIZE), tl.arange(0, packing.CELLS)
    own = cell < packing.ROWS * packing.SIZE
    if packing.RAGGED and first + packing.CELLS <= packing.total:
        flat = tl.load(start + first + cell, mask=own)
    else:
        flat = tl.load(start + first + cell, mask=own & (first + cell < packing.total))
    return flat


@triton.jit
def store(start: tl.tensor, packing: Packing, program: tl.tensor, flat: tl.tensor) -> None:
    first, cell = program * (packing.ROWS * packing.SIZE), tl.arange(0, packing.CELLS)
    own, rounded = cell < packing.ROWS * packing.SIZE, flat.to(start.dtype.element_ty)
    if packing.RAGGED and first + packing.CELLS <= packing.total:
        tl.store(start + first + cell, rounded, mask=own)
    else:
        tl.store(start + first + cell, rounded, mask=own & (first + cell < packing.total))


@triton.jit
def as_columns(flat: tl.tensor, packing: Packing, other: tl.tensor) -> tl.tensor:
    """A tile with a row in each of its LANES columns, and `other` past the end of each."""
    number = tl.arange(0, packing.WIDTH * packing.LANES)
    column, row = number // packing.LANES, tl.minimum(number % packing.LANES, packing.ROWS - 1)
    cells = tl.gather(flat, row * packing.SIZE + tl.minimum(column, packing.SIZE - 1), 0)
    return tl.where(column < packing.SIZE, cells, other).reshape(packing.WIDTH, packing.LANES)


@triton.jit
def spread(values: tl.tensor, packing: Packing) -> tl.tensor:
    """From one value for each row, a flat tile."""
    row = tl.minimum(tl.arange(0, packing.CELLS) // packing.SIZE, packing.ROWS - 1)
    return tl.gather(values.reshape(packing.LANES), row, 0)
