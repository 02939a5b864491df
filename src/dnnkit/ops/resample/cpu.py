"""Resampling on a CPU. A task is some planes of rows, each a run of `out` that is computed a few vectors at a time.

Where runs cross the axis, one index serves a whole run, and memory bounds the speed. Where they follow it, a task first
turns its indices into a table of offsets. Every row then gathers by that table, at the speed of two loads an element.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from dnnkit.backends.cpu import floats, lanes, targets, tiles
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.tiles import Level
from dnnkit.backends.cpu.values import I64, Index, Value
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.integers import even_share, power_of_two_below, round_up
from dnnkit.core.loops import Loop, merged
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE, nothing_to_do, offer
from dnnkit.ops.resample.problem import INDICES, OUT, WEIGHTS, ResampleProblem, X

_TASK = 16384  # elements
_TABLE = 2048  # offsets, which stay in the first-level cache
_UNROLLED_TAPS = 4
_SHORT_RUN = 4  # elements, which move as one vector of just that many
_LEAST_RUN = 3  # elements; a shorter one is slower than moving lane by lane along another loop


class Tap(NamedTuple):
    """One term of a run's sums."""

    read: Callable[[Span], Value]  # the elements, as they are stored
    weights: Callable[[Span], Value]


class Resampling(NamedTuple):
    target: Target
    dtype: DType
    index_dtype: DType
    weighted: bool
    taps: int | None  # if they are few enough to unroll
    gathers: bool  # whether runs follow the axis
    dense: tuple[bool, bool]  # whether x and out are, along a run
    width: int
    short: bool  # whether a run is one vector
    levels: int

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        grid, arrays = tiles.Grid(b, self.levels, 4), [b.array(place) for place in range(4)]
        x_step, out_step = (self.dtype.size if d else grid.strides[p][0] for d, p in zip(self.dense, (X, OUT)))
        lookup = _Lookup(b, self)
        table = _Table(b, lookup) if self.gathers else None
        with b.tasks() as task:
            starts, (columns, rows, planes, *_) = grid.tile(task)
            corners = [array + grid.offset(place, starts) for place, array in enumerate(arrays)]
            last = grid.sizes[0] - starts[0] - self.width
            if table:
                with b.when_changed("table", starts[0]):
                    table.fill(last, *(Run(corners[p], self.dtype, grid.strides[p][0]) for p in (INDICES, WEIGHTS)))
            for x, indices, weights, out in _rows(b, grid, corners, rows, planes):
                run = Run(x, self.dtype, x_step)
                tap = partial(table.tap, x) if table else partial(lookup.tap, run, indices, weights)
                unrolled = [tap(number) for number in range(self.taps or 0)]
                with b.loop(self.width if self.short else columns, self.width) as column:
                    span = Span(column if self.short else b.at_most(column, last), self.width)
                    source = Span(column, self.width) if table else span
                    if not self.weighted:
                        result = unrolled[0].read(source)
                    else:
                        result = self._sum(b, unrolled or (tap(number) for (number,) in b.nest([lookup.count])), source)
                    Run(out, self.dtype, out_step).store(b, span, result)
        return b.module

    def _sum(self, b: KernelBuilder, taps: Iterable[Tap], span: Span) -> Value:
        total = b.variable(b.constant(lanes.sum_type(self.dtype, span.lanes), 0))
        for tap in taps:
            total.set(b.fma(floats.widen(b, self.dtype, tap.read(span)), tap.weights(span), total.get()))
        return total.get()


def _rows(
    b: KernelBuilder, grid: tiles.Grid, corners: list[Value], rows: Value, planes: Value
) -> Iterator[list[Value]]:
    """Where each row of a tile starts in each array. Rows can be so short that multiplying would show."""
    with b.loop(planes) as plane:
        starts = [b.variable(corner + strides[2] * plane) for corner, strides in zip(corners, grid.strides)]
        with b.loop(rows):
            yield [start.get() for start in starts]
            for start, strides in zip(starts, grid.strides):
                start.set(start.get() + strides[1])


class _Lookup:
    """Reads the caller's indices and weights."""

    def __init__(self, b: KernelBuilder, kernel: Resampling) -> None:
        self._b, self.kernel, self.weight_type = b, kernel, floats.stored_type(kernel.dtype.accumulator)
        self.count: Index = kernel.taps or b.argument("taps")
        self._size, self._stride = b.argument("axis.size"), b.argument("axis.stride")
        self._index_stride, self._weight_stride = b.argument("taps.indices"), b.argument("taps.weights")

    def offset(self, indices: Value, number: Index) -> Value:
        """In x."""
        b = self._b
        stored = b.load(floats.stored_type(self.kernel.index_dtype), indices + number * self._index_stride)
        index = b.convert(stored, I64, signed=True)
        return b.clamp(b.select(index < 0, index + self._size, index), 0, self._size - 1) * self._stride

    def weight(self, weights: Value, number: Index) -> Value:
        return self._b.load(self.weight_type, weights + number * self._weight_stride)

    def tap(self, x: Run, indices: Value, weights: Value, number: Index) -> Tap:
        """For a run that crosses the axis."""
        b, taken = self._b, x._replace(start=x.start + self.offset(indices, number))
        return Tap(partial(taken.read, b), lambda span: b.broadcast(self.weight(weights, number), span.lanes))


