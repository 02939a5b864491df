"""Adding up the splits of a sum in a fixed order, and then the epilogue. The L2 cache's bandwidth bounds the speed."""

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import KernelEpilogue, finish_and_store, kernel_epilogue, load_bias
from dnnkit.backends.gpu.grid import Grid, as_index, grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import View, reaches, view_of
from dnnkit.backends.gpu.walk import Walk, begin_tile, walk_of
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.layer import BIAS, RESIDUAL
from dnnkit.ops.conv.gpu.variant import Variant

_BYTES_PER_NS = 11  # for each multiprocessor, written and then read
_LANES = 512  # a vector for each thread
_IN_FLIGHT = tl.constexpr(8)  # loads of one thread


def adding(
    first: ArraySpec,
    count: int,
    out: ArraySpec,
    epilogue: Epilogue,
    card: Card,
    *,
    widest: int,
    bias: ArraySpec | None = None,
    residual: ArraySpec | None = None,
) -> Variant:
    """Takes the first of `count` arrays that lie one after another, `out`, and then any bias and residual."""

    def program() -> Program:
        grid = grid_for(card, [count * first.size, *reaches(first, out, bias, residual)])
        # A small result makes few programs, so each then takes many splits at once.
        lanes = min(max(triton.next_power_of_2(first.size // (2 * card.multiprocessors)), 8), _LANES)
        walk, programs = walk_of(first.shape, grid, lanes, widest)
        arguments = {
            "grid": grid,
            "walk": walk,
            "partials": view_of(0, first, grid),
            "count": grid.integer(count),
            "outer": grid.integer(first.shape[0]),
            "residual": residual and view_of(RESIDUAL, residual, grid),
            "out": view_of(1, out, grid),
            "epilogue": kernel_epilogue(epilogue, first.dtype, BIAS, bias, grid),
            "SPLITS": _LANES // lanes,
        }
        return Program(kernel=_merge, arguments=arguments, count=programs, warps=4)

    return Variant.on((first, out, bias, residual), "merge", seconds(card, count * first.nbytes), program)


def seconds(card: Card, partial_bytes: int) -> float:
    return (cost.LAUNCH_NS + partial_bytes / (_BYTES_PER_NS * card.multiprocessors)) * 1e-9


@triton.jit
def _merge(
    grid: Grid,
    walk: Walk,
    partials: View,
    count: tl.tensor,
    outer: tl.tensor,
    residual: View,
    out: View,
    epilogue: KernelEpilogue,
    SPLITS: tl.constexpr,
) -> None:
    image, position, channel, live = begin_tile(grid, walk)
    bias = load_bias(epilogue, channel, channel < walk.channels)
    pointers = (partials.start + views.offsets_at(partials, image, position, channel))[None, :, :]
    sums = tl.zeros((SPLITS, walk.PIXELS, walk.CHANNELS), partials.start.dtype.element_ty)
    for first in range(0, count, _IN_FLIGHT * SPLITS):
        for turn in tl.static_range(_IN_FLIGHT):
            number = as_index(first, grid) + turn * SPLITS + tl.arange(0, SPLITS)[:, None, None]
            sums += tl.load(pointers + number * outer * partials.outer_step, mask=live & (number < count), other=0.0)
    finish_and_store(epilogue, tl.sum(sums, 0), bias, residual, out, (image, position, channel), live)
