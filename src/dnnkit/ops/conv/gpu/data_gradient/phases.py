"""The gradient of the data as forward convolutions, one for each phase of the stride.

Cells that lie a stride apart were read by the same taps. Together they are the output of a convolution of dy with just
those taps, at stride 1, so no zero is inserted or multiplied. Cells that no tap reads take the epilogue of a zero.
"""

import itertools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import KernelEpilogue, blend_and_store, kernel_epilogue
from dnnkit.backends.gpu.grid import Grid, as_index, grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.steps import Array
from dnnkit.backends.gpu.views import View, reaches, view_of
from dnnkit.backends.gpu.walk import Walk, begin_tile, walk_of
from dnnkit.backends.gpu.window import kernel_axes
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu.layer import BIAS, OUT, Phase, W, X, coordinates
from dnnkit.ops.conv.gpu.variant import Recipe, Variant, Variants, cheapest, fits
from dnnkit.ops.conv.gradient_problems import DataGradientProblem

Arrays = tuple[Array | None, ...]


class _AxisPhase(NamedTuple):
    axis: Axis  # over dy
    taps: range
    cells: range  # of dx


def variants(problem: DataGradientProblem, card: Card, settings: Settings, forward: Variants) -> list[Variant]:
    """For zero padding. The phase with the most taps names them, and the others use the same kernel if they can."""
    offers = [(forward(phase, card, settings), arrays) for phase, arrays in phases_of(problem)]
    found = []
    for name in [variant.name for variant in offers[0][0]] if offers else ["zeros"]:
        recipe = Recipe(problem.forward, settings)
        for choices, arrays in offers:
            same = [each for each in choices if each.name == name and fits(each, settings)]
            recipe.add(cheapest(same or choices, settings), *arrays)
        if share := _unread_share(problem):
            recipe.add(_filling(problem, card, share), *arrays_of(problem))
        found.append(recipe.variant(name))
    return found


def arrays_of(problem: DataGradientProblem) -> tuple[Array, Array, Array | None, None, Array]:
    bias = Array(problem.bias, BIAS) if problem.bias else None
    return Array(problem.dy, X), Array(problem.w, W), bias, None, Array(problem.out, OUT)


def phases_of(problem: DataGradientProblem) -> list[tuple[Phase, Arrays]]:
    """Each with its arrays. The first has the most taps."""
    dy, w, bias, _, dx = arrays_of(problem)
    found: list[tuple[Phase, Arrays]] = []
    for parts in itertools.product(*map(_axis_phases, problem.forward.axes)):
        axes, taps, cells = zip(*parts)
        weights, out = w.sliced(None, None, *taps), dx.sliced(None, None, *cells)
        phase = Phase(
            x=dy.spec,
            w=weights.spec,
            bias=problem.bias,
            residual=None,
            out=out.spec,
            axes=axes,
            groups=problem.forward.groups,
            padding_mode="zeros",
            epilogue=problem.epilogue,
        )
        found.append((phase, (dy, weights, bias, None, out)))
    return found


def longest_phase(axis: Axis) -> Axis:
    """An axis with the window of the phase that has the most taps."""
    return Axis(window=ceil_div(axis.window, axis.stride // math.gcd(axis.stride, axis.dilation)))


def _axis_phases(axis: Axis) -> list[_AxisPhase]:
    common, found = math.gcd(axis.stride, axis.dilation), []
    for first in range(min(axis.window, axis.stride // common)):
        taps = range(first, axis.window, axis.stride // common)
        cells = range((first * axis.dilation - axis.before) % axis.stride, axis.size, axis.stride)
        if cells:
            dilation = axis.dilation // common if len(taps) > 1 else 1
            before = (taps[-1] * axis.dilation - axis.before - cells.start) // axis.stride
            after = len(cells) + (len(taps) - 1) * dilation - axis.output - before
            found.append(_AxisPhase(Axis(axis.output, len(taps), 1, dilation, before, after), taps, cells))
    return found


def _unread_share(problem: DataGradientProblem) -> float:
    axes = problem.forward.axes
    read = math.prod(sum(len(phase.cells) for phase in _axis_phases(axis)) for axis in axes)
    return 1 - read / math.prod(axis.size for axis in axes)


def _filling(problem: DataGradientProblem, card: Card, share: float) -> Variant:
    def program() -> Program:
        grid = grid_for(card, [*reaches(problem.out, problem.bias), *coordinates(problem.forward)])
        walk, count = walk_of(problem.out.shape, grid, lanes=4096, widest=256)
        arguments = {
            "grid": grid,
            "walk": walk,
            "axes": kernel_axes(problem.forward.axes, "zeros", grid),
            "out": view_of(OUT, problem.out, grid),
            "epilogue": kernel_epilogue(problem.epilogue, problem.out.dtype, BIAS, problem.bias, grid),
        }
        return Program(kernel=_fill, arguments=arguments, count=count, warps=4)

    # A planar image is stored a cell at a time, which takes as long as 12 bytes would.
    moved = share * problem.out.nbytes if problem.out.is_unit_stride(1) else 12 * problem.out.size
    return Variant.on((None, None, problem.bias, None, problem.out), "fill", cost.pass_seconds(card, moved), program)


@triton.jit
def _fill(grid: Grid, walk: Walk, axes: tl.tuple, out: View, epilogue: KernelEpilogue) -> None:
    """The cells of no phase. Writing them bounds the speed."""
    image, position, channel, live = begin_tile(grid, walk)
    in_a_phase = tl.full(image.shape, True, tl.int1)
    for axis in tl.static_range(len(axes)):
        met = tl.zeros(image.shape, tl.int1)
        for tap in range(min(axes[axis].window, axes[axis].stride)):
            first_cell = as_index(tap, grid) * axes[axis].dilation - axes[axis].before
            met |= (position[axis] - first_cell) % axes[axis].stride == 0
        in_a_phase &= met
    zeros = tl.zeros(live.shape, epilogue.alpha.dtype)
    blend_and_store(epilogue, zeros, out, (image, position, channel), live & ~in_a_phase)
