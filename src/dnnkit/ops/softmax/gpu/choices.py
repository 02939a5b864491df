"""The kernels and tiles that can serve a softmax, each with its estimate. The rates were measured on an H100."""

import functools
import math
from collections.abc import Iterator

from dnnkit.backends.gpu import nest, short_rows
from dnnkit.backends.gpu.blocks import Layout
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, grid_for
from dnnkit.backends.gpu.rows import Rows
from dnnkit.backends.gpu.views import reaches
from dnnkit.core.integers import ceil_div
from dnnkit.ops.gpu_candidates import Variant
from dnnkit.ops.softmax.gpu import columns, resident, streamed
from dnnkit.ops.softmax.gpu.summary import Method
from dnnkit.ops.softmax.problem import SoftmaxProblem

_RESIDENT = (1, 4), (4, 4), (8, 4), (16, 4), (32, 4)  # warps, and vectors for each thread
_STREAMED_WARPS, _SPLIT_WARPS = (32, 16, 8), 8
_PARTS_A_MULTIPROCESSOR = 4
_MOST_COLUMN_VALUES = 96  # in a thread's registers, if it is to take several rows


def variants(problem: SoftmaxProblem, card: Card, *, shifts: bool) -> list[Variant]:
    out, steps = problem.out, [spec.steps for spec in problem.arrays]
    across = nest.loops_over(out.shape, [d for d in out.order if d not in problem.axes], steps)
    along = nest.loops_over(out.shape, [d for d in out.order if d in problem.axes], steps)
    rows, forward = Rows(problem.arrays, across, along, card), not problem.backward
    method = Method(not forward, problem.log, shifts and forward, out.dtype.size == 2, -math.inf if forward else 0.0)
    grid = grid_for(card, reaches(*problem.arrays))
    found = (each for kind in (_short, _resident, _streamed) for each in kind(problem, rows, method, grid))
    return list({each.name: each for each in found}.values())


def _short(problem: SoftmaxProblem, rows: Rows, method: Method, grid: Grid) -> Iterator[Variant]:
    if short_rows.suits(rows, len(rows.specs)):
        yield Variant("packed", 0.99, functools.partial(resident.packed_programs, problem, rows, method, grid))
    layout = Layout(rows.specs, sorted(problem.axes), rows.card)
    if 1 < rows.size <= columns.LONGEST and not layout.is_planar:
        values = rows.size * (len(rows.specs) - 1)
        fitting = [each for each in (8, 4, 2) if each <= layout.width and each * values <= _MOST_COLUMN_VALUES]
        for rank, width in enumerate([*fitting, 1][:2]):
            programs = functools.partial(columns.programs, problem, layout, method, grid, width)
            yield Variant(f"columns of {width}", 0.98 + rank / 100, programs)


def _resident(problem: SoftmaxProblem, rows: Rows, method: Method, grid: Grid) -> Iterator[Variant]:
    for warps, vectors in _RESIDENT:
        tile = rows.tile(warps, vectors, rows.size)
        if tile.columns >= rows.size:
            programs = functools.partial(resident.programs, problem, rows, method, grid, tile)
            yield Variant(f"resident {tile}", rows.idleness(tile) * (1 + tile.warps / 200), programs)


def _streamed(problem: SoftmaxProblem, rows: Rows, method: Method, grid: Grid) -> Iterator[Variant]:
    programs = functools.partial(streamed.programs, problem, rows, method, grid)
    for warps in _STREAMED_WARPS:
        # Large programs keep few rows in flight, so the cache holds more of each. But they idle between the passes.
        tile = rows.streaming_tile(warps)
        steps = ceil_div(max(rows.size, 1), streamed.DEPTH * tile.columns)
        slowdown = 1.2 * rows.idleness(tile) * (1 + 0.3 / steps) * (1 + 1 / warps)
        yield Variant(f"streamed {tile}", slowdown, functools.partial(programs, tile, 1))
    tile = rows.streaming_tile(_SPLIT_WARPS)
    filling = _PARTS_A_MULTIPROCESSOR * rows.card.multiprocessors // max(rows.programs(tile), 1)
    if (parts := min(ceil_div(rows.size, streamed.DEPTH * tile.columns), filling)) > 1:
        split, workspace = functools.partial(programs, tile, parts), streamed.workspace_bytes(rows, tile, parts)
        yield Variant(f"split {tile}", 1.6 * rows.idleness(tile, parts), split, workspace)
