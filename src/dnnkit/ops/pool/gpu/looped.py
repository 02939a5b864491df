"""Pooling with any windows, adaptive ones too, by a loop over what each output gathers. The loads bound its speed."""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import patches
from dnnkit.backends.gpu.blend import Blend
from dnnkit.backends.gpu.blocks import Blocks, Lanes, Patch, Reach
from dnnkit.backends.gpu.grid import Grid, divided, divisors_of
from dnnkit.backends.gpu.program import Program
from dnnkit.core.integers import ceil_div
from dnnkit.ops.pool.gpu import operands, reductions, spans
from dnnkit.ops.pool.gpu.reductions import Method
from dnnkit.ops.pool.problem import PoolProblem
from dnnkit.ops.pool.windows import Windows

_LONG = 256  # terms, past which float32 would lose the small ones of a sum
_DEPTH = 4


class Terms(NamedTuple):
    counts: Any  # the most along each axis, as Divisors
    total: Any
    DEPTH: Any  # how many are loaded together
    long: Any


def most_terms(windows: Windows, *, backward: bool) -> int:
    """That an output has along this axis."""
    axis = windows.axis
    if not backward:
        return max(min(axis.window, ceil_div(windows.end, axis.dilation)), 1)
    spanning = ceil_div(windows.output, axis.size) + 1 if windows.uneven else ceil_div(axis.extent, axis.stride)
    return min(spanning, windows.output)


def programs(problem: PoolProblem, blocks: Blocks) -> list[Program]:
    grid, backward = blocks.grid, problem.backward
    counts = [most_terms(each, backward=backward) for each in problem.axes]
    total, source = math.prod(counts), [Reach(1, (0,), each.output if backward else each.end) for each in problem.axes]
    program = blocks.program(
        _backward if backward else _forward,
        **operands.arguments(problem, blocks, source),
        axes=tuple(spans.kernel_windows(each, problem.count_padding, grid) for each in problem.axes),
        terms=Terms(divisors_of(counts, grid), grid.integer(total), min(total, _DEPTH), total > _LONG),
        method=reductions.method_of(problem),
    )
    return [program]


@triton.jit
def _forward(
    grid: Grid,
    lanes: Lanes,
    source: Patch,
    out: Patch,
    indices: Patch,
    cells: Patch,
    axes: tl.tuple,
    terms: Terms,
    method: Method,
    blend: Blend,
) -> None:
    place = patches.begin_blocks(grid, lanes)
    ranges: tl.tuple = ()
    for axis in tl.static_range(len(axes)):
        ranges += (spans.span(axes[axis], place[1][axis]) + (axes[axis].dilation.value,),)
    nothing = patches.load(source, (place[0], place[1], place[2] & False), method.outside)[0]
    start = nothing.to(tl.float64) if method.averages and terms.long else nothing
    state = reductions.of_cell(start, tl.full(nothing.shape, -1, terms.total.dtype), method)
    for first in range(0, terms.total, terms.DEPTH):
        for each in tl.static_range(terms.DEPTH):
            there = _term(place, ranges, terms, first + each)
            value, index = patches.load(source, there, method.outside)[0], patches.load(cells, there, -1)[0]
            state = reductions.combined(state, reductions.of_cell(value, index, method), method)
    y = _weighted(state[0].to(nothing.dtype), axes, place) if method.averages else reductions.maximum_of(state, method)
    patches.store(out, place, (y,), blend)
    if indices is not None:
        patches.store(indices, place, (state[1],))


@triton.jit
def _backward(
    grid: Grid,
    lanes: Lanes,
    source: Patch,
    out: Patch,
    indices: Patch,
    cells: Patch,
    axes: tl.tuple,
    terms: Terms,
    blend: Blend,
) -> None:
    place = patches.begin_blocks(grid, lanes)
    ranges: tl.tuple = ()
    for axis in tl.static_range(len(axes)):
        ranges += (spans.holders(axes[axis], place[1][axis]) + (1,),)
    own = patches.load(cells, place)[0]
    total = tl.zeros((lanes.LANES, lanes.WIDTH), tl.float64 if terms.long else blend.alpha.dtype)
    for first in range(0, terms.total, terms.DEPTH):
        for each in tl.static_range(terms.DEPTH):
            passive, numbers, live = _term(place, ranges, terms, first + each)
            for axis in tl.static_range(len(axes)):
                if axes[axis].dilated:
                    live &= spans.is_tap(axes[axis], numbers[axis], place[1][axis])
            there = passive, numbers, live
            dy = patches.load(source, there)[0]
            if indices is None:
                total += _weighted(dy, axes, there)
            else:
                total += tl.where(reductions.narrowed(patches.load(indices, there)[0], own) == own, dy, 0.0)
    patches.store(out, place, (total.to(blend.alpha.dtype),), blend)


@triton.jit
def _term(place: tl.tuple, ranges: tl.tuple, terms: Terms, number: tl.tensor) -> tl.tuple:
    """The place of the term with that number. Each axis's range is a first cell, a count and a spacing."""
    number = tl.cast(number, terms.total.dtype)
    cells: tl.tuple = ()
    live = place[2] & (number < terms.total)
    for axis in tl.static_range(len(ranges) - 1, -1, -1):
        first, count, spacing = ranges[axis]
        number, along = divided(number, terms.counts[axis])
        cells, live = (first + along * spacing,) + cells, live & (along < count)
    return place[0], cells, live


@triton.jit
def _weighted(value: tl.tensor, axes: tl.tuple, place: tl.tuple) -> tl.tensor:
    """That of the window at `place`."""
    weight = spans.weight(axes[0], place[1][0], value.dtype)
    for axis in tl.static_range(1, len(axes)):
        weight *= spans.weight(axes[axis], place[1][axis], value.dtype)
    return value * weight