class _Table:
    """The offsets and the weights for a task's vectors, tap by tap. A vector that steps back has its own entries."""

    def __init__(self, b: KernelBuilder, lookup: _Lookup) -> None:
        self._b, self._lookup, self._kernel, self._pitch = b, lookup, lookup.kernel, b.argument("level0.block")
        self._offsets, self._weights = tiles.room(b, "offsets"), tiles.room(b, "weights")
        self._weight_size = lookup.weight_type.bits // 8

    def fill(self, last: Value, indices: Run, weights: Run) -> None:
        """`last` is the column at which the run's last vector starts."""
        b, lookup = self._b, self._lookup
        for number, column in b.nest([lookup.count, self._pitch]):
            cell, lane = number * self._pitch + column, column % self._kernel.width
            output = b.at_most(column - lane, last) + lane
            b.store(lookup.offset(indices.at(output), number), self._offsets + cell * 8)
            if self._kernel.weighted:
                b.store(lookup.weight(weights.at(output), number), self._weights + cell * self._weight_size)

    def tap(self, x: Value, number: Index) -> Tap:
        b, element, first = self._b, floats.stored_type(self._kernel.dtype), number * self._pitch

        def read(span: Span) -> Value:
            offsets = self._offsets + (first + span.first) * 8
            return b.vector([b.load(element, x + b.load(I64, offsets + lane * 8)) for lane in range(span.lanes)])

        def weights(span: Span) -> Value:
            at = self._weights + (first + span.first) * self._weight_size
            return b.load(self._lookup.weight_type.times(span.lanes), at)

        return Tap(read, weights)


def _width(length: int, target: Target, dtype: DType, *, dense: bool) -> int:
    """Never more than the run, so that the last vector can step back over the one before it."""
    registers = lanes.WIDEST if dense else 1
    return min(lanes.width_for(length, target, dtype, registers), power_of_two_below(length))


def _work(problem: ResampleProblem) -> Work:
    x, indices, weights, out, axis = problem.x, problem.indices, problem.weights, problem.out, problem.axis
    target, dtype = targets.current(FLOAT32), problem.kernel_dtype
    weight_strides = weights.strides if weights else (0, 0)
    along = Loop(out.shape[axis], (0, indices.strides[0], weight_strides[0], out.strides[axis]))
    loops = merged(along if d == axis else Loop(out.shape[d], (x.strides[d], 0, 0, out.strides[d])) for d in out.order)
    loops = loops[::-1] or [Loop(1, (dtype.size, 0, 0, dtype.size))]
    run = loops.pop(max(range(len(loops)), key=lambda depth: min(loops[depth].size, _LEAST_RUN)))

    gathers, dense = any(run.strides[INDICES:OUT]), (run.strides[X] == dtype.size, run.strides[OUT] == dtype.size)
    short = all(dense) and run.size <= _SHORT_RUN
    width = run.size if short else _width(run.size, target, dtype, dense=all(dense))
    columns = round_up(even_share(run.size, _TABLE // max(problem.taps, 1) if gathers else _TASK), width)
    levels = tiles.padded([Level(run, columns), *tiles.filling(loops[:2], _TASK // columns), *map(Level, loops[2:])], 4)

    arguments = {
        "axis.size": x.shape[axis],
        "axis.stride": x.strides[axis],
        "taps": problem.taps,
        "taps.indices": indices.strides[-1],
        "taps.weights": weight_strides[-1],
    }
    cells = columns * problem.taps
    scratch = {"offsets": cells * 8, "weights": cells * weights.dtype.size if weights else 0} if gathers else {}
    taps = problem.taps if 0 < problem.taps <= _UNROLLED_TAPS else None
    kernel = Resampling(target, dtype, indices.dtype, bool(weights), taps, gathers, dense, width, short, len(levels))
    return Work(kernel, tiles.task_count(levels), arguments | tiles.arguments(levels), scratch)


def candidates(problem: ResampleProblem, settings: Settings) -> list[Candidate]:
    if not problem.out.size:
        return nothing_to_do()
    work = _work(problem)
    cycles = problem.bytes_moved / BYTES_A_CYCLE + problem.out.size * problem.taps * bool(work.scratch)
    return [offer("gathers" if work.scratch else "runs", work, cycles, settings, 4)]
