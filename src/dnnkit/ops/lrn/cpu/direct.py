"""LRN on a CPU as the dispatcher sees it: tiles that stay in the cache, with few cells in their borders."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu import lanes, targets, tiles
from dnnkit.backends.cpu.epilogue import EpilogueForm, epilogue_arguments
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.tiles import Level
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import FLOAT32
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.loops import Loop, merged
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE, nothing_to_do, offer
from dnnkit.ops.lrn.cpu.kernel import MOST_UNROLLED, QUICK_POWERS, STAGES, Lrn
from dnnkit.ops.lrn.problem import LrnProblem

_TILE = 4096  # elements of a stage, where borders do not call for more
_LARGEST_TILES = {"tiles": 32768, "small tiles": 2048}
_BORDERS_A_BLOCK = 8
_ROW = 64  # elements, which fill the widest vector


class _Dimension(NamedTuple):
    loop: Loop
    before: int = 0
    after: int = 0
    border: int = 0  # the cells that a stage adds to a block


def _dimensions(problem: LrnProblem) -> list[_Dimension]:
    """Innermost first."""
    found: list[_Dimension] = []
    reaches = {axis: reach for axis in problem.axes if any(reach := problem.reach(axis))}
    for windowed, axes in itertools.groupby(problem.x.order, reaches.__contains__):
        loops = {
            axis: Loop(problem.x.shape[axis], tuple(each.strides[axis] for each in problem.arrays)) for axis in axes
        }
        if windowed:
            found += (
                _Dimension(loop, *reaches[n], sum(reaches[n]) * (1 + bool(problem.dy))) for n, loop in loops.items()
            )
        else:
            found += map(_Dimension, merged(loops.values()))
    still = _Dimension(Loop(1, (0,) * len(problem.arrays)))
    return [*found[::-1], *[still] * (4 - len(found))]


def _blocks(dimensions: Sequence[_Dimension], register: int, largest: int) -> list[int]:
    """Outer blocks without a border are halved first, then whichever is furthest above its least size."""
    blocks = [each.loop.size for each in dimensions]
    for limit, borders, row in ((min(_TILE, largest), _BORDERS_A_BLOCK, _ROW), (largest, 1, register)):
        least = [max(borders * each.border, 1 if level else row) for level, each in enumerate(dimensions)]
        while math.prod(block + each.border for block, each in zip(blocks, dimensions)) > limit:
            if not (large := [level for level, block in enumerate(blocks) if block >= 2 * least[level]]):
                break
            plain = [level for level in large if level and not dimensions[level].border]
            level = plain[-1] if plain else max(large, key=lambda n: blocks[n] / least[n])
            blocks[level] = round_up(ceil_div(blocks[level], 2), 1 if level else row)
    return blocks


def _work(problem: LrnProblem, largest: int) -> Work:
    target, dtype, dimensions = targets.current(FLOAT32), problem.x.dtype, _dimensions(problem)
    size, dense = dtype.accumulator.size, tuple(stride == dtype.size for stride in dimensions[0].loop.strides)
    registers = lanes.WIDEST if all(dense) else 1
    blocks = _blocks(dimensions, target.lanes(dtype), largest)
    width = lanes.width_for(blocks[0], target, dtype, registers)

    levels, volume = [], size
    for each, block in zip(dimensions, blocks):
        levels.append(Level(Loop(each.loop.size, (volume, *each.loop.strides)), block))
        volume = round_up(volume * (block + each.border), CACHE_LINE)
    moving = next((level for level in levels if level.blocks > 1), levels[0])
    arguments = {
        **tiles.arguments(levels),
        **epilogue_arguments(problem.epilogue),
        **{f"{side}{n}": getattr(each, side) for n, each in enumerate(dimensions) for side in ("before", "after")},
        **{f"ahead{place}": moving.block * stride for place, stride in enumerate(moving.loop.strides[1:])},
        **{"k": problem.k, "scale": problem.scale, "beta": problem.beta, "volume": volume},
    }
    # Each stage starts where the stores of a whole row fall on cache lines.
    _, before, after, border = dimensions[0]
    leads = border if problem.dy else before, 0, after, after
    arguments |= {f"{name}.start": -lead * size % CACHE_LINE for name, lead in zip(STAGES, leads)}
    taps = tuple(count if (count := each.before + each.after + 1) <= MOST_UNROLLED else None for each in dimensions)
    used = True, len(taps) - taps.count(1) > 1, bool(problem.dy), bool(problem.dy)
    scratch = {name: (volume + width * size + CACHE_LINE) * is_used for name, is_used in zip(STAGES, used)}
    power = problem.beta if problem.beta in QUICK_POWERS else None
    kernel = Lrn(target, dtype, dense, taps, power, width, EpilogueForm.of(problem.epilogue))
    return Work(kernel, tiles.task_count(levels), arguments, scratch)


def candidates(problem: LrnProblem, settings: Settings) -> list[Candidate]:
    """Small tiles are for a workspace limit."""
    if not problem.out.size:
        return nothing_to_do()
    cycles = problem.bytes_moved / BYTES_A_CYCLE + problem.operations / 8
    offers: list[Candidate] = []
    for name, largest in _LARGEST_TILES.items():
        if not offers or offers[-1].workspace_bytes:
            offers.append(
                offer(name, _work(problem, largest), cycles * (1 + len(offers)), settings, len(problem.arrays))
            )
    return offers
