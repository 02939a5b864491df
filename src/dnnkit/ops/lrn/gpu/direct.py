"""The kernels and blocks that can serve an LRN on a GPU, each with its estimate."""

import functools
import math
from collections.abc import Iterator

from dnnkit.backends.gpu import block_sizes
from dnnkit.backends.gpu.blocks import Blocks, Layout
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import grid_for
from dnnkit.backends.gpu.views import reaches
from dnnkit.ops import gpu_candidates
from dnnkit.ops.gpu_candidates import Variant
from dnnkit.ops.lrn.gpu import blocked, looped
from dnnkit.ops.lrn.problem import LrnProblem


def variants(problem: LrnProblem, card: Card) -> Iterator[Variant]:
    sides = [problem.reach(axis) for axis in problem.axes] or [(0, 0)]
    layout = Layout(problem.arrays[::-1], problem.axes or (1,), card)
    grid, rims = grid_for(card, [3 * max(reaches(*problem.arrays))]), [sum(each) for each in sides]

    def work(block: tuple[int, ...]) -> block_sizes.Work:
        def cells(times: int) -> tuple[int, ...]:
            return tuple(size + times * rim for size, rim in zip(block, rims))

        if problem.dy:
            loads, rimmed = {blocked.X: cells(2), blocked.DY: cells(1)}, math.prod(cells(1))
            kept = 2 * rimmed if len(rims) == 1 else 0  # With more axes, sharing the rim gains more than these cost.
            return block_sizes.Work(loads, 5 * math.prod(cells(2)) + 14 * rimmed, kept)
        return block_sizes.Work({blocked.X: cells(1)}, 5 * math.prod(cells(1)) + 8 * math.prod(block))

    offered = block_sizes.best(layout, grid, [1] * len(sides), work, problem.bytes_moved)
    for blocks, slowdown in offered:
        yield Variant(f"blocked {blocks}", slowdown, functools.partial(blocked.programs, problem, blocks, sides))
    if not offered:
        blocks, cells = Blocks(layout, [1] * len(sides), layout.width, grid), math.prod(rim + 1 for rim in rims)
        yield Variant(
            "looped", cells ** (len(problem.arrays) - 1) / 4, functools.partial(looped.programs, problem, blocks, sides)
        )


why_not, candidates = gpu_candidates.why_not, functools.partial(gpu_candidates.candidates, variants)
