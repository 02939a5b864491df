"""Runs of elements whose length is known only at run time, a vector at a time. The last vector is masked."""

from collections.abc import Iterator
from typing import NamedTuple

from dnnkit.backends.cpu import codes, floats
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import BOOL, F32, I32, I64, POINTER, VOID, Index, Type, Value
from dnnkit.core.dtypes import DType


class Span(NamedTuple):
    """The elements of a run that one vector holds."""

    first: Value
    lanes: int
    length: Value | None = None  # None if every lane is live
    live: Value | None = None

    def zeroed(self, b: Builder, value: Value) -> Value:
        """In the lanes that are not live."""
        return value if self.live is None else b.select(self.live, value, 0)


def lane_numbers(b: Builder, type: Type) -> Value:
    return b.vector([b.constant(type.times(0), lane) for lane in range(type.lanes)])


def spans(b: Builder, length: Value, lanes: int) -> Iterator[Span]:
    """Emits its body twice: in a loop over the whole vectors, and for the rest."""
    whole = length & -lanes
    with b.loop(whole, lanes) as first:
        yield Span(first, lanes)
    with b.when(whole < length):
        count = length - whole
        yield Span(whole, lanes, count, lane_numbers(b, I32.times(lanes)) < b.broadcast(b.convert(count, I32), lanes))


class Run(NamedTuple):
    """Its elements are loaded as float32 or float64, and rounded as they are stored. Integers saturate."""

    start: Value
    dtype: DType
    stride: Index  # in bytes; only the int `dtype.size` selects whole loads and stores

    def at(self, index: Index) -> Value:
        return self.start + index * self.stride

    def load(self, b: Builder, span: Span) -> Value:
        type = floats.stored_type(self.dtype).times(span.lanes)
        if self._is_dense and span.live is None:
            stored = b.load(type, self.at(span.first))
        else:
            name, where, live = self._masked(b, span, "load", "gather")
            stored = b.intrinsic(type, name, where, b.constant(I32, 1), live, b.constant(type, 0))
        if self.dtype.is_integer:
            return b.convert(codes.from_codes(b, stored, self.dtype), type.of(F32))
        return floats.widen(b, self.dtype, stored)

    def store(self, b: Builder, span: Span, value: Value, *, streams: bool = False) -> None:
        """With `streams`, a whole vector goes past the caches, so the run must start on a cache line."""
        if self.dtype.is_integer:
            stored = codes.to_codes(b, value, b.constant(value.type.of(I32), 0), self.dtype)
        else:
            wide = value.type.of(floats.stored_type(self.dtype.accumulator))
            stored = floats.narrow(b, self.dtype, b.convert(value, wide))
        if self._is_dense and span.live is None:
            (b.stream if streams else b.store)(stored, self.at(span.first))
        else:
            name, where, live = self._masked(b, span, "store", "scatter")
            b.intrinsic(VOID, name, stored, where, b.constant(I32, 1), live)

    @property
    def _is_dense(self) -> bool:
        return isinstance(self.stride, int) and self.stride == self.dtype.size

    def _masked(self, b: Builder, span: Span, dense: str, strided: str) -> tuple[str, Value, Value]:
        """The intrinsic's name, its address or addresses, and its mask."""
        type, lanes, where = floats.stored_type(self.dtype), span.lanes, self.at(span.first)
        suffix = f"v{lanes}{'f' if type.is_float else 'i'}{type.bits}"
        live = b.constant(BOOL.times(lanes), 1) if span.live is None else span.live
        if self._is_dense:
            return f"masked.{dense}.{suffix}.p0", where, live
        offsets = lane_numbers(b, I64.times(lanes)) * b.broadcast(b.index(self.stride), lanes)
        return (
            f"masked.{strided}.{suffix}.v{lanes}p0",
            b.emit(POINTER.times(lanes), f"getelementptr i8, {where}, {offsets}"),
            live,
        )
