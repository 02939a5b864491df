"""Softmax on a CPU as the dispatcher sees it: how rows go into vectors, and vectors into tasks."""

import math
from typing import NamedTuple

from dnnkit.backends.cpu import lanes, targets, tiles
from dnnkit.backends.cpu.epilogue import EpilogueForm, epilogue_arguments
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.tiles import Level
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import FLOAT32
from dnnkit.core.integers import ceil_div, even_share, power_of_two_above, round_up
from dnnkit.core.loops import Loop
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE, nothing_to_do, offer
from dnnkit.ops.softmax.cpu.kernel import MOST_MEASURES, Softmax
from dnnkit.ops.softmax.cpu.passes import Backward, Forward
from dnnkit.ops.softmax.cpu.rows import Shape
from dnnkit.ops.softmax.problem import SoftmaxProblem

_TASK = 16384  # elements
_LARGEST_GROUP = 1 << 20  # bytes of exponentials that may wait for their sum
_MOST_PARTS = 256  # of a row
_ROUND = 64  # parts, if rows are short enough, which the second stage then finds in the cache
_FEWEST_GROUPS = 4  # that keep the threads busy
_SHORT_ROW = 256  # elements
_AHEAD = 1024  # elements


class _Walk(NamedTuple):
    target: Target
    shape: Shape
    within: list[Loop]  # a row, innermost first
    over: list[Loop]  # the rows; a group is cut from the first

    @property
    def vectors(self) -> int:
        """Of one group."""
        return ceil_div(self.within[0].size, self.shape.segment) * math.prod(loop.size for loop in self.within[1:])

    @property
    def groups(self) -> int:
        return ceil_div(self.over[0].size, self.shape.rows) * math.prod(loop.size for loop in self.over[1:])

    @property
    def group_bytes(self) -> int:
        return self.vectors * self.shape.type.lanes * self.shape.type.bits // 8


