"""The kernels and tiles that can serve a pooling on a GPU, each with its estimate."""

import functools
import math
from collections.abc import Iterator

from dnnkit.backends.gpu import block_sizes, short_rows
from dnnkit.backends.gpu.blocks import Blocks, Layout, cells_of
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid
from dnnkit.core.integers import ceil_div
from dnnkit.ops import gpu_candidates
from dnnkit.ops.gpu_candidates import Variant
from dnnkit.ops.pool.gpu import blocked, looped, operands, planes, spans, spreading
from dnnkit.ops.pool.problem import PoolProblem

_PLANE_TILES = (1, 1), (4, 16), (4, 1)  # warps, and the cache lines that a tile spans down a strided axis
_DEPTH = 4  # of loads in flight


def variants(problem: PoolProblem, card: Card) -> list[Variant]:
    grid, layout = spans.grid_of(problem, card), operands.layout_of(problem, card)
    if planes.is_global(problem):
        found = _spreading(problem, card) if problem.backward else _planes(problem, card, grid)
        return list({each.name: each for each in found}.values())
    return list(_blocked(problem, layout, grid)) or [_looped(problem, layout, grid)]


why_not, candidates = gpu_candidates.why_not, functools.partial(gpu_candidates.candidates, variants)


def _spreading(problem: PoolProblem, card: Card) -> Iterator[Variant]:
    for variant in gpu_candidates.tilings(spreading.programs, problem, card):
        yield variant._replace(name=f"spreading {variant.name}")


def _planes(problem: PoolProblem, card: Card, grid: Grid) -> Iterator[Variant]:
    rows = planes.rows_of(problem, card)
    if short_rows.suits(rows, 1):
        yield Variant("packed", 0.99, functools.partial(planes.packed_programs, problem, rows, grid))
    for warps, lines in _PLANE_TILES:
        tile = rows.streaming_tile(warps, lines)
        depth = min(_DEPTH, ceil_div(max(rows.size, 1), tile.columns))
        steps = ceil_div(rows.size, depth * tile.columns)
        parts = max(min(steps // 4, 32 // warps * card.multiprocessors // max(rows.programs(tile), 1)), 1)
        for count in sorted({1, parts}):
            programs = functools.partial(planes.programs, problem, rows, grid, tile, depth, count)
            slowdown = rows.idleness(tile, count) * (1 + 0.5 / steps) * (1.1 if count > 1 else 1)
            yield Variant(
                f"{'split' if count > 1 else 'planes'} {tile}",
                slowdown,
                programs,
                planes.workspace_bytes(rows, tile, count),
            )


def _blocked(problem: PoolProblem, layout: Layout, grid: Grid) -> Iterator[Variant]:
    axes, backward = [each.axis for each in problem.axes], problem.backward
    if any(each.uneven or max(each.axis.window, each.axis.stride) > block_sizes.MOST_CELLS for each in problem.axes):
        return

    @functools.cache
    def along(axis: int, size: int) -> tuple[int, int]:
        """The cells that so many outputs take, and their terms."""
        windows = blocked.windows_of(axes[axis], size, backward=backward)
        return len(cells_of(windows)), sum(map(len, windows))

    def work(block: tuple[int, ...]) -> block_sizes.Work:
        cells, terms = zip(*map(along, range(len(block)), block))
        if backward and problem.indices:
            loads = {operands.SOURCE: cells, operands.INDICES: cells}
            return block_sizes.Work(loads, 5 * math.prod(cells) + 3 * math.prod(terms) + math.prod(block))
        steps = sum(math.prod(cells[:n]) * (terms[n] - block[n]) * math.prod(block[n + 1 :]) for n in range(len(block)))
        each = 1 if problem.mode == "avg" else 10 if problem.indices else 2
        return block_sizes.Work(
            {operands.SOURCE: cells}, math.prod(cells) + each * max(steps, 0) + 2 * math.prod(block)
        )

    units = [axis.stride if backward else 1 for axis in axes]
    for blocks, slowdown in block_sizes.best(layout, grid, units, work, problem.bytes_moved):
        yield Variant(f"blocked {blocks}", slowdown, functools.partial(blocked.programs, problem, blocks))


def _looped(problem: PoolProblem, layout: Layout, grid: Grid) -> Variant:
    terms = problem.out.size * math.prod(looped.most_terms(each, backward=problem.backward) for each in problem.axes)
    blocks = Blocks(layout, [1] * len(problem.axes), layout.width, grid)
    return Variant(
        "looped", 1 + terms / max(problem.bytes_moved, 1), functools.partial(looped.programs, problem, blocks)
    )
