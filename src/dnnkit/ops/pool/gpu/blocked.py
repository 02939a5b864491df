"""Pooling with small, even windows, on blocks that stay in registers. Memory bounds the speed.

Going backward a block is a whole number of strides, so which windows hold each of its cells is known when compiling.
"""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import patches
from dnnkit.backends.gpu.arguments import real
from dnnkit.backends.gpu.blend import Blend
from dnnkit.backends.gpu.blocks import Blocks, Lanes, Patch, Reach, cells_of, groups, passes
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.core.geometry import Axis
from dnnkit.ops.pool.gpu import operands, reductions, spans
from dnnkit.ops.pool.gpu.reductions import Method
from dnnkit.ops.pool.problem import PoolProblem


class Weights(NamedTuple):
    """Of an average."""

    constant: Any
    varying: Any  # for each axis whose windows differ in their divisors: those windows, and the number of each one
    backward: Any


def windows_of(axis: Axis, block: int, *, backward: bool) -> list[list[int]]:
    """For each output of a block, the cells of the source that it takes."""
    taps = range(-axis.before, axis.extent - axis.before, axis.dilation)
    if backward:
        return [
            [(cell - tap) // axis.stride for tap in reversed(taps) if (cell - tap) % axis.stride == 0]
            for cell in range(block)
        ]
    return [[cell * axis.stride + tap for tap in taps] for cell in range(block)]


def programs(problem: PoolProblem, blocks: Blocks) -> list[Program]:
    backward, axes = problem.backward, problem.axes
    windows = [windows_of(each.axis, block, backward=backward) for each, block in zip(axes, blocks.block)]
    source = [
        Reach(block // each.axis.stride, cells, each.output)
        if backward
        else Reach(block * each.axis.stride, cells, each.end)
        for each, block, cells in zip(axes, blocks.block, map(cells_of, windows))
    ]
    shared = operands.arguments(problem, blocks, source)
    shared["CROPPED"] = backward and any(each.end < each.size for each in axes)  # which windows may pass over
    if problem.mode == "avg":
        weights = _weights(problem, blocks, source if backward else blocks.own)
        return [blocks.program(_average, **shared, passes=passes(windows), weights=weights)]
    if backward:
        return [blocks.program(_route, **shared, holders=groups([reach.cells for reach in source], windows))]
    return [blocks.program(_maximum, **shared, passes=passes(windows), method=reductions.method_of(problem))]


def _weights(problem: PoolProblem, blocks: Blocks, pooled: list[Reach]) -> Weights:
    divisors, varying = [], []
    for axis, each in enumerate(problem.axes):
        if spans.has_one_divisor(each, problem.count_padding):
            divisors.append(each.axis.window)
        else:
            numbers = blocks.numbering([int(other == axis) for other in range(len(pooled))], pooled)
            varying.append((spans.kernel_windows(each, problem.count_padding, blocks.grid), numbers))
    return Weights(real(1 / math.prod(divisors), problem.out.dtype), tuple(varying), problem.backward)


@triton.jit
def _maximum(
    grid: Grid,
    lanes: Lanes,
    source: Patch,
    out: Patch,
    indices: Patch,
    cells: Patch,
    passes: tl.tuple,
    method: Method,
    blend: Blend,
) -> None:
    place = patches.begin_blocks(grid, lanes)
    values = patches.load(source, place, method.outside)
    numbers = patches.load(cells, place, -1) if method.indexed else values
    states: tl.tuple = ()
    for each in tl.static_range(len(values)):
        states += (reductions.of_cell(values[each], numbers[each], method),)
    for step in tl.static_range(len(passes)):
        maxima: tl.tuple = ()
        for group in tl.static_range(len(passes[step])):
            state = states[passes[step][group][0]]
            for tap in tl.static_range(1, len(passes[step][group])):
                state = reductions.combined(state, states[passes[step][group][tap]], method)
            maxima += (state,)
        states = maxima

    y: tl.tuple = ()
    chosen: tl.tuple = ()
    for each in tl.static_range(len(states)):
        y, chosen = y + (reductions.maximum_of(states[each], method),), chosen + (states[each][method.indexed],)
    patches.store(out, place, y, blend)
    if indices is not None:
        patches.store(indices, place, chosen)


@triton.jit
def _route(
    grid: Grid,
    lanes: Lanes,
    source: Patch,
    out: Patch,
    indices: Patch,
    cells: Patch,
    holders: tl.tuple,
    blend: Blend,
    CROPPED: tl.constexpr,
) -> None:
    """The gradient of the maximum."""
    place = patches.begin_blocks(grid, lanes)
    dy, given, numbers = patches.load(source, place), patches.load(indices, place), patches.load(cells, place)
    chosen: tl.tuple = ()
    for each in tl.static_range(len(given)):
        chosen += (reductions.narrowed(given[each], numbers[0]),)
    dx: tl.tuple = ()
    for cell in tl.static_range(len(holders)):
        total = tl.zeros_like(dy[0])
        for each in tl.static_range(len(holders[cell])):
            total = tl.where(chosen[holders[cell][each]] == numbers[cell], total + dy[holders[cell][each]], total)
        dx += (total,)
    patches.store(out, place, _uncropped(dx, cells, place) if CROPPED else dx, blend)


@triton.jit
def _average(
    grid: Grid,
    lanes: Lanes,
    source: Patch,
    out: Patch,
    cells: Patch,
    passes: tl.tuple,
    weights: Weights,
    blend: Blend,
    CROPPED: tl.constexpr,
) -> None:
    place = patches.begin_blocks(grid, lanes)
    values = patches.load(source, place)
    if weights.backward:
        values = patches.summed(_weighted(values, weights, place), passes)
    else:
        values = _weighted(patches.summed(values, passes), weights, place)
    patches.store(out, place, _uncropped(values, cells, place) if CROPPED else values, blend)


@triton.jit
def _weighted(values: tl.tuple, weights: Weights, place: tl.tuple) -> tl.tuple:
    """Those of the windows."""
    numbers: tl.tuple = ()
    for axis in tl.static_range(len(weights.varying)):
        numbers += (patches.load(weights.varying[axis][1], place),)
    weighted: tl.tuple = ()
    for each in tl.static_range(len(values)):
        weight = weights.constant
        for axis in tl.static_range(len(numbers)):
            weight = weight * spans.weight(weights.varying[axis][0], numbers[axis][each], weights.constant.dtype)
        weighted += (values[each] * weight,)
    return weighted


@triton.jit
def _uncropped(dx: tl.tuple, cells: Patch, place: tl.tuple) -> tl.tuple:
    numbers = patches.load(cells, place, -1)
    kept: tl.tuple = ()
    for each in tl.static_range(len(dx)):
        kept += (tl.where(numbers[each] < 0, 0.0, dx[each]),)
    return kept
