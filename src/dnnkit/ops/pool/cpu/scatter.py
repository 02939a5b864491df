"""The gradient of a max pooling, by following the indices. Unlike a gather, it costs the same for any window.

A task owns whole planes, or with channels last whole images, and adds to them in the order of dy, so the bits are the
same on every run. Vectors check the indices and turn them into offsets. One addition at a time bounds its speed.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from dnnkit.backends.cpu import floats, lanes, tiles
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.epilogue import EpilogueForm, epilogue_arguments
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import Run, Span, lane_numbers, spans
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import F32, I32, I64, Value
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.spec import ArraySpec, channels_last_order
from dnnkit.ops.pool.cpu.layer import narrowed
from dnnkit.ops.pool.problem import PoolProblem

_TASK = 16384  # elements of dx or of dy
_CHUNK = 256  # elements of dy whose offsets are found at once
_MOST_TABLED = 3584  # elements of dy, so that their table fits on the stack
_TABLE_ROW = 4 * _MOST_TABLED + 192  # bytes, with room for a last vector
_EXACT = 1 << 20  # below this, a product with a float32 reciprocal divides exactly
_MOST_STAGED = 1 << 20  # elements of dx, if they cannot be summed where they lie


class Scatter(NamedTuple):
    target: Target
    dtype: DType
    index_dtype: DType
    rank: int
    interleaved: bool  # whether the channels are last
    plain: bool  # whether no window is uneven, and no cell cropped
    staged: bool
    disjoint: bool  # whether no cell is in two windows. Adding to 0 then needs no floats, and copies the bits.
    form: EpilogueForm
    tabled: bool  # whether a task is small enough for a table of its windows, which every task shares

    def generate(self) -> Module:
        b, real = KernelBuilder(Module(self.target)), self.dtype if self.disjoint else self.dtype.accumulator
        vector = floats.stored_type(real).times(2 * self.target.lanes(self.dtype))
        offsets, terms = (b.stack(size * (_CHUNK + vector.lanes)) for size in (4, real.size))
        scalar, unroll = (vector.integer if self.disjoint else vector).times(0), vector.lanes // 2
        stage, locate = tiles.room(b, "stage"), _Locator(b, self, vector.lanes)
        if self.tabled:
            locate.fill_table()
        with b.tasks() as task:
            first = task * b.argument("block")
            units = b.at_most(b.argument("units") - first, b.argument("block"))
            dy, indices, dx = (
                Run(b.array(place) + first * b.argument(elements) * dtype.size, dtype, dtype.size)
                for place, (dtype, elements) in enumerate(
                    ((self.dtype, "dy"), (self.index_dtype, "dy"), (self.dtype, "dx"))
                )
            )
            sums = Run(stage, real, real.size) if self.staged else dx
            cleared, cells = b.variable(0), units * b.argument("dx")

            def clear(end: Value) -> None:
                """Just ahead of the additions, so that they find it in the cache."""
                start = cleared.get()
                cleared.set(b.at_least(b.at_most((end + (vector.lanes - 1)) & -vector.lanes, cells), start))
                for span in spans(b, cleared.get() - start, vector.lanes):
                    sums.write(b, span._replace(first=start + span.first), b.constant(vector, 0))

            with b.loop(elements := units * b.argument("dy"), _CHUNK) as start:
                count, furthest = b.at_most(elements - start, _CHUNK), b.variable(b.constant(vector.of(I32), 0))
                for span in spans(b, count, vector.lanes):
                    source = span._replace(first=start + span.first)
                    offset, valid = locate(source, indices)
                    b.store(offset := span.zeroed(b, b.select(valid, offset, 0)), offsets + 4 * span.first)
                    b.store(
                        b.select(valid, (dy.read if self.disjoint else dy.load)(b, source), 0),
                        terms + real.size * span.first,
                    )
                    furthest.set(lanes.larger(furthest.get(), offset))
                clear(b.convert(b.lane(lanes.folded(b, furthest.get(), lanes.larger, vector.lanes), 0), I64) + 1)
                with b.loop(count, unroll) as group:  # The lanes past the count add 0 to the first cell.
                    its_offsets, its_terms = offsets + 4 * group, terms + real.size * group
                    # Offsets come first, so that no load waits to learn where an earlier store goes.
                    pairs = [b.load(I64, its_offsets + 4 * each) for each in range(0, unroll, 2)]
                    for each, offset in enumerate(half for pair in pairs for half in (pair & 0xFFFFFFFF, pair >> 32)):
                        cell = sums.at(offset)
                        b.store(b.load(scalar, cell) + b.load(scalar, its_terms + real.size * each), cell)
            clear(cells)
            for span in spans(b, cells, vector.lanes) if self.staged else ():
                dx.store(b, span, self.form.blend(b, sums.load(b, span), functools.partial(dx.load, b, span)))
        return b.module


class _Locator:
    """From elements of dy, their cells' offsets in dx, and whether those lie in their windows.

    It counts in float32, where a division and its remainder take three instructions.
    """

    def __init__(self, b: KernelBuilder, kernel: Scatter, width: int) -> None:
        self._b, self._kernel, self._type = b, kernel, F32.times(width)
        self._table = b.stack((kernel.rank + 1) * _TABLE_ROW) if kernel.tabled else None

    def fill_table(self) -> None:
        b = self._b
        assert self._table is not None
        with b.loop(b.argument("block") * b.argument("dy"), self._type.lanes) as first:
            for row, value in enumerate(self._windows(first)):
                b.store(value, self._table + (row * _TABLE_ROW + 4 * first))

    def _windows(self, first: Value) -> list[Value]:
        """The middle of each one's window along each axis, and then the offset of its plane's first cell."""
        b, number, middles = self._b, self._number, []
        windows = b.broadcast(b.convert(first, F32), self._type.lanes) + lane_numbers(b, self._type)
        if self._kernel.interleaved:
            windows, channel = self._divided(windows, "channels")
        for depth in range(self._kernel.rank):
            windows, window = self._divided(windows, f"axis{depth}.output")
            middles.append(b.fma(window, number(f"axis{depth}.window"), number(f"axis{depth}.middle")))
        plane = windows * number("cells")
        return [*middles, b.fma(plane, number("channels"), channel) if self._kernel.interleaved else plane]

    def __call__(self, span: Span, indices: Run) -> tuple[Value, Value]:
        b, kernel, number = self._b, self._kernel, self._number
        index = narrowed(b, indices.read(b, span), I32)
        valid = index.in_range(b.broadcast(b.argument("cell_count", I32), span.lanes))
        cells = index = b.convert(index, self._type)
        if self._table is None:
            *middles, plane = self._windows(span.first)
        else:
            rows = (self._table + (row * _TABLE_ROW + 4 * span.first) for row in range(kernel.rank + 1))
            *middles, plane = (b.load(self._type, row) for row in rows)
        for depth, middle in enumerate(middles):
            axis = f"axis{depth}."
            cells, cell = self._divided(cells, axis + "size") if depth < kernel.rank - 1 else (cells, cells)
            if not kernel.plain:
                valid &= cell < number(axis + "end")
                cell *= number(axis + "cell")
            valid &= b.math("fabs", cell - middle) < number(axis + "radius")
        offset = b.fma(index, number("channels"), plane) if kernel.interleaved else plane + index
        return b.convert(offset, self._type.of(I32)), valid

    def _number(self, name: str) -> Value:
        return self._b.broadcast(self._b.argument(name, F32), self._type.lanes)

    def _divided(self, x: Value, name: str) -> tuple[Value, Value]:
        """The quotient and the remainder. Beside `shifter` a float has no fraction, so adding it rounds."""
        b, shifter = self._b, 1.5 * 2**23
        quotient = b.fma(x, self._number(f"{name}.inverse"), self._number(f"{name}.rounding")) + shifter - shifter
        return quotient, b.fma(-quotient, self._number(name), x)


def _channels_a_unit(problem: PoolProblem) -> int | None:
    """1 if all three arrays are planar and dense, and all the channels if they are channels-last."""
    arrays, rank = (problem.pooled, problem.indices, problem.image), len(problem.image.shape)
    for order, channels in ((tuple(range(rank)), 1), (channels_last_order(rank), problem.image.shape[1])):
        if all(each and each.strides == ArraySpec.dense(each.shape, order, each.dtype).strides for each in arrays):
            return channels
    return None


def _is_tabled(problem: PoolProblem) -> bool:
    return (_channels_a_unit(problem) or 1) * math.prod(problem.pooled.shape[2:]) <= _MOST_TABLED


def cycles(problem: PoolProblem, target: Target) -> float:
    """An addition for each element of dy, and vectors that divide by each axis, and by interleaved channels."""
    divisors = (len(problem.axes) + (_channels_a_unit(problem) != 1)) / (2 if _is_tabled(problem) else 1)
    return (2 + 16 * divisors / target.lanes(FLOAT32)) * problem.pooled.size


def work(problem: PoolProblem, target: Target) -> Work | None:
    """None for what it cannot take."""
    channels, dtype, form = _channels_a_unit(problem), problem.image.dtype, EpilogueForm.of(problem.epilogue)
    if not channels or not problem.indices or any(each.axis.dilation > 1 for each in problem.axes):
        return None
    disjoint = form.is_exact and all(each.most_covering == 1 for each in problem.axes)
    cells, staged = math.prod(problem.image.shape[2:]), not form.is_exact or (dtype.size < 4 and not disjoint)
    dx, dy = channels * cells, channels * math.prod(problem.pooled.shape[2:])
    if max(cells, dy) >= _EXACT or dx > (_MOST_STAGED if staged else 16 * _EXACT):
        return None
    units = problem.image.size // dx
    most = min(_TASK // dx, (_MOST_TABLED if _is_tabled(problem) else _TASK) // dy)
    block, divisors = even_share(units, most), {"channels": channels}
    numbers: dict[str, float] = {"cells": cells}
    for depth, each in enumerate(problem.axes[::-1]):
        # A window holds a cell if 0 <= cell * factor - window * step + lead < reach.
        factor, step, lead, reach = 1, each.axis.stride, each.axis.before, each.axis.window
        if each.uneven:
            factor, step, lead, reach = each.output, each.size, each.output - 1, each.size + each.output - 1
        if max(each.size * factor, each.output * step, abs(lead), reach) >= _EXACT:
            return None
        own = {"cell": factor, "window": step, "middle": (reach - 1) / 2 - lead, "radius": reach / 2, "end": each.end}
        numbers |= {f"axis{depth}.{name}": value for name, value in own.items()}
        divisors |= {f"axis{depth}.output": each.output, f"axis{depth}.size": each.size}
    for name, divisor in divisors.items():
        numbers |= {name: divisor, f"{name}.inverse": 1 / divisor, f"{name}.rounding": 0.5 / divisor - 0.5}
    arguments = {name: int(np.float32(value).view(np.int32)) for name, value in numbers.items()}
    arguments |= {"units": units, "block": block, "dx": dx, "dy": dy, "cell_count": cells}
    plain = all(not each.uneven and each.end == each.size for each in problem.axes)
    kernel = Scatter(
        target,
        dtype,
        problem.indices.dtype,
        len(problem.axes),
        channels > 1,
        plain,
        staged,
        disjoint,
        form,
        _is_tabled(problem),
    )
    scratch = {"stage": staged * block * dx * dtype.accumulator.size}
    return Work(kernel, ceil_div(units, block), {**arguments, **epilogue_arguments(problem.epilogue)}, scratch)
