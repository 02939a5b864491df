"""LRN with any window, by loops over its cells. Loads bound the speed, and going backward their number is squared."""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import patches
from dnnkit.backends.gpu.blend import Blend, blend_of
from dnnkit.backends.gpu.blocks import Blocks, Lanes, Patch
from dnnkit.backends.gpu.grid import Grid, divided, divisors_of
from dnnkit.backends.gpu.program import Program
from dnnkit.ops.lrn.gpu import formulas
from dnnkit.ops.lrn.gpu.blocked import DY, OUT, Sides, X
from dnnkit.ops.lrn.gpu.formulas import Numbers
from dnnkit.ops.lrn.problem import LrnProblem

_LONG = 256  # cells, past which float32 would lose the small terms of a sum


class Window(NamedTuple):
    lengths: Any  # as Divisors
    befores: Any
    cells: Any
    long: Any


def programs(problem: LrnProblem, blocks: Blocks, sides: Sides) -> list[Program]:
    grid, last, lengths = blocks.grid, len(problem.arrays) - 1, [before + 1 + after for before, after in sides]
    window = Window(
        divisors_of(lengths, grid),
        tuple(grid.integer(before) for before, _ in sides),
        grid.integer(math.prod(lengths)),
        math.prod(lengths) > _LONG,
    )
    program = blocks.program(
        _looped,
        dy=blocks.patch(DY, 0, blocks.own) if problem.dy else None,
        x=blocks.patch(X, last - 1, blocks.own),
        inside=blocks.numbering([0] * len(sides), blocks.own),
        out=blocks.patch(OUT, last, blocks.own),
        window=window,
        numbers=formulas.numbers_of(problem, blocks.layout.card),
        blend=blend_of(problem.epilogue, problem.x.dtype),
    )
    return [program]


@triton.jit
def _looped(
    grid: Grid,
    lanes: Lanes,
    dy: Patch,
    x: Patch,
    inside: Patch,
    out: Patch,
    window: Window,
    numbers: Numbers,
    blend: Blend,
) -> None:
    place = patches.begin_blocks(grid, lanes)
    own = patches.load(x, place)[0]
    if dy is None:
        result = own * formulas.factor(_squares(x, place, window, own), numbers)
    else:
        terms = _zeros(own, window)
        for tap in range(window.cells):
            there = _moved(place, window, tap, -1)
            cell = patches.load(x, there)[0]
            _, term = formulas.gradients(patches.load(dy, there)[0], cell, _squares(x, there, window, own), numbers)
            terms += tl.where(patches.load(inside, there, -1)[0] == 0, term, 0.0)
        direct = patches.load(dy, place)[0] * formulas.factor(_squares(x, place, window, own), numbers)
        result = formulas.gradient(direct, own, terms.to(own.dtype), numbers)
    patches.store(out, place, (result,), blend)


@triton.jit
def _squares(x: Patch, place: tl.tuple, window: Window, like: tl.tensor) -> tl.tensor:
    total = _zeros(like, window)
    for tap in range(window.cells):
        cell = patches.load(x, _moved(place, window, tap, 1))[0]
        total += cell * cell
    return total.to(like.dtype)


@triton.jit
def _zeros(like: tl.tensor, window: Window) -> tl.tensor:
    return tl.zeros(like.shape, tl.float64 if window.long else like.dtype)


@triton.jit
def _moved(place: tl.tuple, window: Window, tap: tl.tensor, SIGN: tl.constexpr) -> tl.tuple:
    """To that cell of the window, or of its mirror image."""
    cells: tl.tuple = ()
    tap = tl.cast(tap, window.cells.dtype)
    for axis in tl.static_range(len(window.lengths) - 1, -1, -1):
        tap, along = divided(tap, window.lengths[axis])
        cells = (place[1][axis] + SIGN * (along - window.befores[axis]),) + cells
    return place[0], cells, place[2]
