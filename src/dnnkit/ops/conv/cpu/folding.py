"""The data gradient where the padding repeats cells of the image.

The gradient of the padded image goes into workspace, a few images at a time and unrounded. Then, axis by axis, each
cell of the padding is added to the cell that it repeats, and the rest is copied out. Memory bounds the speed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec, channels_last_order
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.destination import Destination, destination_scratch
from dnnkit.ops.conv.cpu.layer import AXES, DIMENSIONS, Layer, Tensor, layer_arguments
from dnnkit.ops.conv.cpu.relay import Relay
from dnnkit.ops.conv.gradient_problems import DataGradientProblem
from dnnkit.ops.conv.problem import ConvProblem

_VECTORS = 4  # of channels in a task


def candidates(
    problem: DataGradientProblem,
    settings: Settings,
    zero_padded: Callable[[DataGradientProblem, Settings], list[Candidate]],
) -> list[Candidate]:
    """`zero_padded` gives those for the padded image."""
    relay = Relay.of(problem, settings, _padded)
    work, cycles = _work(relay.second), relay.nbytes / 8
    return [relay.joined(each, work, cycles, settings) for each in zero_padded(relay.first, relay.left_by(settings))]


def _padded(forward: ConvProblem) -> ConvProblem:
    sizes = [max(axis.before, 0) + axis.size + max(axis.after, 0) for axis in forward.axes]
    shape = (*forward.x.shape[:2], *sizes)
    return replace(
        forward,
        x=ArraySpec.dense(shape, channels_last_order(len(shape)), forward.dtype.accumulator),
        axes=tuple(
            replace(axis, size=size, before=min(axis.before, 0), after=min(axis.after, 0))
            for axis, size in zip(forward.axes, sizes)
        ),
        padding_mode="zeros",
    )


def _work(forward: ConvProblem) -> Work:
    """To both stages the padded gradient is x."""
    layer, arguments = Layer.of(forward), layer_arguments(forward)
    blocks = ceil_div(forward.in_channels, _VECTORS * layer.lanes)
    grid = Grid.cut((forward.batch, *(axis.size for axis in forward.volume)), lambda box: math.prod(box) <= 256)
    arguments |= grid.arguments() | {f"outputs.{name}": size for name, size in zip(DIMENSIONS, grid.outputs)}
    for name, axis in zip(AXES, forward.volume):
        arguments |= {f"margin.{name}": max(axis.before, 0), f"beyond.{name}": max(axis.after, 0)}
    scratch = destination_scratch(layer, grid.pixels, _VECTORS * layer.lanes)
    fold = Work(_Fold(layer), forward.batch * blocks, {}, {})
    return Work(_CopyOut(layer), grid.boxes * blocks, arguments, scratch, before=fold)


def _image(b: KernelBuilder, layer: Layer) -> Tensor:
    """The padded gradient, from the first cell that is not padding."""
    return layer.tensor(b, "x").moved([0, *(b.argument(f"margin.{name}") for name in AXES)])


class _Fold(NamedTuple):
    layer: Layer

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        channels, width = layer.groups * layer.group_inputs, _VECTORS * layer.lanes
        with b.tasks() as task:
            block = task % ceil_div(channels, width)
            image = _image(b, layer).moved([task // ceil_div(channels, width)], block * width)
            for count in b.piece_length(block, channels, width):
                for axis in range(3):
                    self._axis(b, image, axis, count)
        return b.module

    def _axis(self, b: KernelBuilder, image: Tensor, axis: int, channels: int) -> None:
        """The axes before this one are folded already, so only the later ones have padding to bring along."""
        dtype = self.layer.dtype
        margins, sizes, beyond = (
            [b.argument(f"{kind}.{name}") for name in AXES] for kind in ("margin", "size", "beyond")
        )
        counts = [*sizes[:axis], *(before + after for before, after in zip(margins[axis:], beyond[axis:]))]
        counts[axis + 1 :] = [count + size for count, size in zip(counts[axis + 1 :], sizes[axis + 1 :])]
        for places in b.nest(counts):
            cells: list[Value] = [
                *places[:axis],
                *(place - first for place, first in zip(places[axis:], margins[axis:])),
            ]
            cells[axis] += b.select(cells[axis] < 0, 0, sizes[axis])
            source = image.moved([0, *cells]).start
            with b.when(cells[axis] <= b.argument(f"last.{AXES[axis]}")):
                cells[axis], _ = self.layer.source(b, axis, cells[axis])
                target = image.moved([0, *cells]).start
                for first, count in b.pieces(channels, self.layer.lanes, unroll=_VECTORS):
                    both = [floats.load(b, dtype, each + first * dtype.size, count) for each in (source, target)]
                    floats.store(b, dtype, both[0] + both[1], target + first * dtype.size, count)


class _CopyOut(NamedTuple):
    layer: Layer

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        channels, width = layer.groups * layer.group_inputs, _VECTORS * layer.lanes
        with b.tasks() as task:
            box, block = Box.numbered(b, task // ceil_div(channels, width)), task % ceil_div(channels, width)
            image = _image(b, layer).moved(box.first, block * width)
            destination = Destination.of(b, layer, box, block * width, width)
            for outputs in b.piece_length(block, channels, width):
                with destination.open(b, outputs):
                    for pixel in b.nest(box.size):
                        for first, count in b.pieces(outputs, layer.lanes, unroll=_VECTORS):
                            total = floats.load(b, layer.dtype, image.moved(pixel, first).start, count)
                            destination.write(b, [destination.cell(total, destination.place(pixel), first, count)])
        return b.module
