"""Splitting the sum over pixels, so that few weights still fill the card.

Each split stores its own sums in the accumulator's type, and a last kernel adds them up in a fixed order. Nothing is
atomic. Both trips mostly stay within the L2 cache, whose bandwidth is what a further split costs.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import KernelEpilogue, blend_and_store, kernel_epilogue
from dnnkit.backends.gpu.grid import Grid, as_index, grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import View, reaches, view_of
from dnnkit.backends.gpu.walk import Walk, begin_tile, walk_of
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.layer import BIAS, arrays_of
from dnnkit.ops.conv.gpu.variant import ALIGNMENT, Recipe, Variant
from dnnkit.ops.conv.gradient_problems import plain_epilogue
from dnnkit.ops.conv.problem import ConvProblem

MOST_TERMS = 1 << 16  # that one float32 sum takes in a row, since its error grows with them

_PARTIAL_BYTES_PER_NS = 11  # for each multiprocessor, written and then read
_SCATTER_NS = 1.6  # for each weight that a multiprocessor stores by itself
_MERGED_LANES = 512  # a vector for each thread
_IN_FLIGHT = tl.constexpr(8)  # loads of one thread

# Takes the problem and the number of splits. Split s writes filter k where `w` would have filter s * K + k.
Launch = Callable[[ConvProblem, int], Program]


def counts_to_try(steps: int, tiles: int, places: int, least: int) -> list[int]:
    """Numbers of splits that share `steps` evenly, and whose tiles about fill `places` a few times or in part."""
    wishes = [places * waves // tiles for waves in (1, 2, 3, 4)] + [places // tiles >> n for n in range(1, 12)]
    steps = max(steps, 1)
    return sorted({ceil_div(steps, ceil_div(steps, max(wish, least, 1))) for wish in (0, *wishes)})


def split(
    problem: ConvProblem,
    card: Card,
    settings: Settings,
    *,
    name: str,
    counts: Iterable[int],
    seconds: Callable[[int], float],
    program: Launch,
    stores_anywhere: bool = True,
    filters_inner: bool = False,
) -> Variant:
    """With the best of `counts` that the workspace allows, or else the least.

    A kernel that `stores_anywhere` needs no workspace for a single split, because it writes `w` itself.
    `filters_inner` is for one whose threads lie along the filters of a depthwise layer.
    """
    sum_bytes, limit = problem.w.size * problem.dtype.accumulator.size, settings.workspace_limit
    scattered = 0 if problem.w.is_unit_stride(1) else problem.w.size

    def rank(count: int) -> tuple[int, float]:
        if count == 1 and stores_anywhere:
            return 0, seconds(1) + scattered * _SCATTER_NS / card.multiprocessors * 1e-9
        too_large = limit is not None and round_up(count * sum_bytes, ALIGNMENT) > limit
        return count * too_large, seconds(count) + _seconds(card, count * sum_bytes)

    count = min(counts, key=rank)
    if count == 1 and stores_anywhere:
        return Variant.of(problem, name, rank(1)[1], lambda: program(problem, 1))

    recipe, (x, dw, _, _, dy) = Recipe(problem, settings), arrays_of(problem)
    filters, *rest = problem.w.shape
    order = (*range(1, len(rest) + 1), 0) if filters_inner else None
    partials = recipe.scratch((count * filters, *rest), problem.dtype.accumulator, order)
    summing = replace(problem, w=replace(partials.spec, shape=problem.w.shape), epilogue=plain_epilogue(problem.dtype))
    recipe.add(Variant.of(summing, name, seconds(count), lambda: program(summing, count)), x, partials, None, None, dy)
    if filters_inner:  # The filters are merged as the channels of one.
        partials = partials.seen_as((count, filters, *rest[1:]), (filters, 1, *partials.spec.steps[2:]))
        dw = dw.seen_as((1, filters, *rest[1:]), (0, dw.spec.steps[0], *dw.spec.steps[2:]))
    first = replace(partials.spec, shape=dw.spec.shape)
    recipe.add(merging(replace(problem, w=dw.spec), card, first, count), partials, dw)
    return recipe.variant(name)


def merging(problem: ConvProblem, card: Card, partial: ArraySpec, count: int = 1) -> Variant:
    """Takes the first of `count` sums that lie one after another, and `w`, which gets their total."""

    def program() -> Program:
        grid = grid_for(card, [count * partial.size, *reaches(partial, problem.w)])
        # Few weights make few programs, so each then takes many splits at once.
        lanes = min(max(triton.next_power_of_2(partial.size // (2 * card.multiprocessors)), 8), _MERGED_LANES)
        walk, programs = walk_of(partial.shape, grid, lanes, widest=32 if problem.taps > 1 else 128)
        arguments = {
            "grid": grid,
            "walk": walk,
            "partials": view_of(0, partial, grid),
            "count": grid.integer(count),
            "w": view_of(1, problem.w, grid),
            "epilogue": kernel_epilogue(problem.epilogue, problem.dtype, BIAS, None, grid),
            "FILTERS": partial.shape[0],
            "SPLITS": _MERGED_LANES // lanes,
        }
        return Program(kernel=_merge, arguments=arguments, count=programs, warps=4)

    return Variant.on((partial, problem.w), "merge", _seconds(card, count * partial.nbytes), program)


def _seconds(card: Card, partial_bytes: int) -> float:
    return (cost.LAUNCH_NS + partial_bytes / (_PARTIAL_BYTES_PER_NS * card.multiprocessors)) * 1e-9


@triton.jit
def _merge(
    grid: Grid,
    walk: Walk,
    partials: View,
    count: tl.tensor,
    w: View,
    epilogue: KernelEpilogue,
    FILTERS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    output, tap, depth, live = begin_tile(grid, walk)
    pointers = (partials.start + views.offsets_at(partials, output, tap, depth))[None, :, :]
    sums = tl.zeros((SPLITS, walk.PIXELS, walk.CHANNELS), partials.start.dtype.element_ty)
    for first in range(0, count, _IN_FLIGHT * SPLITS):
        for turn in tl.static_range(_IN_FLIGHT):
            number = as_index(first, grid) + turn * SPLITS + tl.arange(0, SPLITS)[:, None, None]
            sums += tl.load(pointers + number * FILTERS * partials.outer_step, mask=live & (number < count), other=0.0)
    blend_and_store(epilogue, tl.sum(sums, 0), w, (output, tap, depth), live)
