"""Copying the inputs of a box into scratch: padded, channels-last and in the tile's type, so tiles have no edge cases.

An axis is staged either as the span of cells that the box reads, or unfolded, with each output's taps apart.
The order is [image][depth][row][column][unfolded taps][channel], so unfolding every axis gives rows of patches.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.copy import Pixels, copy_padded, copy_pixels, fill, fill_zeros
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.dtypes import DType
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.layer import Layer, Tensor


class Inputs(NamedTuple):
    """Where a box's inputs are. `pixels` moves by outputs, to the first tap of each."""

    pixels: Tensor
    tap_strides: tuple[Index, ...]


def in_place(b: KernelBuilder, layer: Layer, box: Box, first_channel: Index) -> Inputs:
    """For a layer that reads no padding."""
    x = layer.tensor(b, "x").moved(_corner(b, layer, box), first_channel)
    steps = (x.strides[0], *(stride * window.stride for stride, window in zip(x.strides[1:], layer.windows)))
    taps = tuple(stride * window.dilation for stride, window in zip(x.strides[1:], layer.windows))
    return Inputs(x._replace(strides=steps), taps)


def _corner(b: KernelBuilder, layer: Layer, box: Box) -> list[Index]:
    return [box.first[0], *(layer.cell(b, axis, first) for axis, first in enumerate(box.first[1:]))]


