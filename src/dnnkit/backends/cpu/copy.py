"""Copying a run of pixels between any two layouts, converting their type on the way.

Channels that lie side by side move as vectors. Planar pixels are transposed in registers, in squares of four.
Anything else is gathered or scattered lane by lane.
"""

from typing import NamedTuple, cast

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.lanes import squares_transposed
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import DType

_BLOCK = 4
_PLANES = 16  # that are written by turns


class Pixels(NamedTuple):
    """Strides are in bytes. Only one given as an int can select a faster path."""

    start: Value
    dtype: DType
    pixel_stride: Index
    channel_stride: Index

    def at(self, pixel: Index, channel: Index = 0) -> Value:
        return self.start + (pixel * self.pixel_stride + channel * self.channel_stride)

    @property
    def is_interleaved(self) -> bool:
        return self.channel_stride == self.dtype.size

    @property
    def is_planar(self) -> bool:
        return self.pixel_stride == self.dtype.size and not self.is_interleaved

    def read(self, b: Builder, pixel: Index, channel: Index, count: int) -> Value:
        """`count` channels of one pixel, as they are stored."""
        type, first = floats.stored_type(self.dtype), self.at(pixel, channel)
        if self.is_interleaved:
            return b.load(type.times(count), first)
        return b.vector([b.load(type, first + lane * self.channel_stride) for lane in range(count)])

    def write(self, b: Builder, value: Value, pixel: Index, channel: Index) -> None:
        first = self.at(pixel, channel)
        if self.is_interleaved:
            b.store(value, first)
        else:
            for lane in range(value.type.lanes):
                b.store(b.lane(value, lane), first + lane * self.channel_stride)


def copy_pixels(b: Builder, source: Pixels, target: Pixels, pixels: Index, channels: int) -> None:
    if channels == 1 and all(each.pixel_stride == each.dtype.size for each in (source, target)):
        source, target = (each._replace(channel_stride=each.dtype.size) for each in (source, target))
    lanes = _lanes(b, source, target)
    if channels % lanes and all(
        s.is_interleaved and s.pixel_stride == channels * s.dtype.size for s in (source, target)
    ):
        _copy_flat(b, source, target, b.index(pixels * channels))
    elif (source.is_planar or target.is_planar) and pixels != 1:
        fills_planes = source.is_interleaved and _is_one_way(source, target) and b.target.vector_bytes >= CACHE_LINE
        for long in b.either(b.index(pixels) >= lanes) if fills_planes else (False,):
            (_copy_to_planes if long else _copy_planar)(b, source, target, b.index(pixels), channels)
    else:
        _copy_singly(b, source, target, pixels, channels)


def copy_padded(b: Builder, source: Pixels, target: Pixels, pixels: Value, channels: int) -> None:
    """From dense pixels to ones with room for more channels, which become zeros. Several pixels share a vector."""
    room, type = cast(int, target.pixel_stride) // target.dtype.size, floats.stored_type(target.dtype)
    most = b.target.vector_bytes // (room * target.dtype.size)
    for enough in b.either(pixels >= most):
        count = most if enough else 1
        order = [p * channels + c if c < channels else count * channels for p in range(count) for c in range(room)]
        with b.loop(pixels, count) as start:
            first = b.at_most(start, pixels - count)
            b.store(b.shuffle(b.load(type.times(count * channels), source.at(first)), order), target.at(first))


