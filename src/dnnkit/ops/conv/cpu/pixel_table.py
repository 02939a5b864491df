"""For each pixel of a box, the offsets of its inputs, output and residual. With it a tile may run over a row's end."""

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I64, Value
from dnnkit.ops.conv.cpu.destination import Destination, Place
from dnnkit.ops.conv.cpu.layer import Tensor

MOST_PIXELS = 512  # in a box, so that the table fits on the stack

_ENTRY = I64.times(3)
_ENTRY_BYTES = 24


class PixelTable:
    def __init__(self, b: KernelBuilder, rows: int) -> None:
        self._b, self._rows, self._start = b, rows, b.stack(_ENTRY_BYTES * (MOST_PIXELS + rows))

    def fill(self, inputs: Tensor, destination: Destination) -> None:
        b, cursor = self._b, self._b.variable(self._start)
        for pixel in b.nest(destination.box.size):
            for field, offset in enumerate((inputs.offset(pixel), *destination.place(pixel))):
                b.store(b.index(offset), cursor.get() + 8 * field)
            cursor.set(cursor.get() + _ENTRY_BYTES)
        # A tile that reaches past the end computes the last pixel again.
        last = b.load(_ENTRY, cursor.get() + -_ENTRY_BYTES)
        for extra in range(self._rows):
            b.store(last, cursor.get() + _ENTRY_BYTES * extra)

    def inputs(self, first: Value, rows: int) -> list[Value]:
        return self._field(0, first, rows)

    def replace_inputs(self, pixel: Value, value: Value) -> None:
        self._b.store(value, self._start + pixel * _ENTRY_BYTES)

    def places(self, first: Value, rows: int) -> list[Place]:
        return list(map(Place, self._field(1, first, rows), self._field(2, first, rows)))

    def _field(self, field: int, first: Value, rows: int) -> list[Value]:
        entry = self._start + first * _ENTRY_BYTES
        return [self._b.load(I64, entry + (_ENTRY_BYTES * row + 8 * field)) for row in range(rows)]
