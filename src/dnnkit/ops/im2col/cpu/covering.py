"""Which windows cover a cell of the image: the geometry of col2im."""

import math
from collections.abc import Iterator

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I64, Index, Value
from dnnkit.backends.cpu.window import Window
from dnnkit.core.integers import ceil_div
from dnnkit.ops.im2col.cpu.boxes import Box
from dnnkit.ops.im2col.cpu.layer import Arrays, Layer

MOST_TABLE_BYTES = 16 << 10


def taps_by_phase(window: Window) -> dict[int, list[tuple[int, int]]]:
    """Padded cell q * stride + phase lies under these taps, each of the position that is so many before q."""
    phases: dict[int, list[tuple[int, int]]] = {}
    for tap in range(window.taps):
        back, phase = divmod(tap * window.dilation, window.stride)
        phases.setdefault(phase, []).append((tap, back))
    return phases


def covering(b: Builder, window: Window, cell: Value, positions: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over each tap and position that read this cell of a padded axis.

    The taps are the solutions of tap * dilation = cell modulo the stride, which are evenly spaced.
    """
    common, spacing = math.gcd(window.stride, window.dilation), _spacing(window)
    with b.when((cell >= 0) & (cell % common).equals(0)):
        first = cell // common % spacing * pow(window.dilation // common, -1, spacing) % spacing
        with b.loop(window.taps - first, spacing) as step:
            reach = (first + step) * window.dilation
            position = (cell - reach) // window.stride
            with b.when((reach <= cell) & (position < positions)):
                yield first + step, position


def _spacing(window: Window) -> int:
    return window.stride // math.gcd(window.stride, window.dilation)


def table_pitch(layer: Layer) -> int:
    """The row table has an entry for each row of a box: a count, and the offsets of that many rows of the columns."""
    return 8 * (1 + math.prod(ceil_div(window.taps, _spacing(window)) for window in layer.windows[:2]))


def fill_row_table(b: KernelBuilder, arrays: Arrays, box: Box) -> None:
    """Depth and height are thus settled once, for every cell of a row and every channel."""
    layer, strides = arrays.layer, arrays.columns
    with b.when_changed("table", box.place), b.loop(box.height) as row:
        entry, count = b.scratch("table") + row * table_pitch(layer), b.variable(0)
        for deep, plane in covering(b, layer.windows[0], box.plane + arrays.befores[0], arrays.outputs[0]):
            for high, line in covering(b, layer.windows[1], box.top + row + arrays.befores[1], arrays.outputs[1]):
                position = (plane * arrays.outputs[1] + line) * arrays.outputs[2]
                count.set(count.get() + 1)
                offset = layer.tap(deep, high, 0) * strides["tap"] + position * strides["position"]
                b.store(offset, entry + 8 * count.get())
        b.store(count.get(), entry)


def rows_over(b: Builder, entry: Value, start: Value) -> Iterator[Value]:
    """A loop over an entry of the row table, which gives `start` moved to each of its rows."""
    with b.loop(b.load(I64, entry)) as index:
        yield start + b.load(I64, entry + (8 * index + 8))


def offsets_of_taps(arrays: Arrays) -> list[Index]:
    """For each tap along the width, from the first tap of position q to its own entry for a cell of q."""
    width, strides = arrays.layer.windows[2], arrays.columns
    backs = (tap * width.dilation // width.stride for tap in range(width.taps))
    return [tap * strides["tap"] - back * strides["position"] for tap, back in enumerate(backs)]
