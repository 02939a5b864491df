"""Covering the pixels of a box with strips: the 16 evenly spaced cells of inputs that AMX loads at once.

A strip starts at the first pixel that none covers yet. It runs on past the end of a row, over the padding and into the
next row, wherever the pixels there keep its spacing. The sums of the cells in between are made, and never read.
"""

import itertools
from collections.abc import Sequence

from dnnkit.backends.cpu.amx import ROWS
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I64, Index, Value
from dnnkit.ops.conv.cpu.destination import Destination
from dnnkit.ops.conv.cpu.layer import Tensor
from dnnkit.ops.conv.cpu.pixel_table import MOST_PIXELS, PixelTable

SLOTS = 4 * ROWS  # for the sums of the two strips that are being made, and of the two before

_ENTRY_BYTES = 16
_ENDS = 4  # entries past the last strip, which have no pixels


class Strips(PixelTable):
    """In the place of a pixel's inputs, the table has its slot: the number of the row that will hold its sums."""

    def __init__(self, b: KernelBuilder, last_start: Value | None) -> None:
        """Where inputs are read in place, a strip steps back to `last_start` rather than pass their end."""
        super().__init__(b, 0)
        self._last_start = last_start
        self._strips, self._count = b.stack(_ENTRY_BYTES * (MOST_PIXELS + _ENDS)), b.variable(0)

    def fill(self, inputs: Tensor, destination: Destination) -> None:
        super().fill(inputs, destination)
        b, spacing, pixels = self._b, inputs.strides[-1], self._b.index(destination.box.pixels)
        start = b.variable(-ROWS * spacing)
        self._count.set(0)
        with b.loop(pixels) as pixel:
            (offset,) = self.inputs(pixel, 1)
            distance = offset - start.get()
            with b.when(~distance.in_range(ROWS * spacing) | (distance % spacing).differs(0)):
                start.set(offset)
                if self._last_start is not None:
                    start.set(
                        b.at_most(offset, b.reinterpret(self._last_start, I64) - b.reinterpret(inputs.start, I64))
                    )
                self._enter(self._count.get(), start.get(), pixel)
                self._count.set(self._count.get() + 1)
            self.replace_inputs(pixel, ((self._count.get() - 1) * ROWS + (offset - start.get()) // spacing) % SLOTS)
        for end in range(_ENDS):
            self._enter(self._count.get() + end, 0, pixels)

    def _enter(self, strip: Value, offset: Index, first_pixel: Value) -> None:
        self._b.store(self._b.index(offset), self._strips + strip * _ENTRY_BYTES)
        self._b.store(first_pixel, self._strips + strip * _ENTRY_BYTES + 8)

    @property
    def count(self) -> Value:
        return self._count.get()

    def offset(self, strip: Value) -> Value:
        """That of its inputs."""
        return self._b.load(I64, self._strips + strip * _ENTRY_BYTES)

    def first_pixel(self, strip: Value) -> Value:
        return self._b.load(I64, self._strips + strip * _ENTRY_BYTES + 8)

    def slot(self, pixel: Value) -> Value:
        return self.inputs(pixel, 1)[0]


def strip_count(box: Sequence[int], steps: Sequence[int]) -> int:
    """What `Strips.count` will be, where the pixels lie `steps` apart along each dimension."""
    columns, spacing = box[-1], steps[-1]
    count, start = 0, -ROWS * spacing
    for row in itertools.product(*map(range, box[:-1])):
        first = sum(index * step for index, step in zip(row, steps))
        passed, askew = divmod(first - start, spacing)
        for column in range(0 if askew else max(ROWS - passed, 0), columns, ROWS):
            count, start = count + 1, first + column * spacing
    return count
