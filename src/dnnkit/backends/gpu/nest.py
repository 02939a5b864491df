"""Arrays of any rank and strides, seen together as matrices. The rows are one nest of loops, and the columns another.

Strides are in elements here. A step of a nest has one number, which a kernel takes apart by multiplications.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer
from dnnkit.backends.gpu.grid import Grid, divided, divisors_of
from dnnkit.backends.gpu.views import load_or, load_singly
from dnnkit.core.loops import Loop, merged
from dnnkit.core.spec import ArraySpec


class Nest(NamedTuple):
    count: Any  # of its steps
    sizes: Any  # of its loops, outermost first, as Divisors
    TILE: Any  # the steps in a tile
    VECTOR: Any  # the most that a thread takes side by side, so that arrays of unlike types share one layout


class Matrix(NamedTuple):
    start: Any
    stored: Any  # if not, it is a mere numbering, and a load gives the offsets
    row_steps: Any  # one for each loop of the nest, or just one if its offsets rise evenly
    column_steps: Any
    vector: Any  # the neighbours in memory that one instruction may move
    down: Any  # whether they lie down a column
    plain: Any  # whether Triton can see which way they lie


def loops_over(shape: Sequence[int], dimensions: Iterable[int], steps: Sequence[Sequence[int]]) -> list[Loop]:
    """Those dimensions, outermost first, of arrays that have these strides."""
    return merged(Loop(shape[d], tuple(each[d] for each in steps)) for d in dimensions)


def count_of(loops: Sequence[Loop]) -> int:
    return math.prod(loop.size for loop in loops)


def step_of(stride: int, vector: int, grid: Grid) -> Any:
    return stride if stride in (0, 1) else grid.integer(stride, math.gcd(stride, vector))


def nest_of(loops: Sequence[Loop], tile: int, vector: int, grid: Grid) -> Nest:
    sizes = divisors_of([loop.size for loop in loops] or [1], grid)
    return Nest(grid.integer(count_of(loops), math.gcd(count_of(loops), vector)), sizes, tile, min(vector, tile))


def matrix_of(
    slot: int, spec: ArraySpec | None, column: int, rows: Sequence[Loop], columns: Sequence[Loop], grid: Grid
) -> Matrix:
    """For the array whose strides come at `column` in each loop."""
    own = [merged(Loop(loop.size, (loop.strides[column],)) for loop in loops) for loops in (rows, columns)]
    nearest = [loops[-1].strides[0] or math.inf if loops else math.inf for loops in own]
    inner = int(nearest[1] <= nearest[0])
    vector = 1
    if spec and spec.aligned and nearest[inner] == 1:
        *outer, last = own[inner]
        others = [loop.strides[0] for loop in outer + own[1 - inner]]
        vector = math.gcd(VECTOR_BYTES // spec.dtype.size, *others, last.size if outer else 0)

    def steps(loops: Sequence[Loop], joined: Sequence[Loop]) -> tuple[Any, ...]:
        strides = [loop.strides[column] for loop in loops] if len(joined) > 1 else [loop.strides[0] for loop in joined]
        return tuple(step_of(stride, vector, grid) for stride in strides or [0])

    start = Pointer(slot, spec.dtype, spec.aligned) if spec else 0
    plain = vector > 1 or (nearest[inner] == 1 and len(own[inner]) == 1) or nearest[inner] == math.inf
    return Matrix(start, spec is not None, steps(rows, own[0]), steps(columns, own[1]), vector, not inner, plain)


@triton.jit
def steps_of(nest: Nest, tile: tl.tensor) -> tl.tensor:
    """The numbers of the steps in that tile."""
    return tl.multiple_of(tile * nest.TILE + tl.arange(0, nest.TILE), nest.VECTOR)


@triton.jit
def offsets_along(steps: tl.tuple, nest: Nest, numbers: tl.tensor, VECTOR: tl.constexpr = 1) -> tl.tensor:
    """They come in runs of VECTOR neighbours, which the divisions would hide from Triton."""
    offsets = 0
    for loop in tl.static_range(len(steps) - 1, 0, -1):
        numbers, index = divided(numbers, nest.sizes[loop])
        offsets += index * steps[loop]
    offsets += numbers * steps[0]
    RUN: tl.constexpr = VECTOR if VECTOR < nest.VECTOR else nest.VECTOR
    if len(steps) > 1 and RUN > 1:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, RUN), RUN)
    return offsets


@triton.jit
def offsets_of(matrix: Matrix, rows: Nest, columns: Nest, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Of a tile, from the numbers of its rows and of its columns."""
    down = offsets_along(matrix.row_steps, rows, row, matrix.vector if matrix.down else 1)
    across = offsets_along(matrix.column_steps, columns, column, 1 if matrix.down else matrix.vector)
    return down[:, None] + across[None, :]


@triton.jit
def load(
    matrix: Matrix, offsets: tl.tensor, mask: tl.tensor, other: tl.tensor = 0, POLICY: tl.constexpr = None
) -> tl.tensor:
    """A tile, with `other` where `mask` is false. POLICY is the cache's."""
    offsets, mask = tl.broadcast(offsets, mask)
    if not matrix.stored:
        tile = offsets
    elif matrix.plain:
        tile = load_or(matrix.start + offsets, mask, other, POLICY)
    elif matrix.down:
        tile = load_singly(matrix.start + offsets.trans(), mask.trans(), other).trans()
    else:
        tile = load_singly(matrix.start + offsets, mask, other)
    return tile


@triton.jit
def store(matrix: Matrix, offsets: tl.tensor, tile: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr = None) -> None:
    pointers, mask = tl.broadcast(matrix.start + offsets, mask)
    rounded = tl.broadcast_to(tile.to(matrix.start.dtype.element_ty), pointers.shape)
    if matrix.plain:
        tl.store(pointers, rounded, mask=mask, eviction_policy=POLICY)
    elif matrix.down:
        tl.store(pointers.trans().ravel(), rounded.trans().ravel(), mask=mask.trans().ravel())
    else:
        tl.store(pointers.ravel(), rounded.ravel(), mask=mask.ravel())
