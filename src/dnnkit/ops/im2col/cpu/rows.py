"""Copying rows whose length is known only at run time, without masks and without touching what lies beyond them."""

from collections.abc import Iterator
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import Value
from dnnkit.core.dtypes import DType

_MOST_SHUFFLED_STEP = 4  # elements that lie farther apart are loaded one by one


class RowCopy(NamedTuple):
    """Whole vectors, the last of which steps back over the one before it."""

    dtype: DType
    length: Value
    step: int  # between the source's elements; if over 1, up to step - 1 elements after the last are read
    lanes: int
    long: bool  # whether two vectors may be too few

    def __call__(self, b: Builder, source: Value, target: Value) -> None:
        last = self.length - self.lanes
        if self.long:
            with b.loop(last, self.lanes) as start:
                self._move(b, source, target, start)
        elif self.lanes > 1:
            self._move(b, source, target, b.index(0))
        self._move(b, source, target, last)

    def _move(self, b: Builder, source: Value, target: Value, start: Value) -> None:
        type, size, step = floats.stored_type(self.dtype), self.dtype.size, self.step
        first, picks = source + start * (step * size), range(0, self.lanes * step, step)
        if step <= _MOST_SHUFFLED_STEP:
            value = b.shuffle(b.load(type.times(self.lanes * step), first), picks)
        else:
            value = b.vector([b.load(type, first + pick * size) for pick in picks])
        b.store(value, target + start * size)


def row_copies(b: Builder, dtype: DType, length: Value, step: int = 1) -> Iterator[RowCopy]:
    """Emits its body for each width of vector, and runs the widest that `length` fills."""
    widest = b.target.vector_bytes // dtype.size if step <= _MOST_SHUFFLED_STEP else 16 // dtype.size
    with b.when(length >= 2 * widest):
        yield RowCopy(dtype, length, step, widest, True)
    for lanes in (1 << power for power in range(widest.bit_length())):
        with b.when((length - lanes).in_range(lanes)):
            yield RowCopy(dtype, length, step, lanes, False)
