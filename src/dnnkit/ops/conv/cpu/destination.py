"""Where the epilogue finds the residual and the output of a box, with channels side by side.

In the fast layout that is the caller's own memory. Any other passes through scratch, one block of channels at a time.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

from dnnkit.backends.cpu.copy import copy_pixels
from dnnkit.backends.cpu.epilogue import Cell
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.layer import Layer, Tensor


def staged_arrays(layer: Layer) -> list[str]:
    return [name for name in ("out", "residual") if (layout := getattr(layer, name)) and not layout.interleaved]


def destination_scratch(layer: Layer, pixels: int, width: int) -> dict[str, int]:
    return {name: pixels * width * getattr(layer, name).dtype.size for name in staged_arrays(layer)}


class Place(NamedTuple):
    """A pixel, as offsets into a Destination."""

    out: Index
    residual: Index


class Destination(NamedTuple):
    """Both tensors start at the box's first pixel and the block's first channel."""

    layer: Layer
    box: Box
    first_channel: Index
    out: Tensor
    residual: Tensor | None

    @classmethod
    def of(cls, b: KernelBuilder, layer: Layer, box: Box, first_channel: Index, width: int) -> Self:
        def tensor(name: str) -> Tensor:
            if name not in staged_arrays(layer):
                return layer.tensor(b, name).moved(box.first, first_channel)
            dtype = getattr(layer, name).dtype
            strides: list[Index] = [width * dtype.size]
            for count in reversed(box.size[1:]):
                strides.insert(0, strides[0] * count)
            return Tensor(b.scratch(name), dtype, tuple(strides), dtype.size)

        return cls(layer, box, first_channel, tensor("out"), layer.residual and tensor("residual"))

    def of_phase(self, box: Box, phase: Sequence[Index]) -> "Destination":
        """Its cells of one phase, as the pixels of `box`, which has the coarse outputs."""
        axes = zip(self.layer.phases, phase, self.box.size[1:])
        size = self.box.size[0], *(phases.cells_of(*rest) if phases.stride > 1 else rest[1] for phases, *rest in axes)
        steps = 1, *(phases.stride for phases in self.layer.phases)
        strides = tuple(stride * step for stride, step in zip(self.out.strides, steps))
        return self._replace(box=box._replace(size=size), out=self.out.moved([0, *phase])._replace(strides=strides))

    def place(self, pixel: Sequence[Index]) -> Place:
        return Place(self.out.offset(pixel), self.residual.offset(pixel) if self.residual else 0)

    @contextmanager
    def open(self, b: KernelBuilder, channels: int) -> Iterator[None]:
        """Within this, every pixel of the box must be written."""
        staged = staged_arrays(self.layer)
        for name in staged:
            if name == "residual" or self.layer.epilogue.reads_out:
                self._copy(b, self._callers(b, name), getattr(self, name), channels)
        yield
        if "out" in staged:
            self._copy(b, self.out, self._callers(b, "out"), channels)

    def cell(self, total: Value, place: Place, channel: Index, count: int) -> Cell:
        out = self.out.start + place.out + channel * self.out.channel_stride
        residual = self.residual and self.residual.start + place.residual + channel * self.residual.channel_stride
        return Cell(total, count, out, residual)

    def write(self, b: KernelBuilder, cells: Sequence[Cell], *, may_flush: bool = False) -> None:
        self.layer.epilogue.emit(b, cells, self.out.dtype, self.residual and self.residual.dtype, may_flush=may_flush)

    def prefetch(self, b: KernelBuilder, places: Sequence[Place], channels: int) -> None:
        """Ask for the pixels' lines before their sums are made, so that the epilogue does not wait for them."""
        for name in ("out", "residual"):
            if (tensor := getattr(self, name)) and name not in staged_arrays(self.layer):
                for place, line in itertools.product(places, range(0, channels * tensor.dtype.size, CACHE_LINE)):
                    b.prefetch(tensor.start + getattr(place, name) + line)

    def _callers(self, b: KernelBuilder, name: str) -> Tensor:
        return self.layer.tensor(b, name).moved(self.box.first, self.first_channel)

    def _copy(self, b: KernelBuilder, source: Tensor, target: Tensor, channels: int) -> None:
        for row in b.nest(self.box.size[:3]):
            copy_pixels(b, source.run(row), target.run(row), self.box.size[3], channels)
