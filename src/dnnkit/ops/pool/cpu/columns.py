"""Pooling with a column in each lane, which suits planar images. Memory or the shuffles bound it.

A wide vector holds all the columns of the source that a piece of a row needs. The rows of the window are combined
first, and its columns then by shuffles that are fixed when the kernel is compiled.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from dnnkit.backends.cpu import lanes
from dnnkit.backends.cpu.runs import Run, Span, lane_numbers, partial_span
from dnnkit.backends.cpu.values import I32, Value
from dnnkit.backends.cpu.window import Window
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.ops.pool.cpu.axes import Reach, box
from dnnkit.ops.pool.cpu.layer import INDICES, OUT, SOURCE, Tile
from dnnkit.ops.pool.cpu.reducers import reducer
from dnnkit.ops.pool.windows import Windows

_MOST_TAPS_A_RESULT = 4  # beyond which a vector along each window is quicker


def _whole(count: int) -> int:
    return max(1 << (count - 1).bit_length(), 4)


class Columns(NamedTuple):
    window: Window
    piece: int  # the results that are made at once; going backward, whole strides
    phase: int  # going backward, the padding before the image, modulo the stride

    name = "columns"  # type: ignore[misc]
    column_reaches = False  # type: ignore[misc]

    @classmethod
    def fitting(cls, windows: Windows, widest: int, *, backward: bool) -> Self | None:
        axis = windows.axis
        window, stride = Window(axis.window, axis.stride, axis.dilation), axis.stride
        strides = (
            min(widest // stride, widest - axis.extent // stride) if backward else (widest - axis.extent) // stride + 1
        )
        if windows.uneven or strides < 1:
            return None
        if backward:
            return cls(window, stride * even_share(ceil_div(axis.size, stride), strides), axis.before % stride)
        piece = even_share(windows.output, strides)
        return cls(window, piece, 0) if axis.window <= _MOST_TAPS_A_RESULT * piece else None

    def emit(self, tile: Tile) -> None:
        b, emit_piece = tile.b, self._backward if tile.layer.backward else self._forward
        with b.loop(tile.channels) as channel:
            for row, reaches in tile.rows():
                with b.loop(tile.extents[0], self.piece) as done:
                    emit_piece(tile, channel, [tile.starts[0] + done, *row], reaches, tile.extents[0] - done)

    def _forward(
        self, tile: Tile, channel: Value, position: list[Value], reaches: Sequence[Reach], left: Value
    ) -> None:
        b, axis, (taps, stride, dilation) = tile.b, tile.axes[0], self.window
        first, width = position[0] * stride - axis["before"], _whole(self.window.span(self.piece))
        source, window = _clipped(tile, first, axis["end"], width), reducer(tile, width, reaches)
        for row in box(b, reaches):
            window.add(
                tile.run(SOURCE, [first, *row], channel, 0), source, lambda keys: tile.cell([0, *row], keys.type)
            )  # noqa: B023
        window.close()

        keys, results = (tile.layer.keys or I32).times(width), _whole(self.piece)
        picks = [[(result * stride + tap * dilation) % width for result in range(results)] for tap in range(taps)]
        window.slide(source, tile.cell([first], keys) + lane_numbers(b, keys), picks)

        def divisors() -> Value:
            return b.load(tile.layer.real(results), axis.factors(position[0])) * tile.factor(position[1:], results)

        for span in self._stores(tile, left):
            window.store(lambda place: tile.run(place, position, channel, 0), span, divisors)

    def _backward(
        self, tile: Tile, channel: Value, position: list[Value], reaches: Sequence[Reach], left: Value
    ) -> None:
        b, layer, axis, results = tile.b, tile.layer, tile.axes[0], _whole(self.piece)
        lowest, width, picks = self._covering()
        first = position[0] // self.window.stride + b.argument("whole_strides_before") + lowest
        source = _clipped(tile, first, axis["output"], width)
        total = lanes.Sum(b, layer.real(width if layer.average else results), 1, long=layer.long)
        for row in box(b, reaches):
            dy = tile.run(SOURCE, [first, *row], channel, 0).load(b, source)
            if layer.keys is None:
                total.add(dy, tile.factor(row, width))
                continue
            keys = layer.keys.times(results)
            own, chosen = (
                tile.cell(position, keys) + lane_numbers(b, keys),
                _indices(tile, [first, *row], channel, source),
            )
            terms = (b.select(b.shuffle(chosen, each).equals(own), b.shuffle(dy, each), 0) for each in picks)
            total.add(functools.reduce(Value.__add__, terms))
        result = total.get()
        if layer.average:
            real = layer.dtype.accumulator
            result *= Run(axis.factors(first), real, real.size).load(b, source)
            result = functools.reduce(Value.__add__, (b.shuffle(result, each) for each in picks))
        result = _clipped(tile, position[0], axis["end"], results).zeroed(b, result)
        for span in self._stores(tile, left):
            tile.store(tile.run(OUT, position, channel, 0), span, b.resize(result, span.lanes))

    def _covering(self) -> tuple[int, int, list[list[int]]]:
        """The first window that holds a cell of the piece, the lanes for all of them, and each cell's first, second..."""
        taps, stride, dilation = self.window
        starts = [[cell + self.phase - tap * dilation for tap in range(taps)] for cell in range(_whole(self.piece))]
        windows = [[start // stride for start in reversed(each) if start % stride == 0] for each in starts]
        every = [window for each in windows[: self.piece] for window in each]
        lowest, width = min(every), _whole(max(every) - min(every) + 1)
        layers = range(max(map(len, windows)))
        return lowest, width, [[(w[n] - lowest) % width if n < len(w) else width for w in windows] for n in layers]

    def _stores(self, tile: Tile, left: Value) -> Iterator[Span]:
        """Emits its body for a whole piece and for a shorter one, or where masks cost nothing, once for both."""
        b, start = tile.b, tile.b.index(0)
        for is_whole in [False] if b.target.vector_bytes == 64 else b.either(left >= self.piece):
            yield (
                Span(start, self.piece)
                if is_whole
                else partial_span(b, start, _whole(self.piece), b.at_most(left, self.piece))
            )


def _clipped(tile: Tile, first: Value, end: Value, width: int) -> Span:
    """A vector from `first` on, live from 0 to below `end`."""
    b, type = tile.b, I32.times(width)
    low, high = (b.convert(b.clamp(bound - first, 0, width), I32) for bound in (0, end))
    live = (lane_numbers(b, type) - b.broadcast(low, width)).in_range(b.broadcast(high - low, width))
    return Span(b.index(0), width, None, live)


def _indices(tile: Tile, position: Sequence[Value], channel: Value, span: Span) -> Value:
    """As keys. They saturate, so that a wild index stays wild."""
    b, stored, keys = tile.b, tile.run(INDICES, position, channel, 0).read(tile.b, span), tile.layer.keys
    assert keys
    if stored.type.bits > keys.bits:
        stored = b.math("smax", b.math("smin", stored, 2**31 - 1), -(2**31))
    return b.convert(stored, stored.type.of(keys), signed=True)
