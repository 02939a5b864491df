"""LRN with a small window, on blocks that stay in registers.

Going backward, the bases are recomputed for every cell whose window reaches the block. Memory bounds the speed as long
as the block is large beside that rim.
"""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

from collections.abc import Sequence

import triton
import triton.language as tl

from dnnkit.backends.gpu import patches
from dnnkit.backends.gpu.blend import Blend, blend_of
from dnnkit.backends.gpu.blocks import Blocks, Lanes, Patch, Reach, cells_of, groups, passes, singly
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.ops.lrn.gpu import formulas
from dnnkit.ops.lrn.gpu.formulas import Numbers
from dnnkit.ops.lrn.problem import LrnProblem

OUT, X, DY = range(3)  # their places in the layout

Sides = Sequence[tuple[int, int]]  # for each axis, a window's cells before its own and after it


def programs(problem: LrnProblem, blocks: Blocks, sides: Sides) -> list[Program]:
    def around(reaches: Sequence[Reach], sides: Sides) -> tuple[list[Reach], tuple, tuple[int, ...]]:
        """The cells of their windows, the passes that sum those, and their own places among them."""
        windows = [[range(c - a, c + b + 1) for c in reach.cells] for reach, (a, b) in zip(reaches, sides)]
        wider = [reach._replace(cells=cells_of(each)) for reach, each in zip(reaches, windows)]
        own = groups([reach.cells for reach in wider], [singly(reach.cells) for reach in reaches])
        return wider, passes(windows), sum(own, ())

    last = len(problem.arrays) - 1
    shared = {
        "out": blocks.patch(OUT, last, blocks.own),
        "numbers": formulas.numbers_of(problem, blocks.layout.card),
        "blend": blend_of(problem.epilogue, problem.x.dtype),
    }
    if not problem.dy:
        cells, sums, own = around(blocks.own, sides)
        return [blocks.program(_forward, x=blocks.patch(X, 0, cells), sums=sums, own=own, **shared)]
    rim, term_sums, own = around(blocks.own, [each[::-1] for each in sides])
    cells, sums, of_rim = around(rim, sides)
    arrays = {"dy": blocks.patch(DY, 0, rim), "x": blocks.patch(X, 1, cells)}
    tables = {"sums": sums, "of_rim": of_rim, "term_sums": term_sums, "own": own}
    return [blocks.program(_backward, inside=blocks.numbering([0] * len(rim), rim), **arrays, **tables, **shared)]


@triton.jit
def _forward(
    grid: Grid, lanes: Lanes, x: Patch, out: Patch, sums: tl.tuple, own: tl.tuple, numbers: Numbers, blend: Blend
) -> None:
    place = patches.begin_blocks(grid, lanes)
    cells = patches.load(x, place)
    squares = _sums_of_squares(cells, sums)
    y: tl.tuple = ()
    for each in tl.static_range(len(own)):
        y += (cells[own[each]] * formulas.factor(squares[each], numbers),)
    patches.store(out, place, y, blend)


@triton.jit
def _backward(
    grid: Grid,
    lanes: Lanes,
    dy: Patch,
    x: Patch,
    inside: Patch,
    out: Patch,
    sums: tl.tuple,
    of_rim: tl.tuple,
    term_sums: tl.tuple,
    own: tl.tuple,
    numbers: Numbers,
    blend: Blend,
) -> None:
    place = patches.begin_blocks(grid, lanes)
    cells, given, marks = patches.load(x, place), patches.load(dy, place), patches.load(inside, place, -1)
    squares, cells = _sums_of_squares(cells, sums), patches.picked(cells, of_rim)
    directs: tl.tuple = ()
    terms: tl.tuple = ()
    for each in tl.static_range(len(cells)):
        direct, term = formulas.gradients(given[each], cells[each], squares[each], numbers)
        # Outside the array the base may be so small that its power is infinite.
        directs, terms = directs + (direct,), terms + (tl.where(marks[each] == 0, term, 0.0),)
    terms = patches.summed(terms, term_sums)
    dx: tl.tuple = ()
    for each in tl.static_range(len(own)):
        dx += (formulas.gradient(directs[own[each]], cells[own[each]], terms[each], numbers),)
    patches.store(out, place, dx, blend)


@triton.jit
def _sums_of_squares(cells: tl.tuple, sums: tl.tuple) -> tl.tuple:
    squares: tl.tuple = ()
    for each in tl.static_range(len(cells)):
        squares += (cells[each] * cells[each],)
    return patches.summed(squares, sums)
