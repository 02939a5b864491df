"""Working across the lanes of vectors that may span several registers.

LLVM splits a wide vector and interleaves its parts, so one stands for an unrolled loop and hides long latencies.
"""

from collections.abc import Callable

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.floats import stored_type
from dnnkit.backends.cpu.targets import Target
from dnnkit.backends.cpu.values import F64, Type, Value
from dnnkit.core.dtypes import DType

WIDEST = 4  # registers
LONGEST_CHAIN = 256  # terms that one lane adds up in float32

Combine = Callable[[Value, Value], Value]


def width_for(length: int, target: Target, dtype: DType, registers: int = WIDEST) -> int:
    """The lanes for runs of that length: the widest vector that wastes little on their ends."""
    lanes = target.lanes(dtype)
    least = -length % lanes + length
    fitting = (lanes << shift for shift in range(registers.bit_length()))
    return max(each for each in fitting if -length % each + length <= least * 9 / 8)


def sum_type(dtype: DType, lanes: int) -> Type:
    return stored_type(dtype.accumulator).times(lanes)


def pieces(b: Builder, x: Value, lanes: int) -> list[Value]:
    return [b.shuffle(x, range(first, first + lanes)) for first in range(0, x.type.lanes, lanes)]


def by_register(b: Builder, x: Value, function: Callable[[Value], Value]) -> Value:
    """For an instruction that LLVM will not split."""
    return b.concatenate([function(each) for each in pieces(b, x, b.target.vector_bytes * 8 // x.type.bits)])


def folded(b: Builder, x: Value, combine: Combine, segment: int, keep: int = 1) -> Value:
    """Each `segment` lanes, combined by halves until `keep` are left."""
    while segment > keep:
        segment //= 2
        lower = [lane for lane in range(x.type.lanes) if not lane & segment]
        x = combine(b.shuffle(x, lower), b.shuffle(x, [lane + segment for lane in lower]))
    return x


def repeated(b: Builder, x: Value, times: int) -> Value:
    """Each lane, so many times."""
    return b.shuffle(x, [lane // times for lane in range(x.type.lanes * times)])


def larger(x: Value, y: Value) -> Value:
    """It passes over a NaN in `y`."""
    return x.builder.select(y > x, y, x)


class Sum:
    """A running sum for each `segment` lanes. A long one is kept in float64, or its small terms would be lost."""

    def __init__(self, b: Builder, type: Type, segment: int, *, long: bool) -> None:
        self._b, self._type, self._segment = b, type, segment
        self._kept = min(segment, b.target.vector_bytes * 8 // type.bits) if long else segment
        running = (F64 if long else type).times(type.lanes // segment * self._kept)
        self._total = b.variable(b.constant(running, 0))

    def add(self, terms: Value, factors: Value | None = None) -> None:
        b, total = self._b, self._total.get()
        if factors is not None and total.type == terms.type:
            self._total.set(b.fma(terms, factors, total))
            return
        terms = folded(b, terms if factors is None else terms * factors, Value.__add__, self._segment, self._kept)
        self._total.set(total + b.convert(terms, total.type))

    def get(self) -> Value:
        """One lane for each segment."""
        total = folded(self._b, self._total.get(), Value.__add__, self._kept)
        return self._b.convert(total, total.type.of(self._type))
