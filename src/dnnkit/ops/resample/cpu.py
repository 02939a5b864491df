"""Resampling on a CPU. A task is some planes of rows, each a run of `out` that is computed a few vectors at a time.

Where runs cross the axis, one index serves a whole run, and memory bounds the speed. Where they follow it, a task first
turns its indices into a table of offsets. Every row then gathers by that table, at the speed of two loads an element.
"""

from collections.abc import Callable
from typing import NamedTuple

from dnnkit.backends.cpu import floats, lanes, targets, tiles
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import Run, Span, spans
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.tiles import Level
from dnnkit.backends.cpu.values import I64, Index, Value
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.integers import even_share, round_up
from dnnkit.core.loops import Loop, merged
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE, nothing_to_do, offer
from dnnkit.ops.resample.problem import INDICES, OUT, WEIGHTS, ResampleProblem, X

_TASK = 16384  # elements
_TABLE = 2048  # offsets, which stay in the first-level cache
_LEAST_RUN = 3  # elements; a shorter one is slower than moving lane by lane along another loop

Tap = Callable[[Index, Span], tuple[Value, Value | None]]  # gives that tap's elements as stored, and any weights


class Resampling(NamedTuple):
    target: Target
    dtype: DType
    index_dtype: DType
    weighted: bool
    gathers: bool  # whether runs follow the axis
    dense: tuple[bool, bool]  # whether x and out are, along a run
    width: int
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
            if table:
                with b.when_changed(starts[0]):
                    table.fill(*(Run(corners[p], self.dtype, grid.strides[p][0]) for p in (INDICES, WEIGHTS)), columns)
            for plane, row in b.nest([planes, rows]):
                x, indices, weights, out = (at + grid.offset(p, (row, plane), 1) for p, at in enumerate(corners))
                tap = table.taps(x) if table else lookup.taps(Run(x, self.dtype, x_step), indices, weights)
                for span in spans(b, columns, self.width):
                    result = self._sum(b, tap, lookup.count, span) if self.weighted else tap(0, span)[0]
                    Run(out, self.dtype, out_step).store(b, span, result)
        return b.module

    def _sum(self, b: KernelBuilder, tap: Tap, count: Index, span: Span) -> Value:
        total = b.variable(b.constant(lanes.sum_type(self.dtype, span.lanes), 0))
        with b.loop(count) as number:
            stored, weights = tap(number, span)
            assert weights is not None
            total.set(b.fma(floats.widen(b, self.dtype, stored), weights, total.get()))
        return total.get()


class _Lookup:
    """Reads the caller's indices and weights."""

    def __init__(self, b: KernelBuilder, kernel: Resampling) -> None:
        self._b, self.kernel, self.weight_type = b, kernel, floats.stored_type(kernel.dtype.accumulator)
        self.count: Index = b.argument("taps") if kernel.weighted else 1
        self._size, self._stride = b.argument("axis.size"), b.argument("axis.stride")
        self._index_stride, self._weight_stride = b.argument("taps.indices"), b.argument("taps.weights")

    def offset(self, indices: Value, tap: Index) -> Value:
        """In x."""
        b = self._b
        stored = b.load(floats.stored_type(self.kernel.index_dtype), indices + self._index_stride * tap)
        index = b.convert(stored, I64, signed=True)
        return b.clamp(b.select(index < 0, index + self._size, index), 0, self._size - 1) * self._stride

    def weight(self, weights: Value, tap: Index) -> Value:
        return self._b.load(self.weight_type, weights + self._weight_stride * tap)

    def taps(self, x: Run, indices: Value, weights: Value) -> Tap:
        """For a run that crosses the axis."""
        b, only = self._b, None if self.kernel.weighted else self.offset(indices, 0)

        def tap(number: Index, span: Span) -> tuple[Value, Value | None]:
            stored = x._replace(start=x.start + (self.offset(indices, number) if only is None else only)).read(b, span)
            return stored, b.broadcast(self.weight(weights, number), span.lanes) if only is None else None

        return tap


class _Table:
    """The offsets and the weights of a task's columns, tap by tap. The last column repeats to fill its vector."""

    def __init__(self, b: KernelBuilder, lookup: _Lookup) -> None:
        self._b, self._lookup, self._kernel, self._pitch = b, lookup, lookup.kernel, b.argument("level0.block")
        self._offsets, self._weights = tiles.room(b, "offsets"), tiles.room(b, "weights")
        self._weight_size = lookup.weight_type.bits // 8

    def fill(self, indices: Run, weights: Run, columns: Value) -> None:
        b, lookup = self._b, self._lookup
        for tap, column in b.nest([lookup.count, self._pitch]):
            cell, output = tap * self._pitch + column, b.at_most(column, columns - 1)
            b.store(lookup.offset(indices.at(output), tap), self._offsets + cell * 8)
            if self._kernel.weighted:
                b.store(lookup.weight(weights.at(output), tap), self._weights + cell * self._weight_size)

    def taps(self, x: Value) -> Tap:
        b, element = self._b, floats.stored_type(self._kernel.dtype)

        def tap(number: Index, span: Span) -> tuple[Value, Value | None]:
            cell = self._pitch * number + span.first
            offsets = (b.load(I64, self._offsets + cell * 8 + lane * 8) for lane in range(span.lanes))
            stored = b.vector([b.load(element, x + offset) for offset in offsets])
            if not self._kernel.weighted:
                return stored, None
            return stored, b.load(self._lookup.weight_type.times(span.lanes), self._weights + cell * self._weight_size)

        return tap


def _work(problem: ResampleProblem) -> Work:
    x, indices, weights, out, axis = problem.x, problem.indices, problem.weights, problem.out, problem.axis
    target, dtype = targets.current(FLOAT32), problem.kernel_dtype
    weight_strides = weights.strides if weights else (0, 0)
    along = Loop(out.shape[axis], (0, indices.strides[0], weight_strides[0], out.strides[axis]))
    loops = merged(along if d == axis else Loop(out.shape[d], (x.strides[d], 0, 0, out.strides[d])) for d in out.order)
    loops = loops[::-1] or [Loop(1, (dtype.size, 0, 0, dtype.size))]
    run = loops.pop(max(range(len(loops)), key=lambda depth: min(loops[depth].size, _LEAST_RUN)))

    gathers, dense = any(run.strides[INDICES:OUT]), (run.strides[X] == dtype.size, run.strides[OUT] == dtype.size)
    width = lanes.width_for(run.size, target, dtype, lanes.WIDEST if all(dense) else 1)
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
    kernel = Resampling(target, dtype, indices.dtype, bool(weights), gathers, dense, width, len(levels))
    return Work(kernel, tiles.task_count(levels), arguments | tiles.arguments(levels), scratch)


def candidates(problem: ResampleProblem, settings: Settings) -> list[Candidate]:
    if not problem.out.size:
        return nothing_to_do()
    work = _work(problem)
    cycles = problem.bytes_moved / BYTES_A_CYCLE + problem.out.size * problem.taps * bool(work.scratch)
    return [offer("gathers" if work.scratch else "runs", work, cycles, settings, 4)]
