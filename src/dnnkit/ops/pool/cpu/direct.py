"""Pooling on a CPU as the dispatcher sees it: the way to fill vectors that suits the strides, and its tiles."""

import itertools
import math
from typing import NamedTuple

from dnnkit.backends.cpu import lanes, targets, tiles
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.epilogue import EpilogueForm, epilogue_arguments
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.tiles import Level
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import FLOAT32
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div, even_share, power_of_two_above
from dnnkit.core.loops import Loop
from dnnkit.core.settings import Settings
from dnnkit.core.spec import dense_strides
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE, nothing_to_do, offer
from dnnkit.ops.pool.cpu import axes, scatter, spread
from dnnkit.ops.pool.cpu.channels import Channels
from dnnkit.ops.pool.cpu.columns import Columns
from dnnkit.ops.pool.cpu.layer import INDICES, OUT, SOURCE, Layer, Tile, key_type
from dnnkit.ops.pool.cpu.wide import Wide
from dnnkit.ops.pool.problem import PoolProblem
from dnnkit.ops.pool.windows import Windows

Way = Channels | Columns | Wide

_AHEAD, _MOST_LINES = 2048, 20  # the bytes by which fetching leads, and the most that a step fetches
_CYCLES_A_STEP = 18  # for one tap or one result, on the widest vector
_FEWEST_TASKS = 4  # that keep the threads busy
_TASK = 32768  # elements of the image
_LONGEST_ROW, _LONGEST_BLOCK = 768, 128  # positions on an axis, whose tables fit the stack
_LARGE_WINDOW = 256  # cells


class Pool(NamedTuple):
    layer: Layer
    way: Way

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.layer.target))
        tile = Tile(b, self.layer)
        with b.tasks() as task:
            tile.move_to(task, column_reaches=not isinstance(self.way, Columns))
            self.way.emit(tile)
        return b.module


class _Walk(NamedTuple):
    windows: list[Windows]  # innermost first
    loops: list[Loop]  # over the result: those axes, the channels and the batch
    image: int  # its place among the strides

    def along(self, way: Way) -> Loop:
        """The loop that its vectors follow."""
        return self.loops[-2 if isinstance(way, Channels) else 0]


def _walk(problem: PoolProblem) -> _Walk:
    """Neighbouring axes that one window covers become one axis."""
    shape, image = problem.image.shape, OUT if problem.backward else SOURCE
    cells = (0, 0, *dense_strides(shape[2:], tuple(range(len(shape) - 2)), 1))
    strides = zip(problem.source.strides, problem.out.strides, (problem.indices or problem.pooled).strides, cells)
    batch, channels, *spatial = map(Loop, problem.out.shape, strides)

    windows: list[Windows] = []
    loops: list[Loop] = []
    for each, loop in zip(problem.axes[::-1], spatial[::-1]):
        inner = windows[-1].size if windows and _is_whole(each) and _is_whole(windows[-1]) else 0
        if inner and (1 in (inner, each.size) or loop.strides[image] == inner * loops[-1].strides[image]):
            size = inner * each.size
            windows[-1] = Windows(Axis(size, size, size), 1)
            loops[-1] = Loop(size if problem.backward else 1, (loop if inner == 1 else loops[-1]).strides)
        else:
            windows.append(each)
            loops.append(loop)
    return _Walk(windows, [*loops, channels, batch], image)


def _is_whole(windows: Windows) -> bool:
    axis = windows.axis
    return (windows.output, axis.window, axis.dilation, axis.before, axis.after) == (1, axis.size, 1, 0, 0)


def _ways(problem: PoolProblem, walk: _Walk, target: Target) -> list[Way]:
    """The likely best first."""
    dtype, windows, (columns, *_, channels, _) = problem.image.dtype, walk.windows[0], walk.loops
    register = target.lanes(dtype)
    side_by_side, planar = (loop.strides[walk.image] == dtype.size for loop in (channels, columns))
    across = Channels(lanes.width_for(channels.size, target, dtype, lanes.WIDEST if side_by_side else 1))
    if side_by_side and problem.taps > _LARGE_WINDOW and not (problem.indices or problem.backward):
        # A large window would push its own cells out of the cache, between one pass over it and the next.
        across = Channels(max(min(power_of_two_above(channels.size), 2 * lanes.WIDEST * register), register))
    along: list[Way] = []
    if sliding := Columns.fitting(windows, register * lanes.WIDEST, backward=problem.backward):
        planes = register * lanes.WIDEST // max(sliding.reads, register)
        shares = not (problem.backward or problem.epilogue.beta) and channels.size >= 4 * planes
        along.append(sliding._replace(planes=planes) if shares else sliding)
    if not problem.backward or windows.axis.dilation == 1:
        length = windows.size if problem.backward else min(windows.axis.window, windows.size)
        wide = Wide(lanes.width_for(length, target, dtype, lanes.WIDEST if planar else 1))
        along.insert(0 if windows.output == 1 else len(along), wide)
    if side_by_side or not along or (not planar and channels.size > windows.size):
        return [across]
    return along


