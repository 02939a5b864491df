"""Winograd's transforms, from the tiles of an image to their values at each point, and back.

A thread holds one channel of a whole tile in its registers, and transforms it one axis after another, with the
matrices compiled in. The values at the points are several times as large as the image, so memory bounds the speed.
Weights count as images of a single tile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import KernelEpilogue, finish_and_store, kernel_epilogue, load_bias
from dnnkit.backends.gpu.grid import Grid, grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import View, reaches, view_of
from dnnkit.backends.gpu.walk import Walk, begin_tile, pixel_of, walk_of
from dnnkit.backends.gpu.window import kernel_axes, source
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.geometry import Axis
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.layer import BIAS, OUT, RESIDUAL, X, cells_reached
from dnnkit.ops.conv.gpu.transforms.toom_cook import Matrix, transposed
from dnnkit.ops.conv.gpu.variant import Variant

LANES = 128  # one for each thread


@dataclass(frozen=True, slots=True)
class Tiles:
    """Along one axis. A tile's cells lie a dilation apart, so that many tiles interleave."""

    axis: Axis  # Only what its windows reach is read.
    count: int
    side: int  # the outputs of a tile
    matrix: Matrix  # from a tile's cells to the points


class Points(NamedTuple):
    """The values of each tile at each point. Channels are innermost."""

    start: Any
    tile_step: Any
    point_step: Any


def point_count(tiles: Sequence[Tiles]) -> int:
    return math.prod(len(each.matrix) for each in tiles)


def spreading(image: ArraySpec, points: ArraySpec, tiles: Sequence[Tiles], card: Card, mode: str = "zeros") -> Variant:
    """Takes the image, and `points`, which has dimensions tile, point, channel."""

    def program() -> Program:
        arguments, count = _arguments(image, (1, points), tiles, card, mode, [])
        arguments |= {"image": view_of(0, image, arguments["grid"]), "matrices": tuple(each.matrix for each in tiles)}
        return Program(kernel=_spread, arguments=arguments, count=count, warps=4)

    return Variant.on((image, points), "spread", _seconds(image, points, card), program)


def collecting(
    points: ArraySpec,
    bias: ArraySpec | None,
    residual: ArraySpec | None,
    out: ArraySpec,
    tiles: Sequence[Tiles],
    epilogue: Epilogue,
    card: Card,
) -> Variant:
    """The transpose of spreading `out`, and then the epilogue. The slots are a convolution's, with the points as x."""

    def program() -> Program:
        arguments, count = _arguments(out, (X, points), tiles, card, "zeros", reaches(bias, residual))
        grid = arguments["grid"]
        arguments |= {
            "matrices": tuple(transposed(each.matrix) for each in tiles),
            "POINTS": point_count(tiles),
            "residual": residual and view_of(RESIDUAL, residual, grid),
            "out": view_of(OUT, out, grid),
            "epilogue": kernel_epilogue(epilogue, out.dtype, BIAS, bias, grid),
        }
        return Program(kernel=_collect, arguments=arguments, count=count, warps=4)

    return Variant.on((points, None, bias, residual, out), "collect", _seconds(out, points, card), program)


def _seconds(image: ArraySpec, points: ArraySpec, card: Card) -> float:
    return cost.LAUNCH_NS * 1e-9 + cost.pass_seconds(
        card, image.nbytes * (1 if image.is_unit_stride(1) else 3) + 1.2 * points.nbytes
    )


