"""Tiles of the result through pointers, for any product.

A program multiplies a block of rows by a block of columns, with Triton's pipeline fetching the operands a few steps
ahead. Large tiles are bound by the tensor cores. Few rows are bound by reading `b`, and take narrow tiles with long
steps, so that every multiprocessor has many bytes in flight.
"""

import functools
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu.gather import Unit, multiply, unit_for
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.matmul.gpu.operands import (
    Operands,
    begin_product,
    bias_of,
    has_whole_vectors,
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
from dnnkit.ops.matmul.problem import A, B, MatmulProblem

_WARP_GROUP_ROWS = 64  # that Hopper's fast instructions need, so a tile with fewer multiplies the transposes


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    columns: int
    depth: int  # terms in one step
    stages: int
    warps: int = 4

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}x{self.stages}"

    def shared_bytes(self, size: int) -> int:
        return self.stages * (self.rows + self.columns) * self.depth * size


# Depths are for 16-bit types, and tf32 halves them. Of two that cost the same, the longer pipeline comes first.
_FOR_TENSOR_CORES = (
    Tile(128, 256, 64, 3, 8),
    Tile(128, 128, 64, 5, 8),
    Tile(128, 128, 64, 3, 8),
    Tile(128, 64, 128, 4, 8),
    Tile(64, 64, 128, 4),
    Tile(64, 64, 128, 3),
    Tile(64, 32, 128, 4),
    Tile(64, 16, 128, 5),
    Tile(32, 64, 256, 4),
    Tile(32, 64, 128, 4),
    Tile(16, 128, 128, 3, 8),
    Tile(16, 64, 256, 4),
    Tile(16, 64, 128, 5),
    Tile(16, 16, 256, 4),
)
_FOR_WIDE_TYPES = (
    Tile(64, 64, 32, 3),
    Tile(32, 64, 32, 4),
    Tile(32, 32, 32, 4),
    Tile(16, 32, 64, 4),
    Tile(64, 16, 32, 4),
)
_WITHOUT_VECTORS = (Tile(64, 64, 32, 2), Tile(16, 32, 32, 2), Tile(64, 16, 32, 2))  # An address takes registers.


def variants(problem: MatmulProblem, card: Card, settings: Settings) -> list[Variant]:
    unit = unit_for(problem.dtype, card, settings)
    return [
        best_split(
            problem,
            card,
            settings,
            name=f"tiles {tile}",
            tile=(tile.rows, tile.columns, tile.depth),
            seconds=functools.partial(_seconds, problem, card, unit, tile),
            program=functools.partial(_program, card, unit, tile),
        )
        for tile in _tiles(problem, card, unit)
    ]


def _has_vectors(problem: MatmulProblem) -> bool:
    return has_whole_vectors(problem, A) and has_whole_vectors(problem, B)


def _tiles(problem: MatmulProblem, card: Card, unit: Unit) -> list[Tile]:
    _, rows, columns, terms = problem.matrices
    size, is_narrow = problem.dtype.size, problem.dtype.size == 2 or unit.precision == "tf32"
    found = []
    for tile in _WITHOUT_VECTORS if not _has_vectors(problem) else _FOR_TENSOR_CORES if is_narrow else _FOR_WIDE_TYPES:
        depth = tile.depth // 2 if size == 8 or unit.precision == "tf32" else tile.depth
        depth = max(min(depth, triton.next_power_of_2(terms.size)), 16)
        stages = min(tile.stages, card.shared_bytes // ((tile.rows + tile.columns) * depth * size))
        if stages > 1 and tile.rows < max(4 * rows.size, 17) and tile.columns < max(4 * columns.size, 33):
            found.append(replace(tile, depth=depth, stages=stages))
    return list(dict.fromkeys(found))


def step_ns(unit: Unit, size: int, tile: tuple[int, int, int], fetched: int, has_vectors: bool) -> float:
    """For which a multiprocessor is busy with one step of a tile, which loads so many rows and columns."""
    rows, columns, depth = tile
    if size > 2 and unit.precision != "tf32":
        fetch_ns, rate = size / 52, 1.7 * unit.operations_per_ns
    else:
        fetch_ns, rate = size / 110, (2.1 if max(rows, columns) >= _WARP_GROUP_ROWS else 0.13) * unit.operations_per_ns
    times = fetched * depth * (fetch_ns if has_vectors else 0.2), 2 * rows * columns * depth / rate
    return max(times) + 0.44 * min(times)


def _seconds(problem: MatmulProblem, card: Card, unit: Unit, tile: Tile, splits: int) -> float:
    _, rows, columns, terms = problem.matrices
    size, fetched = problem.dtype.size, min(tile.rows, rows.size) + min(tile.columns, columns.size)
    busy_ns = step_ns(unit, size, (tile.rows, tile.columns, tile.depth), fetched, _has_vectors(problem))
    stored = problem.out.dtype if splits == 1 else problem.dtype.accumulator
    steps, store_ns = (
        ceil_div(ceil_div(terms.size, tile.depth), splits),
        380 + tile.rows * tile.columns * stored.size / 40,
    )
    resident = min(card.shared_bytes // tile.shared_bytes(size), 4)
    seconds = cost.seconds(
        card,
        programs=splits * tile_count(problem, tile.rows, tile.columns),
        resident=resident,
        busy_ns=steps * busy_ns + store_ns / 2,
        alone_ns=steps * (busy_ns + (63 if size == 2 else 190)) + store_ns,
        memory_bytes=memory_bytes(problem),
    )
    # A program that fills its multiprocessor keeps the next call's from starting early.
    return seconds + (7e-7 if splits > 1 and resident == 1 else 0)


def _program(card: Card, unit: Unit, tile: Tile, problem: MatmulProblem, splits: int) -> Program:
    constants = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth, "PRECISION": unit.precision}
    turned = tile.rows < _WARP_GROUP_ROWS <= tile.columns and unit.precision != "float64"
    return Program(
        kernel=_tiles_product,
        arguments=operand_arguments(problem, card, splits) | constants | {"TURNED": turned},
        count=splits * tile_count(problem, tile.rows, tile.columns),
        warps=tile.warps,
        stages=tile.stages,
    )


@triton.jit
def _tiles_product(
    grid: Grid,
    operands: Operands,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    TURNED: tl.constexpr,
) -> None:
    split, place, top, left = begin_product(grid, operands, ROWS, COLUMNS)
    if split < operands.sizes.splits:
        row, column, term = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        has_row, has_column = row < operands.sizes.rows, column < operands.sizes.columns
        in_a, in_b = offsets_of(operands.a, place, row, term), offsets_of(operands.b, place, column, term)
        bias = bias_of(operands, column)
        SUM: tl.constexpr = tl.float64 if PRECISION == "float64" else operands.epilogue.alpha.dtype
        sums = tl.zeros((COLUMNS, ROWS) if TURNED else (ROWS, COLUMNS), SUM)
        first, end = terms_of(grid, operands, split, DEPTH)
        for step in range(first, end):
            has_term = term < operands.sizes.terms - step * DEPTH
            a = load_tile(operands.a, in_a + step * DEPTH * term_step(operands.a), has_row, has_term)
            b = load_tile(operands.b, in_b + step * DEPTH * term_step(operands.b), has_column, has_term)
            sums = multiply(b, a.trans(), sums, PRECISION) if TURNED else multiply(a, b.trans(), sums, PRECISION)
        store_tile(operands, sums.trans() if TURNED else sums, bias, split, place, row, column)
