"""One pass that computes each element from those in the same place of other arrays, at the speed of memory.

A tile's columns run through `out` in the order of its memory. If an input lies otherwise, its innermost loop becomes
the rows, so that both the loads and the stores use whole cache lines.
"""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import nest
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.blend import Blend, store_blended
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, begin, grid_for
from dnnkit.backends.gpu.nest import Matrix, Nest
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import reaches
from dnnkit.core.integers import ceil_div
from dnnkit.core.loops import Loop, merged
from dnnkit.core.spec import ArraySpec


class Tiling(NamedTuple):
    vectors: int  # of `out`, for each thread
    warps: int

    def __str__(self) -> str:
        return f"{self.vectors} vectors, {self.warps} warps"


TILINGS = Tiling(2, 4), Tiling(1, 4), Tiling(4, 4)  # the best on an H100 first


def program(
    card: Card,
    tiling: Tiling,
    function: Any,
    numbers: Any,
    inputs: Sequence[ArraySpec | tuple[int, ...]],
    out: ArraySpec,
    blend: Blend | None = None,
) -> Program:
    """`function(tiles, numbers)` gives a tile of the result. The slots are the arrays among `inputs`, then `out`.

    An input may be mere strides. Its tile then holds the offsets that they give.
    """
    specs = [each if isinstance(each, ArraySpec) else None for each in (*inputs, out)]
    steps = [each.steps if isinstance(each, ArraySpec) else each for each in (*inputs, out)]
    rows, columns = _rows_and_columns(nest.loops_over(out.shape, out.order, steps))
    vector = VECTOR_BYTES // out.dtype.size
    cells = tiling.vectors * tiling.warps * card.warp_size * vector
    height = min(triton.next_power_of_2(nest.count_of(rows)), 32)
    width = min(triton.next_power_of_2(nest.count_of(columns)), cells // height) if rows else cells
    count = ceil_div(nest.count_of(rows), cells // width) * ceil_div(nest.count_of(columns), width)
    grid = grid_for(card, [*reaches(*specs), count * cells])
    *sources, target = (
        nest.matrix_of(sum(map(bool, specs[:place])), spec, place, rows, columns, grid)
        for place, spec in enumerate(specs)
    )
    arguments = {
        "grid": grid,
        "rows": nest.nest_of(rows, cells // width, vector, grid),
        "columns": nest.nest_of(columns, width, vector, grid),
        "inputs": tuple(_keeping_vectors(source, grid) for source in sources),
        "out": target,
        "blend": blend,
        "numbers": numbers,
        "FUNCTION": function,
    }
    return Program(kernel=_elementwise, arguments=arguments, count=count, warps=tiling.warps)


def _keeping_vectors(source: Matrix, grid: Grid) -> Matrix:
    """For a run that repeats. Triton would fold a constant step of 0 away, and with it the promise of vectors."""
    first, *rest = source.column_steps
    if source.vector == 1 or source.down or not rest or first != 0:
        return source
    return source._replace(column_steps=(grid.integer(0, source.vector), *rest))


def _rows_and_columns(loops: list[Loop]) -> tuple[list[Loop], list[Loop]]:
    for place in range(len(loops[0].strides) if loops else 0):
        nearest = min(loops, key=lambda loop: loop.strides[place] or float("inf"))
        if 0 < nearest.strides[place] < loops[-1].strides[place]:
            at = loops.index(nearest)
            return merged(loops[: at + 1]), loops[at + 1 :]
    return [], loops


@triton.jit
def _elementwise(
    grid: Grid,
    rows: Nest,
    columns: Nest,
    inputs: tl.tuple,
    out: Matrix,
    blend: Blend,
    numbers: tl.tuple,
    FUNCTION: tl.constexpr,
) -> None:
    program, across = begin(grid), tl.cdiv(columns.count, columns.TILE)
    if rows.TILE == 1:  # There is only one row, which saves a division.
        above, before = program * 0, program
    else:
        above, before = program // across, program % across
    row, column = nest.steps_of(rows, above), nest.steps_of(columns, before)
    live = (row < rows.count)[:, None]
    if (before + 1) * columns.TILE <= columns.count:  # With no mask on the columns, any length moves as vectors.
        _tile(rows, columns, inputs, out, blend, numbers, row, column, live, FUNCTION)
    else:
        _tile(rows, columns, inputs, out, blend, numbers, row, column, live & (column < columns.count), FUNCTION)


@triton.jit
def _tile(
    rows: Nest,
    columns: Nest,
    inputs: tl.tuple,
    out: Matrix,
    blend: Blend,
    numbers: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    FUNCTION: tl.constexpr,
) -> None:
    tiles: tl.tuple = ()
    for each in tl.static_range(len(inputs)):
        tiles = tiles + (nest.load(inputs[each], nest.offsets_of(inputs[each], rows, columns, row, column), mask),)
    store_blended(blend, out, nest.offsets_of(out, rows, columns, row, column), FUNCTION(tiles, numbers), mask)
