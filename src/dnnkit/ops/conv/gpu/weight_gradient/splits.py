"""Splitting the sum over pixels, so that few weights still fill the card.

Each split stores its own sums in the accumulator's type, and a last kernel adds them up in a fixed order. Nothing is
atomic. Both trips mostly stay within the L2 cache, whose bandwidth is what a further split costs.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu import partial_sums
from dnnkit.ops.conv.gpu.layer import arrays_of
from dnnkit.ops.conv.gpu.variant import ALIGNMENT, Recipe, Variant
from dnnkit.ops.conv.gradient_problems import plain_epilogue
from dnnkit.ops.conv.problem import ConvProblem

MOST_TERMS = 1 << 16  # that one float32 sum takes in a row, since its error grows with them

_SCATTER_NS = 1.6  # for each weight that a multiprocessor stores by itself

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
        return count * too_large, seconds(count) + partial_sums.seconds(card, count * sum_bytes)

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
    return partial_sums.adding(
        partial, count, problem.w, problem.epilogue, card, widest=32 if problem.taps > 1 else 128
    )
