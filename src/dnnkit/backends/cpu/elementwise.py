"""One pass over arrays of one shape and any strides, whose speed is that of memory.

A task is some rows, each a run of columns that is taken a few vectors at a time. Large results are stored past the
caches, which saves reading them first.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from dnnkit.backends.cpu import lanes, targets, tiles
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import Run, Span, partial_span, spans
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.tiles import Level
from dnnkit.backends.cpu.values import I64, Type, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.integers import even_share, round_up
from dnnkit.core.loops import Loop, merged
from dnnkit.core.spec import ArraySpec

STREAMED_BYTES = 16_000_000  # a call that moves this much leaves little of its result in any cache

_TASK = 16384  # elements
_STRIDED_RUN = 256  # columns, few enough that the next row finds their cache lines
_STREAMED_RUN = 2048  # columns; the cache lines at the ends of a run are written in the ordinary way
_AHEAD = 2048  # bytes


class Operation(Protocol):
    """Its repr is part of the kernel's key."""

    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        """Loads its constants, and gives what computes a span of the last run from the runs."""


class Elementwise(NamedTuple):
    target: Target
    operation: Operation
    dtypes: tuple[DType, ...]  # the result's last
    steps: tuple[int | None, ...]  # along a run, if 1 or 0 elements
    width: int
    levels: int
    exact: bool  # whether the results need no rounding

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        grid = tiles.Grid(b, self.levels, len(self.dtypes))
        compute = self.operation.prepare(b, lanes.sum_type(self.dtypes[-1], self.width))
        with b.tasks() as task:
            starts, (columns, rows, *_) = grid.tile(task)
            corners = [b.array(place) + grid.offset(place, starts) for place in range(len(self.dtypes))]
            with b.loop(rows) as row:
                runs = [
                    Run(corner + row * strides[1], dtype, strides[0] if step is None else step * dtype.size)
                    for corner, strides, dtype, step in zip(corners, grid.strides, self.dtypes, self.steps)
                ]
                done = self._stream(b, runs, columns, compute) if None not in self.steps else 0
                runs = [run._replace(start=run.at(done)) for run in runs]
                for span in spans(b, columns - done, self.width):
                    runs[-1].store(b, span, compute(runs, span), exact=self.exact)
        b.end_streams()
        return b.module

    def _stream(
        self, b: KernelBuilder, runs: list[Run], columns: Value, compute: Callable[[Sequence[Run], Span], Value]
    ) -> Value:
        """Gives the columns that it has done."""
        done, out = b.variable(0), runs[-1]
        if self.width * out.dtype.size < CACHE_LINE:
            return done.get()
        to_line = -b.reinterpret(out.start, I64) & CACHE_LINE - 1
        with b.when((columns >= b.argument("least_streamed")) & (to_line % out.dtype.size).equals(0)):
            head = to_line // out.dtype.size
            with b.when(head > 0):
                span = partial_span(b, b.index(0), self.width, head)
                out.store(b, span, compute(runs, span))
            done.set(head + ((columns - head) & -self.width))
            with b.loop(done.get() - head, self.width) as column:
                span = Span(head + column, self.width)
                for run in runs[:-1]:
                    run.prefetch(b, span, _AHEAD, level=1)
                out.store(b, span, compute(runs, span), streams=True, exact=self.exact)
        return done.get()


def work(
    operation: Operation, arrays: Sequence[ArraySpec], arguments: Mapping[str, float], *, exact: bool = False
) -> Work:
    """Columns follow the innermost loop that fills a vector, and rows the one in which the first array moves least."""
    target, out, sizes = targets.current(FLOAT32), arrays[-1], tuple(array.dtype.size for array in arrays)
    loops = merged(Loop(out.shape[d], tuple(array.strides[d] for array in arrays)) for d in out.order)
    loops = loops[::-1] or [Loop(1, sizes)]
    run = loops.pop(max(range(len(loops)), key=lambda depth: min(loops[depth].size, target.lanes(out.dtype))))
    loops.sort(key=lambda loop: abs(loop.strides[0] or loop.strides[-1]))
    crosses_rows = loops and any(abs(along) > abs(down) > 0 for along, down in zip(run.strides, loops[0].strides))
    columns = round_up(even_share(run.size, _STRIDED_RUN if crosses_rows else _TASK), 64)
    rows = [Level(loop, even_share(loop.size, _TASK // min(columns, run.size))) for loop in loops[:1]]
    levels = tiles.padded([Level(run, columns), *rows, *map(Level, loops[1:])], 2)

    steps = tuple({size: 1, 0: 0}.get(stride) for stride, size in zip(run.strides, sizes))
    width = lanes.width_for(run.size, target, out.dtype, 1 if None in steps else lanes.WIDEST)
    kernel = Elementwise(target, operation, tuple(array.dtype for array in arrays), steps, width, len(levels), exact)
    streams = sum(array.nbytes for array in arrays) >= STREAMED_BYTES and not arguments.get("blend.beta")
    least_streamed = {"least_streamed": _STREAMED_RUN if streams else 1 << 62}
    return Work(kernel, tiles.task_count(levels), {**arguments, **tiles.arguments(levels), **least_streamed}, {})
