"""Choosing the size of a thread's block in blocks.py. The rates were measured on an H100."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dnnkit.backends.gpu.blocks import Blocks, Layout
from dnnkit.backends.gpu.grid import Grid
from dnnkit.core.integers import ceil_div

OFFERED = 3
MOST_CELLS = 170  # that a thread loads; the time to compile grows with them
MOST_VALUES = 400


class Work(NamedTuple):
    """Of one block."""

    loads: Mapping[int, tuple[int, ...]]  # for each input by its place in the layout, the cells along each axis
    instructions: float  # of arithmetic, for one element of each cell
    kept: int = 0  # cells of intermediate results, which stay in registers beside those loaded


def best(
    layout: Layout, grid: Grid, units: Sequence[int], work: Callable[[tuple[int, ...]], Work], bytes_moved: int
) -> list[tuple[Blocks, float]]:
    """The most promising, each with its time over that of moving the bytes. Their sizes are multiples of `units`."""
    shape, found = layout.specs[0].shape, []
    choices = [
        [unit * times for times in (1, 2, 4, 7, 8, 14, 16) if times == 1 or unit * times < 2 * shape[d]]
        for d, unit in zip(layout.axes, units)
    ]
    widths = [width for width in (2, 4, 8, 16) if width <= layout.width] or [1]
    for block in itertools.product(*choices):
        needs = work(block)
        cells = _cells(block, needs)
        for width in widths:
            if cells <= MOST_CELLS and cells * width <= MOST_VALUES:
                blocks = Blocks(layout, block, width, grid)
                found.append((blocks, _slowdown(blocks, needs, bytes_moved)))
    return sorted(found, key=lambda each: each[1])[:OFFERED]


def _slowdown(blocks: Blocks, work: Work, bytes_moved: int) -> float:
    """A smooth maximum over what may bound a thread: memory, instructions, and traffic in the first-level cache."""
    layout, threads = blocks.layout, max(math.prod(blocks.counts), 1)
    own = max(bytes_moved, 1) / threads  # a thread's share of the bytes
    accesses = lines = loaded = partial = 0.0
    for place, spec in enumerate(layout.specs):
        *outer, last = work.loads.get(place, blocks.block)
        size = spec.shape[layout.axes[-1]]
        advance = max(round(blocks.block[-1] * size / max(layout.specs[0].shape[layout.axes[-1]], 1)), 1)
        run = math.gcd(layout.run(place, size), advance)
        count = math.prod(outer) * (ceil_div(last, run) + (run > 1 and last > advance + 1))
        apart = (advance if layout.is_planar else blocks.width) * spec.dtype.size
        accesses += count
        lines += count * max(apart / 4, 1)
        if place in work.loads:
            loaded += count * run * blocks.width * spec.dtype.size
        elif layout.is_planar and run < advance:
            partial += count * apart
    instructions = 40 + 5 * accesses + work.instructions * blocks.width
    bounds = own, 32, instructions / 8, 0.8 * lines, loaded / 4, partial
    cells = _cells(blocks.block, work) + work.kept
    registers = 1 + (cells * blocks.width / 600) ** 2 + (cells / 170) ** 2
    idleness = max(256 * layout.card.multiprocessors / threads, 1) ** 0.5
    return sum((bound / own) ** 3 for bound in bounds) ** (1 / 3) * registers * idleness


def _cells(block: Sequence[int], work: Work) -> int:
    """The most that a thread holds."""
    return max(math.prod(block), sum(map(math.prod, work.loads.values())))
