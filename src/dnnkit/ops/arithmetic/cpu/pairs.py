"""One pass over two broadcast arrays.

A value for each of a few channels, last in memory, would cut the pass into short runs. So those values are repeated in
a table on the stack, and the whole array is one run.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dnnkit.backends.cpu import elementwise, floats
from dnnkit.backends.cpu.epilogue import epilogue_arguments
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import Run, Span
from dnnkit.backends.cpu.values import I64, Type, Value
from dnnkit.core.dtypes import DType
from dnnkit.core.loops import Loop, merged
from dnnkit.ops.arithmetic.problem import PairProblem

_B, _OUT = 1, 2
_LONGEST_PERIOD = 127
_FRACTION_BITS = 32  # of the period's reciprocal


class Repeating(NamedTuple):
    """An operation whose second run comes from the table."""

    operation: elementwise.Operation
    dtype: DType

    def prepare(self, b: KernelBuilder, type: Type) -> Callable[[Sequence[Run], Span], Value]:
        compute, size = self.operation.prepare(b, type), self.dtype.size
        period, stride, reciprocal = (b.argument(f"period.{name}") for name in ("size", "stride", "reciprocal"))
        table, origin = b.stack((2 * _LONGEST_PERIOD + type.lanes) * size), b.reinterpret(b.array(_OUT), I64)
        with b.loop(2 * period + type.lanes, period) as first, b.loop(period) as channel:
            value = b.load(floats.stored_type(self.dtype), b.array(_B) + channel * stride)
            with b.when(first + channel < 2 * period + type.lanes):
                b.store(value, table + (first + channel) * size)

        def compute_from_table(runs: Sequence[Run], span: Span) -> Value:
            a, _, out = runs
            position = (b.reinterpret(out.at(span.first), I64) - origin) // size
            phase = position - (position * reciprocal >> _FRACTION_BITS) * period  # under two periods
            return compute([a, Run(table + (phase - span.first) * size, self.dtype, size), out], span)

        return compute_from_table


def work(operation: elementwise.Operation, problem: PairProblem) -> Work:
    (a, b, out), arguments = problem.arrays, epilogue_arguments(problem.epilogue)
    loops = merged(Loop(out.shape[d], (a.strides[d], b.strides[d], out.strides[d])) for d in out.order)
    if _repeats(loops, out.dtype.size) and out.size < 1 << _FRACTION_BITS:
        size, (_, stride, _) = loops[-1]
        arguments |= {"period.size": size, "period.stride": stride, "period.reciprocal": (1 << _FRACTION_BITS) // size}
        operation, b = Repeating(operation, b.dtype), replace(b, strides=(0,) * len(b.shape))
    return elementwise.work(operation, (a, b, out), arguments)


def _repeats(loops: Sequence[Loop], element: int) -> bool:
    """Whether `b` moves only in a short innermost loop, and the others are dense."""
    if len(loops) != 2 or loops[-1].size > _LONGEST_PERIOD:
        return False
    pixels, channels = loops
    run = channels.size * element
    return pixels.strides == (run, 0, run) and channels.strides[::_OUT] == (element, element)
