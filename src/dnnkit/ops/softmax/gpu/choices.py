"""The kernels and tiles that can serve a softmax, each with its estimate. The rates were measured on an H100."""

import functools
import math
from collections.abc import Iterator

from dnnkit.backends.gpu import nest, short_rows
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import grid_for
from dnnkit.backends.gpu.rows import Rows
from dnnkit.backends.gpu.views import reaches
from dnnkit.core.integers import ceil_div
from dnnkit.ops.gpu_candidates import Variant
from dnnkit.ops.softmax.gpu import resident, streamed
from dnnkit.ops.softmax.gpu.summary import Method
from dnnkit.ops.softmax.problem import SoftmaxProblem

PACKED = (2048, 4096)
RESIDENT = ((1, 4), (4, 2), (4, 4), (8, 4), (16, 4), (32, 4))
STREAMED = ((32, 4, 1, None), (8, 4, 1, None))
SPLIT = ((8, 4, 4),)


def variants(problem: SoftmaxProblem, card: Card, *, shifts: bool) -> list[Variant]:
    return list({each.name: each for each in _variants(problem, card, shifts)}.values())


def _variants(problem: SoftmaxProblem, card: Card, shifts: bool) -> Iterator[Variant]:
    out, steps = problem.out, [spec.steps for spec in problem.arrays]
    across, along = ([d for d in out.order if (d in problem.axes) == within] for within in (False, True))
    rows = Rows(problem.arrays, nest.loops_over(out.shape, across, steps), nest.loops_over(out.shape, along, steps), card)
    forward = not problem.backward
    method = Method(problem.backward, problem.log, shifts and forward, out.dtype.size == 2, -math.inf if forward else 0.0)
    shared = problem, rows, method, grid_for(card, reaches(*problem.arrays))

    if short_rows.suits(rows, len(problem.arrays)):
        for cells in PACKED:
            yield Variant(f"packed {cells}", 0.99, functools.partial(resident.packed_programs, *shared, cells))
    for warps, vectors in RESIDENT:
        tile = rows.tile(warps, vectors, rows.size)
        if tile.columns >= rows.size:
            slowdown = rows.idleness(tile) * (1 + tile.warps / 200)
            yield Variant(f"resident {tile}", slowdown, functools.partial(resident.programs, *shared, tile))
    for warps, depth, lines, keep in STREAMED:
        tile = rows.streaming_tile(warps, lines)
        extra = (keep,) if keep else ()
        yield Variant(f"streamed {tile} d{depth} {keep}", 1.3 * rows.idleness(tile), functools.partial(streamed.programs, *shared, tile, depth, 1, *extra))
    for warps, depth, each in SPLIT:
        tile = rows.streaming_tile(warps)
        parts = min(ceil_div(rows.size, depth * tile.columns), each * card.multiprocessors // max(rows.programs(tile), 1))
        if parts > 1:
            programs = functools.partial(streamed.programs, *shared, tile, depth, parts)
            yield Variant(f"split {tile} {each}", 1.6 * rows.idleness(tile, parts), programs, streamed.workspace_bytes(rows, tile, parts))
