"""Both conversions on a CPU, in one pass whose speed is that of memory, or in cache that of the vector divider.

A task is a tile: some rows, each a run of columns that is converted a vector at a time. Along a run the scale either
stays the same or comes from a table. Where runs would be short, as with three channels last, the table repeats the
scales, so that many runs join into one. Large results are stored past the caches, which saves reading them first.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dnnkit.backends.cpu import codes, floats, targets
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import Pixels
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import CLOCK, Launch, Work, threads_for
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import F32, F64, I32, I64, Index, Value
from dnnkit.core.arrays import CACHE_LINE, numpy_address
from dnnkit.core.dtypes import FLOAT32, FLOAT64, DType
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.loops import Loop, merged
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, OpenKernel, Run
from dnnkit.ops.cpu_offers import BYTES_A_CYCLE
from dnnkit.ops.quantize.problem import OUT, PARAMETERS, QuantizeProblem, Scaling, X

_UNROLL = 4  # the vectors of float32 that give one of bytes
_TASK = 16384  # elements
_STRIDED_RUN = 256  # columns, few enough that the next row finds their cache lines
_REPEATED_RUN = 4096  # columns, whose table stays in the second-level cache
_STREAMED_BYTES = 16_000_000  # a call that moves this much leaves little of its result in any cache
_STREAMED_RUN = 2048  # columns; the cache lines at the ends of a run are written in the ordinary way
_AHEAD = 4096  # bytes


class Convert(NamedTuple):
    target: Target
    x: DType
    out: DType
    x_dense: bool  # along a run
    out_dense: bool
    per_column: bool  # whether the parameters change along a run
    outer_loops: int

    @property
    def arithmetic(self) -> DType:
        return FLOAT64 if self.x == FLOAT64 else FLOAT32

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.arithmetic)

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.target))
        arrays = [b.array(place) for place in range(4)]

        def strides(loop: str) -> list[Value]:
            return [b.argument(f"{loop}.{place}") for place in (X, OUT, PARAMETERS)]

        with b.tasks() as task:
            offsets, extents = [b.index(0)] * 3, {}
            for loop in ("columns", "rows", *(f"outer{n}" for n in range(self.outer_loops))):
                blocks, block = b.argument(f"{loop}.blocks"), b.argument(f"{loop}.block")
                task, index = task // blocks, task % blocks
                offsets = [offset + index * stride for offset, stride in zip(offsets, strides(f"{loop}.block"))]
                extents[loop] = b.at_most(b.argument(f"{loop}.size") - index * block, block)

            row_strides, (x_stride, out_stride, _) = strides("rows"), strides("columns")
            with b.loop(extents["rows"]) as row:
                x_at, out_at, channel = (offset + row * stride for offset, stride in zip(offsets, row_strides))
                x = Pixels(arrays[X] + x_at, self.x, 0, self.x.size if self.x_dense else x_stride)
                out = Pixels(arrays[OUT] + out_at, self.out, 0, self.out.size if self.out_dense else out_stride)
                tables = arrays[2] + channel * self.arithmetic.size, arrays[3] + channel * 4
                self._run(b, x, out, tables, extents["columns"])
        b.end_streams()
        return b.module

    def _run(self, b: KernelBuilder, x: Pixels, out: Pixels, tables: tuple[Value, Value], length: Value) -> None:
        lanes, types = self.lanes, (floats.stored_type(self.arithmetic), I32)
        constant = [b.broadcast(b.load(type, table), lanes) for type, table in zip(types, tables)]

        def parameters(column: Index, count: int) -> list[Value]:
            if not self.per_column:
                return constant
            loaded = (b.load(t.times(count), table + column * (t.bits // 8)) for t, table in zip(types, tables))
            return [b.resize(each, lanes) for each in loaded]

        def convert(first: Value, count: int, vectors: int = 1, *, streams: bool = False) -> None:
            columns = [first + vector * lanes for vector in range(vectors)]
            stored = [b.resize(x.read(b, 0, column, count), lanes) for column in columns]
            scales, zero_points = zip(*(parameters(column, count) for column in columns))
            if self.out.is_integer:
                results = [b.resize(self._quantized(b, stored, scales, zero_points), count * vectors)]
            else:
                results = [b.resize(self._dequantized(b, *each), count) for each in zip(stored, scales, zero_points)]
            for column, result in zip(columns, results):
                if streams:
                    b.stream(result, out.at(0, column))
                else:
                    out.write(b, result, 0, column)

        done, step = b.variable(0), _UNROLL * lanes

        def whole_steps(*, streams: bool) -> None:
            first = done.get()
            span = (length - first) & -step
            with b.loop(span, step) as column:
                for ahead in range(0, step * self.x.size, CACHE_LINE) if streams else ():
                    b.prefetch(x.at(0, first + column) + (_AHEAD + ahead), level=1)
                convert(first + column, lanes, _UNROLL, streams=streams)
            done.set(first + span)

        if self.x_dense and self.out_dense:
            to_line = -b.reinterpret(out.start, I64) & CACHE_LINE - 1
            with b.when((length >= b.argument("least_streamed")) & (to_line % self.out.size).equals(0)):
                done.set(to_line // self.out.size)
                with b.loop(done.get(), lanes) as column:
                    convert(column, lanes)
                whole_steps(streams=True)
            whole_steps(streams=False)
        for fills_a_vector in b.either(length >= lanes):
            count, first = lanes if fills_a_vector else 1, done.get()
            with b.loop(length - first, count) as column:  # The last vector steps back, so there is no tail.
                convert(b.at_most(first + column, length - count), count)

    def _quantized(
        self, b: KernelBuilder, stored: Sequence[Value], scales: Sequence[Value], zero_points: Sequence[Value]
    ) -> Value:
        scaled = [floats.widen(b, self.x, each) / scale for each, scale in zip(stored, scales)]
        if self.out.size == 1 and self.arithmetic == FLOAT32 and not self.per_column:
            return codes.to_bytes(b, scaled, codes.ZeroPoint.of(b, zero_points[0]), self.out)
        return b.concatenate([codes.to_codes(b, *each, self.out) for each in zip(scaled, zero_points)])

    def _dequantized(self, b: KernelBuilder, stored: Value, scale: Value, zero_point: Value) -> Value:
        code = codes.from_codes(b, stored, self.x)
        if self.x.size == 4:  # The difference can pass int32.
            code, zero_point = (b.convert(each, code.type.of(F64)) for each in (code, zero_point))
        return b.convert(code - zero_point, code.type.of(F32)) * scale


class _Tiling(NamedTuple):
    loops: list[Loop]  # columns, rows, and then the others from the inside out
    columns: int
    table: np.ndarray | None = None  # if the parameters repeat, the channel of each column of a tile


def _repeating(loops: list[Loop], lanes: int) -> _Tiling | None:
    """Short runs joined across the axis, if they lie end to end."""
    axis = next((depth for depth, loop in enumerate(loops) if loop.strides[PARAMETERS]), None)
    if axis is None or loops[-1].size >= _UNROLL * lanes:
        return None
    plain = [Loop(loop.size, (*loop.strides[:PARAMETERS], 0)) for loop in loops]
    period = math.prod(loop.size for loop in loops[axis:])
    if period > _TASK or len(merged(plain[axis:])) > 1:
        return None
    run, *others = reversed(merged(plain))
    whole_vectors = math.lcm(period, _UNROLL * lanes)
    columns = min(round_up(_REPEATED_RUN, whole_vectors if whole_vectors <= _TASK else period), run.size)
    table = np.arange(columns) % period // (period // loops[axis].size)
    return _Tiling([Loop(run.size, (*run.strides[:PARAMETERS], 1)), *others], columns, table)


def _tiling(problem: QuantizeProblem, lanes: int) -> _Tiling:
    """Columns follow the innermost loop that fills a vector, and rows the one in which x moves least."""
    loops = problem.loops or [Loop(1, (problem.x.dtype.size, problem.out.dtype.size, 0))]
    if tiling := _repeating(loops, lanes):
        return tiling
    loops.reverse()
    run = loops.pop(max(range(len(loops)), key=lambda depth: min(loops[depth].size, lanes)))
    loops.sort(key=lambda loop: abs(loop.strides[X]))
    crosses_rows = loops and any(abs(run.strides[place]) > abs(loops[0].strides[place]) > 0 for place in (X, OUT))
    return _Tiling([run, *loops], round_up(even_share(run.size, _STRIDED_RUN if crosses_rows else _TASK), 64))


def _work(problem: QuantizeProblem, target: Target, tiling: _Tiling) -> Work:
    outer_loops = round_up(max(len(tiling.loops) - 2, 1), 2)  # so that a batch of one needs no kernel of its own
    run, rows, *outer = tiling.loops + [Loop(1, (0, 0, 0))] * (2 + outer_loops - len(tiling.loops))
    levels = {
        "columns": (run, tiling.columns),
        "rows": (rows, even_share(rows.size, _TASK // min(tiling.columns, run.size))),
        **{f"outer{n}": (loop, 1) for n, loop in enumerate(outer)},
    }
    arguments = {"least_streamed": _STREAMED_RUN if problem.bytes_moved >= _STREAMED_BYTES else 1 << 62}
    for name, (loop, block) in levels.items():
        arguments |= {f"{name}.size": loop.size, f"{name}.block": block, f"{name}.blocks": ceil_div(loop.size, block)}
        for place, stride in enumerate(loop.strides):
            arguments |= {f"{name}.{place}": stride, f"{name}.block.{place}": block * stride}
    if tiling.table is not None:
        arguments[f"columns.block.{PARAMETERS}"] = 0

    x, out = problem.x.dtype, problem.out.dtype
    dense = run.strides[X] == x.size, run.strides[OUT] == out.size
    kernel = Convert(target, x, out, *dense, bool(run.strides[PARAMETERS]), outer_loops)
    return Work(kernel, math.prod(arguments[f"{name}.blocks"] for name in levels), arguments, {})


def candidates(problem: QuantizeProblem, settings: Settings) -> list[Candidate]:
    target, cycles = targets.current(FLOAT32), problem.bytes_moved / BYTES_A_CYCLE

    def build() -> OpenKernel:
        tiling = _tiling(problem, target.lanes(problem.arithmetic))
        launch = Launch(_work(problem, target, tiling), 4, threads_for(cycles), settings)

        def bind(scaling: Scaling) -> Run:
            scales, zero_points = scaling if tiling.table is None else (each[tiling.table] for each in scaling)

            def run(arrays: Sequence[Any], at: list[int]) -> None:
                launch.run(0, *at, numpy_address(scales), numpy_address(zero_points))

            return run

        return OpenKernel(bind, 0)

    return [Candidate("runs", cycles / CLOCK, 0, build)]