def _arguments(
    image: ArraySpec, points: tuple[int, ArraySpec], tiles: Sequence[Tiles], card: Card, mode: str, others: list[int]
) -> tuple[dict[str, Any], int]:
    """Those that both kernels take, and the number of programs."""
    (slot, spec), axes = points, [each.axis for each in tiles]
    cells = [abs(axis.before) + cells_reached(axis) + 16 * axis.dilation * axis.stride for axis in axes]
    grid = grid_for(card, [*reaches(image, spec), *cells, *others])
    shape = *image.shape[:2], *(each.count for each in tiles)
    walk, count = walk_of(shape, grid, LANES, widest=LANES if image.is_unit_stride(1) else LANES // 16)
    arguments = {
        "grid": grid,
        "walk": walk,
        "axes": kernel_axes(axes, mode, grid),
        "reaches": tuple(grid.integer(cells_reached(axis)) for axis in axes),
        "sides": tuple(each.side for each in tiles),
        "points": Points(Pointer(slot, spec.dtype, aligned=True), *map(grid.integer, spec.steps[:2])),
    }
    return arguments, count


@triton.jit
def _spread(
    grid: Grid,
    walk: Walk,
    axes: tl.tuple,
    reaches: tl.tuple,
    sides: tl.tuple,
    points: Points,
    image: View,
    matrices: tl.tuple,
) -> None:
    outer, tile, channel, live = begin_tile(grid, walk)
    positions, masks = _cells(tile, axes, reaches, sides, matrices, live, INPUTS=True)
    values: tl.tuple = ()
    for cell in tl.static_range(len(masks)):
        loaded = tl.load(image.start + views.offsets_at(image, outer, positions[cell], channel), masks[cell], 0.0)
        values += (loaded.to(points.start.dtype.element_ty),)
    values = _transformed(values, matrices)
    pointers = _first_point(points, walk, outer, tile, channel)
    for point in tl.static_range(len(values)):
        tl.store(pointers + point * points.point_step, values[point], mask=live)


@triton.jit
def _collect(
    grid: Grid,
    walk: Walk,
    axes: tl.tuple,
    reaches: tl.tuple,
    sides: tl.tuple,
    points: Points,
    matrices: tl.tuple,
    residual: View,
    out: View,
    epilogue: KernelEpilogue,
    POINTS: tl.constexpr,
) -> None:
    outer, tile, channel, live = begin_tile(grid, walk)
    pointers = _first_point(points, walk, outer, tile, channel)
    values: tl.tuple = ()
    for point in tl.static_range(POINTS):
        values += (tl.load(pointers + point * points.point_step, mask=live, other=0.0),)
    values = _transformed(values, matrices)
    bias = load_bias(epilogue, channel, channel < walk.channels)
    positions, masks = _cells(tile, axes, reaches, sides, matrices, live, INPUTS=False)
    for cell in tl.static_range(len(values)):
        finish_and_store(epilogue, values[cell], bias, residual, out, (outer, positions[cell], channel), masks[cell])


@triton.jit
def _first_point(points: Points, walk: Walk, outer: tl.tensor, tile: tl.tuple, channel: tl.tensor) -> tl.tensor:
    return points.start + pixel_of(outer, tile, walk) * points.tile_step + channel


@triton.jit
def _cells(
    tile: tl.tuple,
    axes: tl.tuple,
    reaches: tl.tuple,
    sides: tl.tuple,
    matrices: tl.tuple,
    live: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tuple:
    """The position of each cell that the matrices take as INPUTS, or else give, in C order, and whether it exists."""
    positions: tl.tuple = ((),)
    masks: tl.tuple = (live,)
    for axis in tl.static_range(len(axes)):
        lap, offset = tile[axis] // axes[axis].dilation, tile[axis] % axes[axis].dilation
        first = (lap * (sides[axis] * axes[axis].dilation) + offset) * axes[axis].stride
        along: tl.tuple = ()
        for index in tl.static_range(len(matrices[axis][0]) if INPUTS else len(matrices[axis])):
            padded = first + index * axes[axis].dilation
            cell, inside = source(padded - axes[axis].before, axes[axis])
            along += ((cell, inside & (padded < reaches[axis])),)
        longer: tl.tuple = ()
        narrower: tl.tuple = ()
        for earlier in tl.static_range(len(masks)):
            for index in tl.static_range(len(along)):
                longer += (positions[earlier] + (along[index][0],),)
                narrower += (masks[earlier] & along[index][1],)
        positions, masks = longer, narrower
    return positions, masks


@triton.jit
def _transformed(values: tl.tuple, matrices: tl.tuple) -> tl.tuple:
    """Each pass takes the innermost axis and leaves it outermost, so the last pass restores the order."""
    for axis in tl.static_range(len(matrices) - 1, -1, -1):
        results: tl.tuple = ()
        for row in tl.static_range(len(matrices[axis])):
            for first in tl.static_range(0, len(values), len(matrices[axis][0])):
                total = tl.full(values[0].shape, -0.0, values[0].dtype)  # which the compiler may drop from a sum
                for term in tl.static_range(len(matrices[axis][0])):
                    if matrices[axis][row][term] != 0:
                        total += values[first + term] * matrices[axis][row][term]
                results += (total,)
        values = results
    return values
