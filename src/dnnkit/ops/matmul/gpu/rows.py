"""A single row, or a few, by multiply-adds.

Each thread keeps the sums of its own elements of `b`, and the threads are added up once, at the end. So `b` goes from
memory straight to registers, and that trip is the bound.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.matmul.gpu.operands import (
    Operands,
    begin_product,
    bias_of,
    has_whole_vectors,
    laid_out,
    load_tile,
    memory_bytes,
    offsets_of,
    operand_arguments,
    store_tile,
    term_step,
    terms_of,
    tile_count,
)
from dnnkit.ops.matmul.gpu.splits import best_split
from dnnkit.ops.matmul.problem import B, MatmulProblem

MOST_ROWS = 4  # in one program


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    columns: int
    depth: int  # terms in one step


def variants(problem: MatmulProblem, card: Card, settings: Settings) -> list[Variant]:
    return [
        best_split(
            problem,
            card,
            settings,
            name=f"rows {tile.rows}x{tile.columns}",
            tile=(tile.rows, tile.columns, tile.depth),
            seconds=functools.partial(_seconds, problem, card, tile),
            program=functools.partial(_program, card, tile),
        )
        for tile in _tiles(problem)
    ]


def _tiles(problem: MatmulProblem) -> list[Tile]:
    _, rows, columns, terms = problem.matrices
    height = min(triton.next_power_of_2(max(rows.size, 1)), MOST_ROWS)
    elements = (16 << 10) // max(problem.dtype.size, 2) // (2 if height > 2 else 1)
    if not has_whole_vectors(problem, B):
        elements = min(elements, 2048)
    widest, deepest = triton.next_power_of_2(max(columns.size, 1)), max(triton.next_power_of_2(terms.size), 16)
    widths = {min(width, widest) for width in ((32, 64, 128) if laid_out(problem, B)[1] else (4, 8))}
    # Short sums leave room for more columns.
    widths |= {min(elements // deepest, widest)} if deepest <= 128 else set()
    return [Tile(height, width, min(elements // width, deepest)) for width in sorted(widths)]


def _seconds(problem: MatmulProblem, card: Card, tile: Tile, splits: int) -> float:
    size, elements = problem.dtype.size, tile.columns * tile.depth
    fetch_ns = size / 100 if has_whole_vectors(problem, B) else 0.1
    step_ns = max((elements + tile.rows * tile.depth) * fetch_ns, elements * (1 + tile.rows) / 73)
    steps = ceil_div(ceil_div(problem.matrices.terms.size, tile.depth), splits)
    seconds = cost.seconds(
        card,
        programs=splits * tile_count(problem, tile.rows, tile.columns),
        resident=4,
        busy_ns=steps * step_ns + 100 * tile.rows,
        alone_ns=steps * max(step_ns, 450) + 140 * tile.rows,
        memory_bytes=memory_bytes(problem),
    )
    # Where `b` lies row by row, a column's sums are spread over all warps, and a step has few terms.
    return seconds * (1.25 if laid_out(problem, B)[1] else 1)


def _program(card: Card, tile: Tile, problem: MatmulProblem, splits: int) -> Program:
    constants = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    count = splits * tile_count(problem, tile.rows, tile.columns)
    arguments = operand_arguments(problem, card, splits) | constants
    return Program(kernel=_rows_product, arguments=arguments, count=count, warps=4)


@triton.jit
def _rows_product(
    grid: Grid, operands: Operands, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    SUM: tl.constexpr = operands.epilogue.alpha.dtype
    split, place, top, left = begin_product(grid, operands, ROWS, COLUMNS)
    if split < operands.sizes.splits:
        row, column, term = top + tl.arange(0, 1), left + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        in_b, bias = offsets_of(operands.b, place, column, term), bias_of(operands, column)
        sums: tl.tuple = ()
        for _ in tl.static_range(ROWS):
            sums += (tl.zeros((COLUMNS, DEPTH), SUM),)
        first, end = terms_of(grid, operands, split, DEPTH)
        for step in range(first, end):
            has_term = term < operands.sizes.terms - step * DEPTH
            block = in_b + step * DEPTH * term_step(operands.b)
            b = load_tile(operands.b, block, column < operands.sizes.columns, has_term).to(SUM)
            added: tl.tuple = ()
            for index in tl.static_range(ROWS):
                in_a = offsets_of(operands.a, place, row + index, step * DEPTH + term)
                a = load_tile(operands.a, in_a, row + index < operands.sizes.rows, has_term).to(SUM)
                added += (sums[index] + a * b,)
            sums = added
        for index in tl.static_range(ROWS):
            store_tile(operands, tl.sum(sums[index], 1)[None, :], bias, split, place, row + index, column)