def _blocks(walk: _Walk, way: Way) -> list[int]:
    """A task grows in the order of the memory."""
    rank, sizes = len(walk.windows), [loop.size for loop in walk.loops]
    cells = math.prod(each.size for each in walk.windows) / math.prod(sizes[:rank])  # of the image, for one position
    unit = {0: way.piece} if isinstance(way, Columns) else {rank if isinstance(way, Channels) else 0: way.width}
    order = [rank, *range(rank)] if isinstance(way, Channels) else [*range(rank), rank]
    blocks, room = [1] * len(sizes), int(_TASK / cells)
    for level in order:
        step = unit.get(level, 1)
        most = max((room if level == rank else min(room, _LONGEST_BLOCK if level else _LONGEST_ROW)) // step, 1)
        blocks[level] = step * even_share(ceil_div(sizes[level], step), most)
        room //= min(blocks[level], sizes[level])
    if isinstance(way, Columns) and way.planes > 1:  # Even the last block must have that many.
        blocks[rank] = next(
            n for n in itertools.count(max(blocks[rank], way.planes)) if not 0 < sizes[rank] % n < way.planes
        )
    return blocks


def _paces(problem: PoolProblem, walk: _Walk, way: Way) -> list[int]:
    """The bytes of the source, out and the indices that a step uses, if a task's steps go through them in order.

    They are 0 where the processor's own fetching does as well.
    """
    level, results = (len(walk.windows), way.width) if isinstance(way, Channels) else (0, getattr(way, "piece", 0))
    if not results or not (problem.indices or (isinstance(way, Channels) and not problem.backward)):
        return [0, 0, 0]
    size = walk.loops[level].size
    steps = problem.out.size // size * ceil_div(size, results)
    arrays = problem.source, problem.out, problem.indices
    paces = [array.nbytes // steps if array and array.span[1] == array.nbytes else 0 for array in arrays]
    return [pace if pace <= _MOST_LINES * CACHE_LINE else 0 for pace in paces]


def _layer(problem: PoolProblem, walk: _Walk, way: Way, target: Target, paces: list[int]) -> Layer:
    dtype, index_dtype = problem.image.dtype, problem.indices.dtype if problem.indices else None
    along = walk.along(way)
    dense = [stride == each.size for stride, each in zip(along.strides, (dtype, dtype, index_dtype or dtype))]
    if isinstance(way, Wide):  # It takes one element at a time of what is pooled.
        dense = [
            place != walk.image or (each and walk.windows[0].axis.dilation == 1) for place, each in enumerate(dense)
        ]
    average, terms = problem.mode == "avg", problem.taps
    if problem.backward:
        terms = math.prod(each.most_covering for each in walk.windows)
    tracks = not average and (index_dtype or any(each.may_be_empty for each in walk.windows))
    return Layer(
        target=target,
        dtype=dtype,
        average=average,
        backward=problem.backward,
        index_dtype=index_dtype,
        keys=key_type(math.prod(problem.image.shape[2:])) if tracks else None,
        propagate_nan=problem.propagate_nan,
        long=terms > lanes.LONGEST_CHAIN and (average or problem.backward),
        form=EpilogueForm.of(problem.epilogue),
        rank=len(walk.windows),
        dense=tuple(dense),
        lines=tuple(ceil_div(pace, CACHE_LINE) for pace in paces),
    )


def _work(problem: PoolProblem, walk: _Walk, way: Way, target: Target) -> Work:
    levels, columns = list(map(Level, walk.loops, _blocks(walk, way))), walk.windows[0].axis
    arguments = tiles.arguments(levels) | {"whole_strides_before": columns.before // columns.stride}
    scratch = {}
    for depth, (windows, level) in enumerate(zip(walk.windows, levels)):
        own, scratch[f"axis{depth}"] = axes.arguments(
            depth, windows, level.block, backward=problem.backward, count_padding=problem.count_padding
        )
        arguments |= own
    paces, outermost = _paces(problem, walk, way), walk.windows[-1]
    rows = outermost.most_covering if problem.backward else outermost.axis.extent  # of the source, under one result
    for place, array in enumerate((problem.source, problem.out, problem.indices or problem.source)):
        lead = 0
        if place == SOURCE or (place == INDICES and problem.backward):  # A window's last row is its newest.
            lead = rows * walk.loops[-3].strides[place]
        arguments |= {f"pace{place}": paces[place], f"ahead{place}": lead + _AHEAD}
        arguments |= {f"least{place}": array.span[0], f"past{place}": array.span[1]}
    kernel = Pool(_layer(problem, walk, way, target, paces), way)
    return Work(kernel, tiles.task_count(levels), arguments | epilogue_arguments(problem.epilogue), scratch)


def candidates(problem: PoolProblem, settings: Settings) -> list[Candidate]:
    if not problem.out.size:
        return nothing_to_do()
    walk, target = _walk(problem), targets.current(FLOAT32)
    memory, arrays = problem.bytes_moved / BYTES_A_CYCLE, 2 + bool(problem.indices)
    if problem.backward and problem.mode == "avg" and all(map(_is_whole, problem.axes)):
        return [offer("spread", spread.work(problem), memory, settings, arrays)]
    offers = []
    for place, way in enumerate(_ways(problem, walk, target)):
        lanes_used = min(walk.along(way).size, lanes.WIDEST * target.lanes(problem.out.dtype))
        cycles = (memory + _CYCLES_A_STEP * (problem.operations + problem.out.size) / lanes_used) * (1 + place)
        offers.append(offer(type(way).__name__.lower(), _work(problem, walk, way, target), cycles, settings, arrays))
    if problem.backward and (work := scatter.work(problem, target)):
        cycles = (memory + scatter.cycles(problem, target)) * (1.5 if work.tasks < _FEWEST_TASKS else 1)
        offers.append(offer("scatter", work, cycles, settings, arrays))
    return offers
