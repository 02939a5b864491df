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


def by_register(b: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    """For an instruction that LLVM will not split."""
    parts = (pieces(b, each, b.target.vector_bytes * 8 // each.type.bits) for each in operands)
    return b.concatenate(list(map(function, *parts)))


def in_step(b: Builder, x: Value) -> Value:
    """Every register of a wide value gets this far before any goes on. LLVM would finish one chain after another."""
    register = b.target.vector_bytes * 8 // x.type.bits
    return x if x.type.lanes <= register or x.type.lanes % register else by_register(b, b.settled, x)


def folded(b: Builder, x: Value, combine: Combine, segment: int) -> Value:
    """One lane for each `segment`, whose lanes are combined by halves."""
    while segment > 1:
        segment //= 2
        lower = [lane for lane in range(x.type.lanes) if not lane & segment]
        x = combine(b.shuffle(x, lower), b.shuffle(x, [lane + segment for lane in lower]))
    return x


def repeated(b: Builder, x: Value, times: int) -> Value:
    """Each lane, so many times."""
    return b.shuffle(x, [lane // times for lane in range(x.type.lanes * times)])


def squares_transposed(b: Builder, rows: list[Value]) -> list[Value]:
    """The rows hold squares side by side. Each round zips the upper half of every square with its lower half."""
    side, lanes = len(rows), rows[0].type.lanes
    zipped = [lane - lane % side + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows, rows[side // 2 :])
        rows = [b.shuffle(x, [lane + half for lane in zipped], y) for x, y in pairs for half in (0, side // 2)]
    return rows


def larger(x: Value, y: Value) -> Value:
    """It passes over a NaN in `y`."""
    return x.builder.select(y > x, y, x)


class Sum:
    """A running sum for each `segment` lanes. A long one moves into float64 at times, or it would lose small terms."""

    def __init__(self, b: Builder, type: Type, segment: int, *, long: bool) -> None:
        self._b, self._type, self._segment, self._long = b, type, segment, long and type.bits < 64
        self._recent = b.variable(b.constant(type, 0))
        if self._long:
            self._earlier, self._room = b.stack(8 * type.lanes), b.variable(LONGEST_CHAIN)
            b.store(b.constant(type.of(F64), 0), self._earlier)

    def add(self, terms: Value, factors: Value | None = None) -> None:
        recent = self._recent.get()
        self._advance(recent + terms if factors is None else self._b.fma(terms, factors, recent))

    def add_where(self, chosen: Value, terms: Value) -> None:
        self._advance(self._b.select(chosen, self._recent.get() + terms, self._recent.get()))

    def get(self) -> Value:
        """One lane for each segment."""
        total = folded(self._b, self._whole() if self._long else self._recent.get(), Value.__add__, self._segment)
        return self._b.convert(total, total.type.of(self._type))

    def _advance(self, recent: Value) -> None:
        self._recent.set(recent)
        if self._long:
            self._room.set(self._room.get() - 1)
            with self._b.when(self._room.get().equals(0)):
                self._b.store(self._whole(), self._earlier)
                self._recent.set(0)
                self._room.set(LONGEST_CHAIN)

    def _whole(self) -> Value:
        wide = self._type.of(F64)
        return self._b.load(wide, self._earlier) + self._b.convert(self._recent.get(), wide)