def fill(b: Builder, address: Value, element: Value, count: int) -> None:
    size = element.type.bits // 8
    for start, length in b.pieces(count, b.target.vector_bytes // size, unroll=4):
        b.store(b.broadcast(element, length), address + start * size)


def fill_zeros(b: Builder, address: Value, dtype: DType, count: int) -> None:
    fill(b, address, b.constant(floats.stored_type(dtype), 0), count)


def _lanes(b: Builder, source: Pixels, target: Pixels) -> int:
    """The channels that move at once."""
    if source.is_interleaved and target.is_interleaved:
        return b.target.vector_bytes // max(source.dtype.size, target.dtype.size)
    return b.target.lanes(source.dtype)


def _convert(b: Builder, value: Value, source: Pixels, target: Pixels) -> Value:
    """Codes that go from one 8-bit type to the other keep their order, and so move by 128."""
    if source.dtype == target.dtype:
        return value
    if source.dtype.is_integer:
        wider = value.type.of(floats.stored_type(target.dtype))
        return value ^ -128 if wider == value.type else b.convert(value, wider, signed=source.dtype.limits[0] < 0)
    whole = b.resize(value, b.target.lanes(source.dtype))
    return b.resize(floats.narrow(b, target.dtype, floats.widen(b, source.dtype, whole)), value.type.lanes)


def _move(b: Builder, source: Pixels, target: Pixels, pixel: Index, channel: Index, count: int) -> None:
    target.write(b, _convert(b, source.read(b, pixel, channel, count), source, target), pixel, channel)


def _copy_singly(b: Builder, source: Pixels, target: Pixels, pixels: Index, channels: int) -> None:
    unroll = 4 if source.is_interleaved and target.is_interleaved else 1
    with b.loop(pixels) as pixel:
        for channel, count in b.pieces(channels, _lanes(b, source, target), unroll=unroll):
            _move(b, source, target, pixel, channel, count)


def _copy_flat(b: Builder, source: Pixels, target: Pixels, elements: Value) -> None:
    """The last vector steps back over the one before it, so there is no tail."""
    lanes = _lanes(b, source, target)
    for enough in b.either(elements >= lanes):
        count = lanes if enough else 1
        with b.loop(elements, count) as start:
            _move(b, source, target, 0, b.at_most(start, elements - count), count)


def _copy_to_planes(b: Builder, source: Pixels, target: Pixels, pixels: Value, channels: int) -> None:
    """In whole lines, since planes that lie a power of two apart evict each other's half-written lines.

    They are too many for the processor to follow, so each is fetched ahead.
    """
    lanes = b.target.lanes(source.dtype)
    for slab, width in b.pieces(channels, _PLANES):
        with b.loop(pixels, lanes) as start:
            first = b.at_most(start, pixels - lanes)
            for within, count in b.pieces(width, _BLOCK):
                cells = [b.resize(source.read(b, first + i, slab + within, count), _BLOCK) for i in range(lanes)]
                rows = squares_transposed(b, [b.concatenate(cells[i::_BLOCK]) for i in range(_BLOCK)])
                for c, row in enumerate(rows[:count]):
                    place = target.at(first, slab + within + c)
                    b.prefetch(place + 2 * CACHE_LINE, level=1)
                    b.store(_convert(b, row, source, target), place)


def _copy_planar(b: Builder, source: Pixels, target: Pixels, pixels: Value, channels: int) -> None:
    for enough in b.either(pixels >= _BLOCK):
        (_copy_blocks if enough else _copy_singly)(b, source, target, pixels, channels)


def _copy_blocks(b: Builder, source: Pixels, target: Pixels, pixels: Value, channels: int) -> None:
    for channel, count in b.pieces(channels, b.target.lanes(source.dtype)):
        with b.loop(pixels, _BLOCK) as start:
            first = b.at_most(start, pixels - _BLOCK)
            if count == b.target.lanes(source.dtype) > _BLOCK and _is_one_way(source, target):
                _move_quads(b, source, target, first, channel, count)
                continue
            if source.is_planar:
                type, corner = floats.stored_type(source.dtype).times(_BLOCK), source.at(first, channel)
                rows = _transpose(b, [b.load(type, corner + c * source.channel_stride) for c in range(count)])
            else:
                rows = [source.read(b, first + i, channel, count) for i in range(_BLOCK)]
            rows = [_convert(b, row, source, target) for row in rows]
            if target.is_planar:
                corner = target.at(first, channel)
                for c, column in enumerate(_transpose(b, rows)):
                    b.store(column, corner + c * target.channel_stride)
            else:
                for i, row in enumerate(rows):
                    target.write(b, row, first + i, channel)


def _is_one_way(source: Pixels, target: Pixels) -> bool:
    return source.is_planar != target.is_planar and not source.dtype.is_integer


def _move_quads(b: Builder, source: Pixels, target: Pixels, pixel: Value, channel: Index, count: int) -> None:
    """A vector holds four pixels of every fourth channel. So no shuffle leaves its four lanes, which is slow."""
    quads = [range(first, count, _BLOCK) for first in range(_BLOCK)]
    if source.is_planar:
        type, corner = floats.stored_type(source.dtype).times(_BLOCK), source.at(pixel, channel)
        rows = [b.concatenate([b.load(type, corner + c * source.channel_stride) for c in quad]) for quad in quads]
        for i, row in enumerate(squares_transposed(b, [_convert(b, row, source, target) for row in rows])):
            target.write(b, row, pixel + i, channel)
    else:
        rows, corner = [source.read(b, pixel + i, channel, count) for i in range(_BLOCK)], target.at(pixel, channel)
        for quad, row in zip(quads, squares_transposed(b, rows)):
            converted = _convert(b, row, source, target)
            for start, c in zip(quads[0], quad):
                b.store(b.shuffle(converted, range(start, start + _BLOCK)), corner + c * target.channel_stride)


def _transpose(b: Builder, rows: list[Value]) -> list[Value]:
    whole, width = b.concatenate(rows), rows[0].type.lanes
    return [b.shuffle(whole, range(column, whole.type.lanes, width)) for column in range(width)]
