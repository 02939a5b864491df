"""Reading the caller's weights into scratch, widened and with the output channels along the lanes."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

from dnnkit.backends.cpu.copy import Pixels, copy_pixels
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.dtypes import DType
from dnnkit.core.spec import ArraySpec, dense_strides
from dnnkit.ops.conv.cpu.layer import AXES, Layer


class Panel(NamedTuple):
    """Weights in scratch: a row of output channels for each tap and input."""

    start: Value
    tap_stride: int
    input_stride: int

    def at(self, tap: Index, input: Index) -> Value:
        return self.start + (tap * self.tap_stride + input * self.input_stride)


def first_weight(b: KernelBuilder, w: Value, group_outputs: int, output: Index) -> Value:
    """Of an output channel."""
    within = output % group_outputs * b.argument("w.image")
    return w + (b.argument("w.offset") + output // group_outputs * b.argument("w.group") + within)


class WeightReader(NamedTuple):
    """`order` says what lies side by side in w, and so what is loaded as vectors.

    That is "inputs", "outputs", "taps" and then inputs, "flipped taps", or None.
    """

    dtype: DType
    window: tuple[int, ...]
    order: str | None
    group_outputs: int
    groups_apart: bool  # whether a group's outputs do not follow on from those of the one before

    @classmethod
    def of(cls, w: ArraySpec, layer: Layer) -> Self:
        dense = dense_strides(w.shape, tuple(range(len(w.shape))), w.dtype.size)
        plain = tuple(stride * (size > 1) for size, stride in zip(w.shape, dense))
        order = None
        if w.strides[1:] == plain[1:]:
            order = "taps"
        elif w.strides[0] == w.dtype.size:
            order = "outputs"
        elif layer.taps > 1 and tuple(-stride for stride in w.strides[2:]) == plain[2:]:
            order = "flipped taps"
        elif w.is_unit_stride(1):
            order = "inputs"
        apart = layer.mirrored and layer.groups > 1 and layer.group_outputs > 1
        return cls(w.dtype, layer.window, order, layer.group_outputs, apart)

    def panel(self, start: Value, row_bytes: int, inputs: int) -> Panel:
        """With room for so many inputs, in the order that is quickest to fill."""
        if self.order == "inputs":
            return Panel(start, inputs * row_bytes, row_bytes)
        return Panel(start, row_bytes, math.prod(self.window) * row_bytes)

    def read(
        self,
        b: KernelBuilder,
        w: Value,
        first_output: Value,
        outputs: int,
        first_input: Index,
        inputs: Index,
        panel: Panel,
    ) -> None:
        """The outputs are whole groups, or lie in one."""
        wide = self.dtype.accumulator
        for output, count in b.pieces(outputs, self.group_outputs if self.groups_apart else outputs):
            start = first_weight(b, w, self.group_outputs, first_output + output)
            target = panel._replace(start=panel.start + output * wide.size)
            for runs in self._runs(b, start + first_input * b.argument("w.channel"), inputs, target):
                copy_pixels(b, *runs, count)

    def _runs(
        self, b: KernelBuilder, start: Value, inputs: Index, panel: Panel
    ) -> Iterator[tuple[Pixels, Pixels, Index]]:
        """To a copy, the inputs or the taps are pixels, and the outputs are their channels."""
        taps, size, wide = math.prod(self.window), self.dtype.size, self.dtype.accumulator
        output_stride = size if self.order == "outputs" else b.argument("w.image")

        def source(first: Value, stride: Index) -> Pixels:
            return Pixels(first, self.dtype, stride, output_stride)

        if self.order == "taps":
            yield source(start, size), Pixels(panel.start, wide, panel.tap_stride, wide.size), inputs * taps
        elif self.order == "flipped taps":
            with b.loop(inputs) as input:
                last = source(start + (input * b.argument("w.channel") - (taps - 1) * size), size)
                yield last, Pixels(panel.at(taps - 1, input), wide, -panel.tap_stride, wide.size), taps
        else:
            for depth, y, x in b.nest(self.window):
                corner = sum((tap * b.argument(f"w.{name}") for tap, name in zip((depth, y, x), AXES)), start)
                target = Pixels(
                    panel.at((depth * self.window[1] + y) * self.window[2] + x, 0), wide, panel.input_stride, wide.size
                )
                yield source(corner, size if self.order == "inputs" else b.argument("w.channel")), target, inputs
