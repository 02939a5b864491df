"""Global pooling, where a plane is a row to reduce. Memory bounds the speed.

Planes that are too few to fill the card are split into parts, whose states a second launch combines in a fixed order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import nest, short_rows
from dnnkit.backends.gpu.arguments import Pointer, real
from dnnkit.backends.gpu.blend import blend_of, store_blended, widened
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.nest import Matrix, Nest
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.rows import Rows, Tile
from dnnkit.backends.gpu.short_rows import Packing
from dnnkit.core.dtypes import INT32, INT64
from dnnkit.core.integers import ceil_div
from dnnkit.ops.pool.gpu import reductions
from dnnkit.ops.pool.gpu.reductions import Method
from dnnkit.ops.pool.problem import PoolProblem

_STATE_BYTES = 16  # room for a value and an index of the widest types


class Results(NamedTuple):
    out: Any
    indices: Any  # or None
    blend: Any
    weight: Any  # of an average
    averages: Any


class Parts(NamedTuple):
    partials: Any  # as [program, row]; None if a plane is one part
    indices: Any  # likewise, in the gaps between those
    count: Any  # in a plane
    steps: Any  # in a part
    DEPTH: Any  # the tiles in a step, whose loads are in flight together


def is_global(problem: PoolProblem) -> bool:
    return all(
        (each.output, each.axis.window, each.axis.dilation, each.axis.before) == (1, each.end, 1, 0)
        and each.end == each.size
        for each in problem.axes
    )


def rows_of(problem: PoolProblem, card: Card) -> Rows:
    specs = [spec for spec in (problem.image, problem.pooled, problem.indices) if spec]
    shape, steps = problem.image.shape, [spec.steps for spec in specs]
    across = nest.loops_over(shape, [d for d in problem.image.order if d < 2], steps)
    return Rows(specs, across, nest.loops_over(shape, range(2, len(shape)), steps), card)


def workspace_bytes(rows: Rows, tile: Tile, parts: int) -> int:
    return rows.programs(tile) * parts * tile.rows * _STATE_BYTES if parts > 1 else 0


def programs(problem: PoolProblem, rows: Rows, grid: Grid, tile: Tile, depth: int, parts: int) -> list[Program]:
    arguments, (x, *_) = rows.arguments(tile, grid)
    types = problem.image.dtype.accumulator, INT64 if grid.wide else INT32
    values, indices = (Pointer(len(rows.specs), dtype, True) if parts > 1 else None for dtype in types)
    steps = ceil_div(rows.size, parts * depth * tile.columns)
    arguments |= _shared(problem, rows, grid)
    arguments |= {"x": x, "parts": Parts(values, indices, grid.integer(parts), grid.integer(steps), depth)}
    first = Program(kernel=_reduce, arguments=arguments, count=rows.programs(tile) * parts, warps=tile.warps)
    if parts == 1:
        return [first]
    arguments = arguments | {"AT_ONCE": max(1024 // tile.rows, 1)}
    return [first, Program(kernel=_combine, arguments=arguments, count=rows.programs(tile), warps=4)]


def packed_programs(problem: PoolProblem, rows: Rows, grid: Grid) -> list[Program]:
    """For the planes that short_rows.py takes."""
    packing, warps = short_rows.packing_of(rows, grid)
    arguments = _shared(problem, rows, grid) | {
        "rows": nest.nest_of(rows.across, packing.LANES, 1, grid),
        "x": Pointer(0, problem.image.dtype, True),
        "packing": packing,
    }
    return [Program(kernel=_packed, arguments=arguments, count=ceil_div(rows.count, packing.ROWS), warps=warps)]


def _shared(problem: PoolProblem, rows: Rows, grid: Grid) -> dict[str, Any]:
    out, *indices = (
        nest.matrix_of(slot, spec, slot, rows.across, [], grid) for slot, spec in enumerate(rows.specs) if slot
    )
    averages, dtype = problem.mode == "avg", problem.out.dtype
    weight = real(1 / rows.size, dtype) if averages else None
    results = Results(out, indices[0] if indices else None, blend_of(problem.epilogue, dtype), weight, averages)
    return {"grid": grid, "results": results, "method": reductions.method_of(problem)}


@triton.jit
def _reduce(grid: Grid, rows: Nest, columns: Nest, x: Matrix, parts: Parts, results: Results, method: Method) -> None:
    """Each lane keeps a state of its own, so the loop has no exchange between threads."""
    program = begin(grid)
    row, part = nest.steps_of(rows, program // parts.count), program % parts.count
    live = (row < rows.count)[:, None]
    nothing = tl.full((rows.TILE, columns.TILE), method.outside, widened(tl.zeros((), x.start.dtype.element_ty)).dtype)
    state = reductions.of_cell(nothing, as_index(tl.full(nothing.shape, -1, tl.int32), grid), method)
    for step in range(part * parts.steps, (part + 1) * parts.steps):
        for each in tl.static_range(parts.DEPTH):
            column = nest.steps_of(columns, step * parts.DEPTH + each)
            mask = live & (column < columns.count)
            value = widened(nest.load(x, nest.offsets_of(x, rows, columns, row, column), mask, method.outside))
            state = reductions.combined(state, reductions.of_cell(value, tl.where(mask, column, -1), method), method)
    whole = reductions.reduced(state, method, 1)
    if parts.partials is None:
        _store(results, rows, row, live, whole)
    else:
        values, indices = _states(parts, rows, program)
        tl.store(values, whole[0], mask=live)
        if method.indexed:
            tl.store(indices, whole[1], mask=live)


@triton.jit
def _combine(grid: Grid, rows: Nest, parts: Parts, results: Results, method: Method, AT_ONCE: tl.constexpr) -> None:
    program = begin(grid)
    row = nest.steps_of(rows, program)
    live = (row < rows.count)[:, None]
    nothing = tl.full((rows.TILE, AT_ONCE), method.outside, parts.partials.dtype.element_ty)
    state = reductions.of_cell(nothing, tl.full(nothing.shape, -1, parts.indices.dtype.element_ty), method)
    for done in range(0, parts.count, AT_ONCE):
        part = done + tl.arange(0, AT_ONCE)[None, :]
        values, indices = _states(parts, rows, program * parts.count + part)
        mask = live & (part < parts.count)
        value, index = tl.load(values, mask=mask, other=method.outside), tl.load(indices, mask=mask, other=-1)
        state = reductions.combined(state, reductions.of_cell(value, index, method), method)
    _store(results, rows, row, live, reductions.reduced(state, method, 1))


@triton.jit
def _packed(grid: Grid, rows: Nest, x: tl.tensor, packing: Packing, results: Results, method: Method) -> None:
    program, lane, cell = begin(grid), tl.arange(0, packing.LANES), tl.arange(0, packing.WIDTH)[:, None]
    values = widened(short_rows.as_columns(short_rows.load(x, packing, program), packing, method.outside))
    found = reductions.reduced(reductions.of_cell(values, tl.where(cell < packing.SIZE, cell, -1), method), method, 0)
    whole: tl.tuple = ()
    for each in tl.static_range(len(found)):
        whole += (found[each].reshape(packing.LANES, 1),)
    row = program * packing.ROWS + lane
    _store(results, rows, row, ((lane < packing.ROWS) & (row < rows.count))[:, None], whole)


@triton.jit
def _states(parts: Parts, rows: Nest, program: tl.tensor) -> tl.tuple:
    """Where that program keeps its values and its indices."""
    words = 2 * (program * rows.TILE + tl.arange(0, rows.TILE)[:, None])  # of 64 bits
    VALUE: tl.constexpr = 64 // parts.partials.dtype.element_ty.primitive_bitwidth
    INDEX: tl.constexpr = 64 // parts.indices.dtype.element_ty.primitive_bitwidth
    return parts.partials + words * VALUE, parts.indices + (words + 1) * INDEX


@triton.jit
def _store(results: Results, rows: Nest, row: tl.tensor, live: tl.tensor, state: tl.tuple) -> None:
    y = state[0] * results.weight if results.averages else state[0]
    store_blended(results.blend, results.out, nest.offsets_along(results.out.row_steps, rows, row)[:, None], y, live)
    if results.indices is not None:
        nest.store(results.indices, nest.offsets_along(results.indices.row_steps, rows, row)[:, None], state[1], live)
