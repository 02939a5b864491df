"""Cutting an image into dense tiles that may overlap, and pasting a result together from tiles.

An array of tiles has dimensions N, C, then the tiles along each axis, then the cells of a tile along each axis. Both
kernels move each element once, so memory bounds their speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import KernelEpilogue, finish_and_store, kernel_epilogue, load_bias
from dnnkit.backends.gpu.grid import Grid, grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import View, reaches, view_of
from dnnkit.backends.gpu.walk import Walk, begin_tile, walk_of
from dnnkit.backends.gpu.window import kernel_axes, source
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.geometry import Axis
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.layer import BIAS, OUT, RESIDUAL, X, cells_reached
from dnnkit.ops.conv.gpu.variant import Variant


@dataclass(frozen=True, slots=True)
class Cut:
    """Along one axis, tile t holds `used` cells of the padded image from t * hop on. All its other cells are zeros."""

    axis: Axis  # Only what its windows reach is read.
    hop: int
    used: int
    spacing: int = 1  # between those cells, within the tile
    flips: bool = False


class KernelCut(NamedTuple):
    axis: Any
    hop: Any
    used: Any
    reach: Any
    spacing: Any
    flips: Any


def cutting(image: ArraySpec, tiles: ArraySpec, cuts: Sequence[Cut], card: Card, mode: str) -> Variant:
    """Takes the image and the tiles, whose channels past the image's are zeros."""

    def program() -> Program:
        cells = [abs(cut.axis.before) + cells_reached(cut.axis) + cut.used + cut.hop for cut in cuts]
        grid = grid_for(card, [*reaches(image, tiles), *cells])
        walk, count = walk_of(tiles.shape, grid, widest=32 if image.is_unit_stride(1) or tiles.is_unit_stride(1) else 4)
        arguments = {
            "grid": grid,
            "walk": walk,
            "cuts": tuple(_kernel_cut(cut, mode, grid) for cut in cuts),
            "image": view_of(0, image, grid),
            "tiles": _view_of_tiles(1, tiles, grid),
            "CHANNELS": image.shape[1],
        }
        return Program(kernel=_cut, arguments=arguments, count=count, warps=4)

    return Variant.on((image, tiles), "cut", cost.pass_seconds(card, 1.5 * (image.nbytes + tiles.nbytes)), program)


def pasting(
    tiles: ArraySpec,
    bias: ArraySpec | None,
    residual: ArraySpec | None,
    out: ArraySpec,
    cuts: Sequence[Cut],
    epilogue: Epilogue,
    card: Card,
) -> Variant:
    """The inverse of cutting `out`, and then the epilogue. The slots are a convolution's, with the tiles as x."""

    def program() -> Program:
        grid = grid_for(card, reaches(tiles, bias, residual, out))
        walk, count = walk_of(out.shape, grid, widest=32 if out.is_unit_stride(1) else 4)
        arguments = {
            "grid": grid,
            "walk": walk,
            "hops": tuple(grid.integer(cut.hop) for cut in cuts),
            "spacings": tuple(grid.integer(cut.spacing) for cut in cuts),
            "tiles": _view_of_tiles(X, tiles, grid),
            "residual": residual and view_of(RESIDUAL, residual, grid),
            "out": view_of(OUT, out, grid),
            "epilogue": kernel_epilogue(epilogue, out.dtype, BIAS, bias, grid),
        }
        return Program(kernel=_paste, arguments=arguments, count=count, warps=4)

    seconds = cost.pass_seconds(card, 1.5 * (tiles.nbytes + out.nbytes))
    return Variant.on((tiles, None, bias, residual, out), "paste", seconds, program)


def _kernel_cut(cut: Cut, mode: str, grid: Grid) -> KernelCut:
    hop, used, reach = map(grid.integer, (cut.hop, cut.used, cells_reached(cut.axis)))
    return KernelCut(kernel_axes([cut.axis], mode, grid)[0], hop, used, reach, cut.spacing, cut.flips)


def _view_of_tiles(slot: int, tiles: ArraySpec, grid: Grid) -> View:
    return view_of(slot, tiles, grid)._replace(channels_inner=tiles.is_unit_stride(1))


@triton.jit
def _cut(grid: Grid, walk: Walk, cuts: tl.tuple, image: View, tiles: View, CHANNELS: tl.constexpr) -> None:
    outer, position, channel, live = begin_tile(grid, walk)
    cells: tl.tuple = ()
    wanted = live & (channel < CHANNELS)
    for axis in tl.static_range(len(cuts)):
        within = position[len(cuts) + axis]
        index = within // cuts[axis].spacing
        padded = position[axis] * cuts[axis].hop + (cuts[axis].used - 1 - index if cuts[axis].flips else index)
        cell, inside = source(padded - cuts[axis].axis.before, cuts[axis].axis)
        wanted &= inside & (within % cuts[axis].spacing == 0) & (index < cuts[axis].used) & (padded < cuts[axis].reach)
        cells += (cell,)
    values = views.load(image, views.offsets_at(image, outer, cells, channel), wanted)
    views.store(tiles, views.offsets_at(tiles, outer, position, channel), values, live)


@triton.jit
def _paste(
    grid: Grid,
    walk: Walk,
    hops: tl.tuple,
    spacings: tl.tuple,
    tiles: View,
    residual: View,
    out: View,
    epilogue: KernelEpilogue,
) -> None:
    outer, position, channel, live = begin_tile(grid, walk)
    numbers: tl.tuple = ()
    cells: tl.tuple = ()
    for axis in tl.static_range(len(hops)):
        numbers += (position[axis] // hops[axis],)
        cells += (position[axis] % hops[axis] * spacings[axis],)
    sums = views.load(tiles, views.offsets_at(tiles, outer, numbers + cells, channel), live)
    bias = load_bias(epilogue, channel, channel < walk.channels)
    finish_and_store(epilogue, sums, bias, residual, out, (outer, position, channel), live)
