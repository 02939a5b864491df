"""Fetching the next pixels of x and dy while tiles multiply, so that copying them does not wait for memory.

A part has only some of each pixel's channels, so the lines are no simple stream. They are listed first.
"""

import math
from collections.abc import Iterable

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I64, POINTER, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.layer import Layer, Tensor
from dnnkit.ops.conv.cpu.weights.parts import Part, Place

_MOST_LINES = 6144  # which a core's cache can take beside the work in hand
_MOST_IN_A_TURN = 4
_FRACTION = 16  # bits


class Fetcher:
    """`fetch` is to be called `turns` times. There are about `turns_a_pixel` for each pixel of the boxes."""

    def __init__(
        self, b: KernelBuilder, part: Part, place: Place, boxes: Iterable[Box], turns: Value, turns_a_pixel: float
    ) -> None:
        layer = part.layer
        first_input = place.groups * (part.groups * layer.group_inputs) + place.inputs * part.inputs
        first_output = place.groups * (part.groups * layer.group_outputs) + place.outputs * part.outputs
        images = [(layer, first_input, part.inputs), (layer.over_outputs(), first_output, part.outputs)]
        images = [(each, first, part.groups * count) for each, first, count in images if _has_runs(each)]
        lines = sum(
            math.prod(min(window.stride, window.taps) for window in each.windows) * _lines(each, channels)
            for each, _, channels in images
        )
        self._b, self._in_a_turn = b, min(math.ceil(lines / turns_a_pixel), _MOST_IN_A_TURN)
        self._list, self._count = b.stack(8 * _MOST_LINES + CACHE_LINE), b.variable(0)
        for box in boxes:
            for image in images:
                self._add(box, *image)
        self._at = b.variable(0)
        self._pace = b.at_most((self._count.get() << _FRACTION) // turns, self._in_a_turn << _FRACTION)

    def _add(self, box: Box, layer: Layer, first_channel: Value, channels: int) -> None:
        b, lines = self._b, _lines(layer, channels)
        corner = [box.first[0], *(layer.cell(b, axis, first) for axis, first in enumerate(box.first[1:]))]
        x = layer.tensor(b, "x").moved(corner, first_channel)
        steps = [1, *(window.stride if window.taps == 1 else 1 for window in layer.windows)]
        counts = [
            size if window.taps == 1 else b.at_most(b.index(window.span(size)), size * window.taps)
            for size, window in zip(box.size[1:], layer.windows)
        ]
        if not layer.x.interleaved:
            reach = b.index(x.offset([0, 0, *((count - 1) * step for count, step in zip(counts[1:], steps[2:]))]))
            for image, plane in b.nest([box.size[0], counts[0]]):
                self._add_planes(x.moved([image, plane * steps[1]]), channels, reach // CACHE_LINE + 2)
            return
        for row in b.nest([box.size[0], *counts[:2]]):
            pixels, listed = x.run([place * step for place, step in zip(row, steps)], steps[3]), self._count.get()
            count = b.at_most(b.index(counts[2]), (_MOST_LINES - listed) // lines)
            with b.loop(count) as pixel:
                for first, length in b.pieces(lines, b.target.vector_bytes // 8, unroll=8):
                    self._list_lines(pixels.at(pixel) + first * CACHE_LINE, length, listed + pixel * lines + first)
            self._count.set(listed + count * lines)

    def _add_planes(self, x: Tensor, channels: int, lines: Value) -> None:
        """So many lines of each. The last vector of one plane's entries is overwritten by the next plane's."""
        b, listed, at_once = self._b, self._count.get(), self._b.target.vector_bytes // 8
        count = b.at_most((_MOST_LINES - listed) // lines, channels)
        with b.loop(count) as channel, b.loop(lines, at_once) as first:
            self._list_lines(
                x.moved(channel=channel).start + first * CACHE_LINE, at_once, listed + channel * lines + first
            )
        self._count.set(listed + count * lines)

    def _list_lines(self, start: Value, count: int, place: Value) -> None:
        b = self._b
        offsets = b.vector([b.index(line * CACHE_LINE) for line in range(count)])
        b.store(b.broadcast(b.reinterpret(start, I64), count) + offsets, self._list + 8 * place)

    def fetch(self) -> None:
        """An entry beyond the list's end holds some other address, which is harmless."""
        entry = self._list + 8 * (self._at.get() >> _FRACTION)
        for index in range(self._in_a_turn):
            self._b.prefetch(self._b.load(POINTER, entry + 8 * index))
        self._at.set(self._at.get() + self._pace)


def _lines(layer: Layer, channels: int) -> int:
    return ceil_div(channels * layer.dtype.size, CACHE_LINE)


def _has_runs(layer: Layer) -> bool:
    """Whether the channels or the columns lie side by side."""
    return layer.x.interleaved or layer.x.column_stride is not None
