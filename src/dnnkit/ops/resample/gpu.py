"""Resampling on a GPU, in one pass over `out` whose speed is that of memory and the caches.

A tile's rows run through `out` as far in as the axis, and its columns through the rest. So a row has one index, and
moves as vectors. If nothing lies within the axis, the columns follow it and are gathered element by element.
"""

import functools

import triton
import triton.language as tl

from dnnkit.backends.gpu import elementwise, nest
from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer
from dnnkit.backends.gpu.blend import widened
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, begin, grid_for
from dnnkit.backends.gpu.nest import Matrix, Nest
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import load_singly, reaches
from dnnkit.core.integers import ceil_div
from dnnkit.ops import gpu_candidates
from dnnkit.ops.any_type import with_type
from dnnkit.ops.resample.problem import INDICES, OUT, WEIGHTS, ResampleProblem, X


def _programs(problem: ResampleProblem, card: Card, tiling: elementwise.Tiling) -> list[Program]:
    x, out = (with_type(spec, problem.kernel_dtype) for spec in (problem.x, problem.out))
    indices, weights, axis, order = problem.indices, problem.weights, problem.axis, out.order
    if out.shape[axis] == 1:
        order = (axis, *(d for d in order if d != axis))
    steps = [[step * (d != axis) for d, step in enumerate(x.steps)], [], [], list(out.steps)]
    for place, table in ((INDICES, indices), (WEIGHTS, weights or indices)):
        steps[place] = [table.steps[0] * (d == axis) for d in range(len(order))]
    depth = order.index(axis)
    gathers = out.shape[axis] > 1 and all(out.shape[d] == 1 for d in order[depth + 1 :])
    cut = depth + (not gathers)
    rows, columns = (nest.loops_over(out.shape, dimensions, steps) for dimensions in (order[:cut], order[cut:]))

    vector = VECTOR_BYTES // out.dtype.size
    cells = tiling.warps * card.warp_size * tiling.vectors * (min(vector, 4) if gathers else vector)
    width = min(triton.next_power_of_2(nest.count_of(columns)), cells)
    count = ceil_div(nest.count_of(rows), cells // width) * ceil_div(nest.count_of(columns), width)
    grid = grid_for(card, [*reaches(x, indices, weights, out), count * cells])

    def table_steps(place: int) -> tuple[object, ...]:
        loops = columns if gathers else rows
        return tuple(nest.step_of(stride, 1, grid) for stride in [loop.strides[place] for loop in loops] or [0])

    arguments = {
        "grid": grid,
        "rows": nest.nest_of(rows, cells // width, 1, grid),
        "columns": nest.nest_of(columns, width, vector, grid),
        "x": nest.matrix_of(X, x, X, rows, columns, grid),
        "out": nest.matrix_of(OUT, out, OUT, rows, columns, grid),
        "size": grid.integer(x.shape[axis]),
        "step": nest.step_of(x.steps[axis], vector, grid),
        "indices": Pointer(INDICES, indices.dtype, False),
        "index_steps": table_steps(INDICES),
        "index_tap_step": grid.integer(indices.steps[-1]),
        "weights": Pointer(WEIGHTS, weights.dtype, False) if weights else None,
        "weight_steps": table_steps(WEIGHTS),
        "weight_tap_step": grid.integer((weights or indices).steps[-1]),
        "taps": grid.integer(problem.taps),
        "GATHERS": gathers,
    }
    return [Program(kernel=_resample, arguments=arguments, count=count, warps=tiling.warps)]


variants = functools.partial(gpu_candidates.tilings, _programs)
why_not, candidates = gpu_candidates.why_not, functools.partial(gpu_candidates.candidates, variants)


@triton.jit
def _resample(
    grid: Grid,
    rows: Nest,
    columns: Nest,
    x: Matrix,
    out: Matrix,
    size: tl.tensor,
    step: tl.tensor,
    indices: tl.tensor,
    index_steps: tl.tuple,
    index_tap_step: tl.tensor,
    weights: tl.tensor,
    weight_steps: tl.tuple,
    weight_tap_step: tl.tensor,
    taps: tl.tensor,
    GATHERS: tl.constexpr,
) -> None:
    program, across = begin(grid), tl.cdiv(columns.count, columns.TILE)
    row, column = nest.steps_of(rows, program // across), nest.steps_of(columns, program % across)
    live_rows, live_columns = row < rows.count, column < columns.count
    if GATHERS:
        listed = live_columns
        index_at = nest.offsets_along(index_steps, columns, column)
        weight_at = nest.offsets_along(weight_steps, columns, column)
    else:
        listed = live_rows
        index_at = nest.offsets_along(index_steps, rows, row)
        weight_at = nest.offsets_along(weight_steps, rows, row)

    offsets, live = nest.offsets_of(x, rows, columns, row, column), live_rows[:, None] & live_columns[None, :]
    if weights is None:
        result = _taken(x, offsets, live, tl.load(indices + index_at, mask=listed, other=0), size, step, GATHERS)
    else:
        result = tl.zeros(offsets.shape, weights.dtype.element_ty)
        for tap in range(taps):
            index = tl.load(indices + index_at + tap * index_tap_step, mask=listed, other=0)
            weight = tl.load(weights + weight_at + tap * weight_tap_step, mask=listed, other=0)
            result += _spread(weight, GATHERS) * widened(_taken(x, offsets, live, index, size, step, GATHERS))
    nest.store(out, nest.offsets_of(out, rows, columns, row, column), result, live)


@triton.jit
def _taken(
    x: Matrix,
    offsets: tl.tensor,
    live: tl.tensor,
    index: tl.tensor,
    size: tl.tensor,
    step: tl.tensor,
    GATHERS: tl.constexpr,
) -> tl.tensor:
    within = tl.minimum(tl.maximum(tl.where(index < 0, index + size, index), 0), size - 1).to(size.dtype)
    offsets += _spread(within * step, GATHERS)
    return load_singly(x.start + offsets, live, 0) if GATHERS else nest.load(x, offsets, live)


@triton.jit
def _spread(values: tl.tensor, GATHERS: tl.constexpr) -> tl.tensor:
    """One for each output, over a tile. Loaded in two dimensions, each would be loaded again for every lane."""
    return values[None, :] if GATHERS else values[:, None]
