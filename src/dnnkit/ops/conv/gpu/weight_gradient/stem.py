"""The gradient of the weights for the first layer of a network, whose few channels make no vector.

The image is copied with its padding, with the rows of each stride interleaved, and with enough spare channels that
every window starts on a vector. What the window holds of those rows is then one run of memory, which the general
kernels take for the channels of one tap. Reading the overlapping runs from the L2 cache bounds the speed.
"""

import math
from dataclasses import replace

from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.card import Card
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu.boxes import DEPTH
from dnnkit.ops.conv.gpu.layer import arrays_of, cells_reached
from dnnkit.ops.conv.gpu.transforms import tiles
from dnnkit.ops.conv.gpu.transforms.tiles import Cut
from dnnkit.ops.conv.gpu.variant import Recipe, Variant, Variants, cheapest
from dnnkit.ops.conv.gpu.weight_gradient import gather, hopper
from dnnkit.ops.conv.gpu.weight_gradient.splits import merging
from dnnkit.ops.conv.gradient_problems import plain_epilogue
from dnnkit.ops.conv.problem import ConvProblem

_STRADDLING = 1.4  # what runs cost that start anywhere in a cache line, over whole pixels
_MOST_ROWS = 2  # that are interleaved; each takes a launch


def variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    last, vector = problem.axes[-1], VECTOR_BYTES // problem.dtype.size
    if problem.groups > 1 or problem.in_channels >= vector or last.dilation > 1 or last.window < max(last.stride, 2):
        return []
    found = [_variant(problem, card, settings, kernel) for kernel in (gather.variants, hopper.variants)]
    return [variant for variant in found if variant]


def _variant(problem: ConvProblem, card: Card, settings: Settings, kernel: Variants) -> Variant | None:
    *outer, width = problem.axes
    recipe, (x, dw, _, _, dy) = Recipe(problem, settings), arrays_of(problem)
    rows, vector = _rows(problem), VECTOR_BYTES // problem.dtype.size
    channels = round_up(problem.in_channels, vector // math.gcd(vector, rows * width.stride))
    column = rows * channels  # in elements
    run = round_up(width.window * column, DEPTH if kernel is hopper.variants else vector)

    # Each outer axis is cut into bands, which are single rows but for the interleaved ones.
    heights = [*[1] * (len(outer) - 1), rows][: len(outer)]
    bands = [_in_bands(axis, height) for axis, height in zip(outer, heights)]
    columns = round_up((width.output - 1) * width.stride + ceil_div(run, column), vector)
    rank = len(problem.axes)
    shape = (problem.batch, channels, *(axis.size for axis in bands), columns, *heights, 1)
    padded = recipe.scratch(shape, problem.dtype)
    cuts = [Cut(axis, height, height) for axis, height in zip(problem.axes, (*heights, 1))]
    recipe.add(tiles.cutting(problem.x, padded.spec, cuts, card, problem.padding_mode), x, padded)

    runs = padded.seen_as(
        (problem.batch, run, *shape[2 : 1 + rank], width.output),
        (padded.spec.steps[0], 1, *padded.spec.steps[2 : 1 + rank], width.stride * column),
    )
    sums = recipe.scratch((problem.out_channels, run, *(axis.window for axis in bands), 1), problem.dtype.accumulator)
    axes, epilogue = (*bands, Axis(width.output)), plain_epilogue(problem.dtype)
    by_runs = replace(problem, x=runs.spec, w=sums.spec, axes=axes, padding_mode="zeros", epilogue=epilogue)
    if not (products := kernel(by_runs, card, recipe.settings)):
        return None
    product = cheapest(products, recipe.settings)
    recipe.add(replace(product, seconds=_STRADDLING * product.seconds), runs, sums, None, None, dy)

    for row in range(rows):
        part = dw.sliced(*[None] * rank, range(row, problem.w.shape[rank], rows)) if outer else dw
        steps = sums.spec.steps
        used = sums.sliced(None, range(row * channels, run)).seen_as(
            part.spec.shape, (steps[0], 1, *steps[2:-1], column)
        )
        recipe.add(merging(replace(problem, w=part.spec), card, used.spec), used, part)
    return recipe.variant(f"stem by {product.name.split()[0]}")


def _rows(problem: ConvProblem) -> int:
    if len(problem.axes) == 1:
        return 1
    height = problem.axes[-2]
    return height.stride if height.dilation == 1 and height.stride <= min(height.window, _MOST_ROWS) else 1


def _in_bands(axis: Axis, height: int) -> Axis:
    """Over the padded axis, taken so many rows at a time."""
    return Axis(
        ceil_div(cells_reached(axis), height), ceil_div(axis.window, height), axis.stride // height, axis.dilation
    )
