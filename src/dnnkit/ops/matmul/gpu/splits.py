"""Splitting the sums, so that a small result still fills the card.

Each split stores its share in the accumulator's type. A second launch adds the shares in a fixed order and applies the
epilogue, so nothing is atomic. Both trips stay within the L2 cache.
"""

from collections.abc import Callable
from dataclasses import replace

import triton
import triton.language as tl

from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.variant import Recipe, Variant, cheapest
from dnnkit.ops.conv.gpu.weight_gradient.splits import MOST_TERMS, counts_to_try
from dnnkit.ops.conv.gradient_problems import plain_epilogue
from dnnkit.ops.matmul.gpu.operands import (
    Operands,
    arrays_of,
    begin_product,
    bias_of,
    load_tile,
    offsets_of,
    operand_arguments,
    specs_of,
    store_tile,
    tile_count,
)
from dnnkit.ops.matmul.problem import MatmulProblem

_PARTIAL_BYTES_PER_NS = 10  # for each multiprocessor, written and then read
_MERGE_NS = 1000
_LANES = 512  # a vector for each thread
_MOST_SHARES = 1024  # that add up in float32. With many more, their roundings pass the promised error.
_IN_FLIGHT = tl.constexpr(8)  # loads of one thread


def best_split(
    problem: MatmulProblem,
    card: Card,
    settings: Settings,
    *,
    name: str,
    tile: tuple[int, int, int],
    seconds: Callable[[int], float],
    program: Callable[[MatmulProblem, int], Program],
) -> Variant:
    """`tile` is rows, columns and terms. `seconds` and `program` take the number of splits."""
    terms = problem.matrices.terms.size
    steps, tiles = ceil_div(terms, tile[2]), max(tile_count(problem, *tile[:2]), 1)
    counts = counts_to_try(steps, tiles, card.multiprocessors, ceil_div(terms, MOST_TERMS))
    found = [split(problem, card, settings, name, count, seconds(count), program) for count in counts]
    if counts[0] > 1:  # Less accurate, so only for want of workspace.
        found.append(split(problem, card, settings, name, 1, max(seconds(1), 2 * found[0].seconds), program))
    return cheapest(found, settings)


def split(
    problem: MatmulProblem,
    card: Card,
    settings: Settings,
    name: str,
    count: int,
    seconds: float,
    program: Callable[[MatmulProblem, int], Program],
) -> Variant:
    if count == 1:
        return Variant.on(specs_of(problem), name, seconds, lambda: program(problem, 1))
    recipe, (a, b, bias, out) = Recipe(problem, settings), arrays_of(problem)
    shares = recipe.scratch((count * problem.out.size,), problem.dtype.accumulator)
    share = ArraySpec.dense(problem.out.shape, problem.out_order, shares.spec.dtype, problem.out.device)
    summing = replace(problem, bias=None, out=share, epilogue=plain_epilogue(problem.dtype))
    recipe.add(Variant.on(specs_of(summing), name, seconds, lambda: program(summing, count)), a, b, None, shares)
    recipe.add(merging(problem, card, share, count), shares, None, bias, out)
    return recipe.variant(name)


def merging(problem: MatmulProblem, card: Card, share: ArraySpec, count: int = 1) -> Variant:
    """Takes, in the place of `a`, the first of `count` arrays that lie one after another. `out` gets their total."""
    # As a problem it is the product with an identity matrix, which is never read.
    columns = problem.matrices.columns.size
    shape, vector = (columns,) * min(len(problem.b.shape), 2), len(problem.b.shape) == 1
    if vector:
        share = replace(share, shape=(*share.shape, 1), strides=(*share.strides, 0))
    merged = replace(problem, a=share, b=replace(problem.b, shape=shape, strides=(0,) * len(shape)))

    def program() -> Program:
        arguments = operand_arguments(merged, card, count)
        operands = arguments["operands"]
        width = min(triton.next_power_of_2(columns), 32 if operands.a.transposed != operands.out.transposed else _LANES)
        step = replace(operands.sizes.split_step, multiple=operands.a.view.outer_step.multiple)
        sizes = operands.sizes._replace(split_step=step)
        arguments["operands"] = operands._replace(b=None, sizes=sizes, is_split=False)
        arguments |= {"ROWS": _LANES // width, "COLUMNS": width, "LONG": count > _MOST_SHARES}
        return Program(kernel=_merge, arguments=arguments, count=tile_count(merged, _LANES // width, width), warps=4)

    seconds = (_MERGE_NS + count * share.nbytes / (_PARTIAL_BYTES_PER_NS * card.multiprocessors)) * 1e-9
    return Variant.on((share, None, problem.bias, problem.out), "merge", seconds, program)


@triton.jit
def _merge(grid: Grid, operands: Operands, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LONG: tl.constexpr) -> None:
    spare, place, top, left = begin_product(grid, operands, ROWS, COLUMNS)
    if spare == 0:
        row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
        bias, offsets = bias_of(operands, column), offsets_of(operands.a, place, row, column)
        sums = tl.zeros((ROWS, COLUMNS), tl.float64 if LONG else operands.epilogue.alpha.dtype)
        for first in range(0, operands.sizes.splits, _IN_FLIGHT):
            for turn in tl.static_range(_IN_FLIGHT):
                has_row = (row < operands.sizes.rows) & (first + turn < operands.sizes.splits)
                share = offsets + (first + turn) * operands.sizes.split_step
                sums += load_tile(operands.a, share, has_row, column < operands.sizes.columns)
        store_tile(operands, sums.to(operands.epilogue.alpha.dtype), bias, 0, place, row, column)