def _walk(problem: SoftmaxProblem) -> _Walk:
    """Vectors follow the memory of the first array."""
    target, dtype = targets.current(FLOAT32), problem.out.dtype
    register, single = target.lanes(dtype), Loop(1, (dtype.size,) * len(problem.arrays))
    within, over = (problem.loops(within_rows=each)[::-1] or [single] for each in (True, False))

    def appeal(loop: Loop) -> tuple[bool, int, int]:
        return loop.size > 1, loop.strides.count(dtype.size), min(loop.size, register)

    across = appeal(over[0]) > appeal(within[0])
    dense = tuple(stride == dtype.size for stride in (over if across else within)[0].strides)
    widest, length = register * (lanes.WIDEST if all(dense) else 1), within[0].size
    if across:
        rows, segment = lanes.width_for(over[0].size, target, dtype, widest // register), 1
    elif length > _SHORT_ROW // (4 if problem.backward else 1) or over[0].size == 1:
        rows, segment = 1, widest
    else:
        segment = max(power_of_two_above(length), 2) if length <= widest / 2 else register
        rows = min(max(widest // segment, widest // register), 8)
    one_vector = not across and len(within) == 1 and length <= segment
    return _Walk(target, Shape(dtype, rows, segment, dense, len(within), one_vector), within, over)


def _work(problem: SoftmaxProblem, walk: _Walk, stash: str, *, fast: bool, in_parts: bool) -> Work:
    shape, (*inner, outermost), (rows, *outer) = walk.shape, walk.within, walk.over
    elements = problem.row_size * shape.rows
    length, groups = outermost.size, max(_TASK // elements, 1)
    if in_parts:
        length = round_up(ceil_div(length, min(ceil_div(elements, _TASK), _MOST_PARTS)), 1 if inner else shape.segment)
    block = shape.rows * (1 if in_parts else even_share(ceil_div(rows.size, shape.rows), groups))
    levels = tiles.padded([Level(outermost, length), Level(rows, block), *map(Level, outer)], 4)
    tasks, parts = tiles.task_count(levels), levels[0].blocks
    round_tasks = min(max(_ROUND // parts, 1) * parts, tasks) if in_parts else tasks

    form, long = EpilogueForm.of(problem.epilogue), walk.vectors > lanes.LONGEST_CHAIN
    passes = Backward(problem.log, long, form) if problem.backward else Forward(problem.log, fast, long, form)
    ahead, fetched = _fetching(problem, walk, stash, levels[0] if in_parts else None)
    kernel = Softmax(walk.target, shape, passes, stash, "write" if in_parts else "whole", fetched, len(levels))
    arguments = {
        **tiles.arguments(levels),
        **tiles.arguments(list(map(Level, inner)), "inner"),
        **epilogue_arguments(problem.epilogue),
        "tasks": tasks,
        "round_tasks": round_tasks,
        **{f"ahead{place}": distance for place, distance in enumerate(ahead)},
    }
    work = Work(kernel, round_tasks, arguments, {"stash": walk.group_bytes * (stash == "scratch")})
    if not in_parts:
        return work
    shared = round_up(round_tasks * MOST_MEASURES * shape.rows * shape.type.bits // 8, CACHE_LINE)
    first = work._replace(kernel=kernel._replace(stage="measure"))
    return work._replace(shared_bytes=shared, before=first, rounds=ceil_div(tasks, round_tasks))


def _fetching(
    problem: SoftmaxProblem, walk: _Walk, stash: str, part: Level | None
) -> tuple[list[int], tuple[tuple[int, ...], tuple[int, ...]]]:
    """How many bytes ahead in each array, and which of them while measuring and while writing."""
    elements, every = problem.row_size * walk.shape.rows, tuple(range(len(problem.arrays)))
    inputs, output = every[:-1], every[-1:]
    if part:
        ahead = [min(part.block, _TASK) * stride for stride in part.loop.strides]
        return [*ahead[:-1], ahead[-1] // 16], (every, output) if stash == "out" else ((), ())
    ahead = [walk.shape.rows * ceil_div(_AHEAD, elements) * stride for stride in walk.over[0].strides]
    fits = walk.group_bytes * len(every) <= walk.target.cache_bytes // 2
    ahead[-1] *= elements <= _TASK
    if problem.backward and not walk.shape.across and problem.row_size <= _SHORT_ROW:
        return ahead, (every, ())  # The hardware's own fetching keeps up only with long rows.
    if problem.backward:
        return ahead, (output, inputs) if fits and walk.shape.across else ((), ())
    return ahead, (every if fits else output, ())


def _stash(problem: SoftmaxProblem, walk: _Walk, *, in_parts: bool) -> str:
    exact = problem.out.dtype.size >= 4 and not problem.epilogue.beta
    if problem.backward or problem.log:
        return "nowhere"
    if walk.shape.one_vector:
        return "registers"
    if exact and walk.shape.dense[-1] and (walk.shape.rows == 1 or (in_parts and walk.shape.across)):
        return "out"
    return "nowhere" if in_parts or walk.group_bytes > _LARGEST_GROUP else "scratch"


def candidates(problem: SoftmaxProblem, settings: Settings, *, fast: bool = False) -> list[Candidate]:
    if not problem.out.size:
        return nothing_to_do()
    walk, cycles = _walk(problem), problem.bytes_moved / BYTES_A_CYCLE + problem.out.size / 2
    stash = _stash(problem, walk, in_parts=False)
    variants = {"whole rows": (stash, False, 1.0)}
    if stash == "scratch" and walk.group_bytes > tiles.MOST_ON_STACK:
        variants["whole rows, recomputed"] = "nowhere", False, 1.5
    if problem.row_size * walk.shape.rows > 2 * _TASK:
        wins = walk.group_bytes > _LARGEST_GROUP or walk.groups < _FEWEST_GROUPS
        variants["parts"] = _stash(problem, walk, in_parts=True), True, 0.8 if wins else 1.4
    return [
        offer(name, _work(problem, walk, where, fast=fast, in_parts=cut), cycles * cost, settings, len(problem.arrays))
        for name, (where, cut, cost) in variants.items()
    ]
