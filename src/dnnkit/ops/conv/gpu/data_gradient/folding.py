"""Padding that repeats cells of the image.

The gradient is taken for the padded image, as if the padding were cells of its own, and kept in the type of the sums.
A last kernel gives each cell the sum of all its copies. That extra trip through memory bounds the speed.
"""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

import functools
from collections.abc import Callable
from dataclasses import replace

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import KernelEpilogue, blend_and_store, kernel_epilogue
from dnnkit.backends.gpu.grid import Grid, grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import View, reaches, view_of
from dnnkit.backends.gpu.walk import Walk, begin_tile, walk_of
from dnnkit.backends.gpu.window import copies_of, copy_of, kernel_axes
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.data_gradient.phases import arrays_of
from dnnkit.ops.conv.gpu.layer import BIAS, cells_reached, coordinates
from dnnkit.ops.conv.gpu.variant import Recipe, Variant
from dnnkit.ops.conv.gradient_problems import DataGradientProblem, plain_epilogue

DataVariants = Callable[[DataGradientProblem, Card, Settings], list[Variant]]


def variants(problem: DataGradientProblem, card: Card, settings: Settings, with_zeros: DataVariants) -> list[Variant]:
    """Those of `with_zeros`, for any padding mode."""
    forward = problem.forward
    if forward.padding_mode == "zeros":
        return with_zeros(problem, card, settings)
    axes = tuple(replace(axis, size=cells_reached(axis), before=0, after=0) for axis in forward.axes)
    shape = *problem.out.shape[:2], *(axis.size for axis in axes)
    sizing = Recipe(forward, settings)
    spec = sizing.scratch(shape, forward.dtype.accumulator).spec
    unpadded = DataGradientProblem(
        forward=replace(forward, x=spec, axes=axes, padding_mode="zeros"), epilogue=plain_epilogue(forward.dtype)
    )
    seconds = cost.pass_seconds(card, 2 * (spec.nbytes + problem.out.nbytes))
    folding = Variant.on((spec, problem.out), "fold", seconds, functools.partial(_program, problem, card, spec))

    dy, w, _, _, dx = arrays_of(problem)
    found = []
    for variant in with_zeros(unpadded, card, sizing.settings):
        recipe = Recipe(forward, settings)
        padded = recipe.scratch(shape, spec.dtype)
        recipe.add(variant, dy, w, None, None, padded)
        recipe.add(folding, padded, dx)
        found.append(recipe.variant(variant.name))
    return found


def _program(problem: DataGradientProblem, card: Card, padded: ArraySpec) -> Program:
    forward = problem.forward
    grid = grid_for(card, [*reaches(padded, problem.out), *coordinates(forward)])
    walk, count = walk_of(problem.out.shape, grid)
    arguments = {
        "grid": grid,
        "walk": walk,
        "axes": kernel_axes(forward.axes, forward.padding_mode, grid),
        "lengths": tuple(map(grid.integer, padded.shape[2:])),
        "padded": view_of(0, padded, grid),
        "out": view_of(1, problem.out, grid),
        "epilogue": kernel_epilogue(problem.epilogue, forward.dtype, BIAS, None, grid),
    }
    return Program(kernel=_fold, arguments=arguments, count=count, warps=4)


@triton.jit
def _fold(
    grid: Grid, walk: Walk, axes: tl.tuple, lengths: tl.tuple, padded: View, out: View, epilogue: KernelEpilogue
) -> None:
    image, position, channel, live = begin_tile(grid, walk)
    counts: tl.tuple = ()
    combinations = 1
    for axis in tl.static_range(len(axes)):
        counts += (tl.max(copies_of(position[axis], axes[axis], lengths[axis])),)
        combinations *= counts[axis]

    sums = tl.zeros(live.shape, padded.start.dtype.element_ty)
    for combination in range(combinations):
        place: tl.tuple = ()
        exists, rest = live, combination
        for axis in tl.static_range(len(axes)):
            cell, inside = copy_of(position[axis], rest % counts[axis], axes[axis], lengths[axis])
            place, exists, rest = place + (cell,), exists & inside, rest // counts[axis]
        sums += views.load(padded, views.offsets_at(padded, image, place, channel), exists)
    blend_and_store(epilogue, sums, out, (image, position, channel), live)
