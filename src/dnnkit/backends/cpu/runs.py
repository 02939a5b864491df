"""Runs of elements whose length is known only at run time, a vector at a time. The last vector is masked."""

from collections.abc import Iterator
from typing import NamedTuple

from dnnkit.backends.cpu import codes, floats
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import BOOL, F32, I32, I64, POINTER, VOID, Index, Type, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import DType

_PAGE = 4096  # the smallest of any system


class Span(NamedTuple):
    """The elements of a run that one vector holds."""

    first: Value
    lanes: int
    length: Value | None = None  # None if every lane is live
    live: Value | None = None

    def zeroed(self, b: Builder, value: Value) -> Value:
        return self.filled(b, value, 0)

    def filled(self, b: Builder, value: Value, filling: float) -> Value:
        """In the lanes that are not live."""
        return value if self.live is None else b.select(self.live, value, filling)


def lane_numbers(b: Builder, type: Type) -> Value:
    return b.vector([b.constant(type.times(0), lane) for lane in range(type.lanes)])


def partial_span(b: Builder, first: Value, lanes: int, count: Value) -> Span:
    """`count` is at most a little over `lanes`."""
    return Span(first, lanes, count, lane_numbers(b, I32.times(lanes)) < b.broadcast(b.convert(count, I32), lanes))


def spans(b: Builder, length: Value, lanes: int) -> Iterator[Span]:
    """Emits its body twice: in a loop over the whole vectors, and for the rest."""
    whole = length - length % lanes
    with b.loop(whole, lanes) as first:
        yield Span(first, lanes)
    with b.when(whole < length):
        yield partial_span(b, whole, lanes, length - whole)


def _store_leading(b: Builder, stored: Value, address: Value, count: Value) -> None:
    """A store for each bit of the count. Before AVX-512, a masked one goes lane by lane or is slow on AMD."""
    size, count = 1 << stored.type.lanes.bit_length() - 1, b.clamp(count, 0, stored.type.lanes)
    rest, at = b.variable(stored), b.variable(address)
    while size:
        left = b.variable(b.resize(rest.get(), size))
        with b.when((count & size) > 0):
            b.store(left.get(), at.get())
            at.set(at.get() + size * stored.type.bits // 8)
            left.set(b.shuffle(rest.get(), range(size, 2 * size)))
        rest, size = left, size // 2


def _hidden(b: Builder, mask: Value) -> Value:
    """From the compiler. If LLVM 22.1 sees a mask of one lane, a narrowing store writes it at its old width."""
    one = b.stack(4)
    b.store(b.constant(I32, 1), one)
    return mask & b.broadcast(b.load(I32, one, again=True) > 0, mask.type.lanes)


class Run(NamedTuple):
    """Its elements are loaded as float32 or float64, and rounded as they are stored. Integers saturate."""

    start: Value
    dtype: DType
    stride: Index  # in bytes; only the int `dtype.size` selects whole loads and stores, and the int 0 a broadcast

    def at(self, index: Index) -> Value:
        return self.start + index * self.stride

    def prefetch(self, b: Builder, span: Span, distance: Index, *, level: int = 2) -> None:
        """What lies so many bytes past the span, if the run is dense."""
        for line in range(0, span.lanes * self.dtype.size, CACHE_LINE) if self._is_dense else ():
            b.prefetch(self.at(span.first) + (distance + line), level=level)

    def read(self, b: Builder, span: Span) -> Value:
        """The elements as they are stored, and 0 in the lanes that are not live."""
        type, first = floats.stored_type(self.dtype).times(span.lanes), self.at(span.first)
        if self._is_dense and span.live is None:
            return b.load(type, first)
        if isinstance(self.stride, int) and not self.stride:
            return span.zeroed(b, b.broadcast(b.load(type.times(0), first), span.lanes))
        name, where, live = self._masked(b, span, "load", "gather")
        masked = type, name, where, b.constant(I32, 1), live, b.constant(type, 0)
        if not self._is_dense or b.target.vector_bytes >= (32 if self.dtype.size >= 4 else 64):
            return b.intrinsic(*masked)
        # Here a masked load would go lane by lane. A whole one cannot fault in the page of a live lane.
        stored, room = b.variable(b.constant(type, 0)), _PAGE - span.lanes * self.dtype.size
        for whole in b.either(((b.reinterpret(first, I64) & _PAGE - 1) <= room) & b.any(live)):
            stored.set(span.zeroed(b, b.load(type, first)) if whole else b.intrinsic(*masked))
        return stored.get()

    def load(self, b: Builder, span: Span) -> Value:
        stored = self.read(b, span)
        if self.dtype.is_integer:
            return b.convert(codes.from_codes(b, stored, self.dtype), stored.type.of(F32))
        return floats.widen(b, self.dtype, stored)

    def store(self, b: Builder, span: Span, value: Value, *, streams: bool = False, exact: bool = False) -> None:
        """With `streams`, a whole vector goes past the caches, so the run must start on a cache line.

        A value that is not floating holds the bits to store.
        """
        if not value.type.is_float:
            stored = value
        elif self.dtype.is_integer:
            stored = codes.to_codes(b, value, b.constant(value.type.of(I32), 0), self.dtype)
        else:
            wide = value.type.of(floats.stored_type(self.dtype.accumulator))
            stored = floats.narrow(b, self.dtype, b.convert(value, wide), exact=exact)
        self.write(b, span, stored, streams=streams)

    def write(self, b: Builder, span: Span, stored: Value, *, streams: bool = False) -> None:
        if self._is_dense and span.live is None:
            (b.stream if streams else b.store)(stored, self.at(span.first))
        elif self._is_dense and span.length is not None and b.target.vector_bytes < 64:
            _store_leading(b, stored, self.at(span.first), span.length)
        else:
            name, where, live = self._masked(b, span, "store", "scatter")
            if self._is_dense and self.dtype.size < 4 and b.target.vector_bytes == 64:
                live = _hidden(b, live)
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