class Staging(NamedTuple):
    layer: Layer
    dtype: DType
    channels: int  # the room for them in each cell
    unfolded: tuple[bool, ...]
    ahead: int = 0  # the cells by which to prefetch, for a walk that takes one line of each
    pads: bool = False  # whether `clear` and `stage` together leave zeros in the room beyond the channels

    @property
    def _inner(self) -> list[int]:
        """For each axis, the taps that are kept apart."""
        return [window.taps if unfolded else 1 for window, unfolded in zip(self.layer.windows, self.unfolded)]

    def _outer(self, size: Sequence[Index]) -> list[Index]:
        axes = zip(size[1:], self.layer.windows, self.unfolded)
        return [size[0], *(outputs if unfolded else window.span(outputs) for outputs, window, unfolded in axes)]

    def _strides(self, size: Sequence[Index]) -> list[Index]:
        """Of the four outer dimensions, then of the three inner ones."""
        strides: list[Index] = [self.channels * self.dtype.size]
        for count in reversed([*self._outer(size)[1:], *self._inner]):
            strides.insert(0, strides[0] * count)
        return strides

    def cells(self, size: Sequence[int]) -> int:
        return math.prod(cast(list[int], self._outer(size)) + self._inner)

    def nbytes(self, size: Sequence[int]) -> int:
        return self.cells(size) * self.channels * self.dtype.size

    def used_bytes(self, box: Box) -> Index:
        return box.size[0] * self._strides(box.size)[0]

    def inputs(self, box: Box, start: Value) -> Inputs:
        """Where `stage` puts them."""
        steps, taps = self._steps_and_taps(box.size)
        return Inputs(Tensor(start, self.dtype, steps, self.dtype.size), taps)

    def span(self, box: Box, start: Value) -> Tensor:
        """Likewise, but it moves by cells. For axes that are not unfolded."""
        return Tensor(start, self.dtype, tuple(self._strides(box.size)[:4]), self.dtype.size)

    def steps(self, size: Sequence[int]) -> tuple[int, ...]:
        """The bytes from the inputs of one pixel to those of the next, along each dimension."""
        return cast(tuple[int, ...], self._steps_and_taps(size)[0])

    def _steps_and_taps(self, size: Sequence[Index]) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
        image, *strides = self._strides(size)
        steps, taps = [image], []
        for outer, inner, window, unfolded in zip(strides[:3], strides[3:], self.layer.windows, self.unfolded):
            steps.append(outer if unfolded else outer * window.stride)
            taps.append(inner if unfolded else outer * window.dilation)
        return tuple(steps), tuple(taps)

    def _pads_in_vectors(self, used: int) -> bool:
        """Whether `stage` itself writes the zeros after those channels, as it can for a stem's few."""
        layer, small = self.layer, 2 * self.channels * self.dtype.size <= self.layer.target.vector_bytes
        dense = layer.x.interleaved and layer.x.column_stride == used * self.dtype.size and layer.dtype == self.dtype
        in_order = not self.unfolded[2] and math.prod(self._inner) == 1 and layer.padding_mode in (None, "zeros")
        return self.pads and used < self.channels and small and dense and in_order

    def clear(self, b: KernelBuilder, box: Box, start: Value, used: int) -> None:
        """For cells with room for more channels than are `used`. Mostly, `stage` does not write the rest."""
        if self._pads_in_vectors(used):
            return
        for cell in b.nest([*self._outer(box.size), *self._inner]):
            offset = sum(place * stride for place, stride in zip(cell, self._strides(box.size)))
            fill_zeros(b, start + (offset + used * self.dtype.size), self.dtype, self.channels - used)

    def stage(self, b: KernelBuilder, box: Box, start: Value, first_channel: Index, channels: int) -> None:
        layer, outer, strides = self.layer, self._outer(box.size), self._strides(box.size)
        x, corner = layer.tensor(b, "x").moved(channel=first_channel), _corner(b, layer, box)
        steps = [window.stride if unfolded else 1 for window, unfolded in zip(layer.windows, self.unfolded)]
        for image, depth, row, *taps in b.nest([*outer[:3], *self._inner]):
            cells = [
                taps[axis] * layer.windows[axis].dilation + place * steps[axis] + corner[1 + axis]
                for axis, place in enumerate((depth, row, b.index(0)))
            ]
            (plane, has_plane), (line, has_line) = layer.source(b, 0, cells[0]), layer.source(b, 1, cells[1])
            places: list[Index] = [image, depth, row, 0, *taps]
            first = start + sum(place * stride for place, stride in zip(places, strides))
            self._stage_row(
                b,
                x.moved([corner[0] + image, plane, line]),
                has_plane & has_line,
                Pixels(first, self.dtype, strides[3], self.dtype.size),
                (cells[2], steps[2], b.index(outer[3])),
                channels,
            )

    def _padding(self, b: KernelBuilder) -> Value:
        type = floats.stored_type(self.dtype)
        return b.argument("x_zero_point", type) if self.dtype.is_integer else b.constant(type, 0)

    def _stage_row(
        self,
        b: KernelBuilder,
        row: Tensor,
        exists: Value,
        target: Pixels,
        cells: tuple[Value, int, Value],
        channels: int,
    ) -> None:
        """`cells` are the first, the step and the count. Those inside the image go as one run, the rest singly."""
        first, step, count = cells

        def cells_before(column: Index) -> Value:
            return b.at_most((b.at_least(column - first, 0) + (step - 1)) // step, count)

        low = cells_before(0)
        inside = b.select(exists, cells_before(self.layer.cells_read(b, 2)) - low, 0)
        source = row.run([0, 0, 0, first + low * step], step)
        padded = self._pads_in_vectors(channels)
        if padded:
            copy_padded(b, source, target._replace(start=target.at(low)), inside, channels)
        elif self.ahead and source.is_interleaved:
            with b.loop(inside) as cell:
                b.prefetch(source.at(cell + self.ahead))
                copy_pixels(
                    b, source._replace(start=source.at(cell)), target._replace(start=target.at(low + cell)), 1, channels
                )
        else:
            copy_pixels(b, source, target._replace(start=target.at(low)), inside, channels)
        with b.loop(count - inside) as outside:
            index = outside + b.select(outside < low, 0, inside)
            if self.layer.padding_mode in (None, "zeros"):
                fill(b, target.at(index), self._padding(b), self.channels if padded else channels)
            else:
                column, _ = self.layer.source(b, 2, first + index * step)
                copy_pixels(b, row.run([0, 0, 0, column]), target._replace(start=target.at(index)), 1, channels)
