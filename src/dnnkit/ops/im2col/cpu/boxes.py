"""Cutting the work into tasks. Each is a box: some rows and columns of one plane, for a block of channels.

A box of im2col is counted in positions of the window, and one of col2im in cells of the image.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.ops.im2col.cpu.layer import Layer

TASKS_A_THREAD = 4  # enough for a thread that falls behind to be helped


class Block(NamedTuple):
    """Several whole groups, or some channels of one."""

    groups: int
    channels: int

    @classmethod
    def of(cls, layer: Layer, channels: int, most_groups: int = 64) -> "Block":
        """With at most so many channels in all."""
        most = min(most_groups, max(channels // layer.channels, 1))
        return cls(max(n for n in range(1, most + 1) if layer.groups % n == 0), min(channels, layer.channels))

    def count(self, layer: Layer) -> int:
        return layer.groups // self.groups * ceil_div(layer.channels, self.channels)


class Box(NamedTuple):
    image: Value
    group: Value
    channel: Value
    channels: int
    plane: Value
    top: Value
    left: Value
    height: Value
    width: Value
    place: Value  # the same for boxes that differ only in their image and their channels


class Tiling(NamedTuple):
    tasks: int
    height: int
    width: int
    arguments: dict[str, int]


def tiling(batch: int, blocks: int, shape: Sequence[int], threads: int, fits: Callable[[int, int], bool]) -> Tiling:
    """The largest boxes whose height and width `fits` accepts, and that leave tasks for every thread."""
    planes, height, width = shape
    pieces = ceil_div(threads * TASKS_A_THREAD if threads > 1 else 1, max(batch, 1) * blocks * planes)
    rows, columns = ceil_div(height, pieces), ceil_div(width, ceil_div(pieces, height))
    while rows > 1 and not fits(rows, columns):
        rows = rows * 3 // 4
    while columns > 1 and not fits(rows, columns):
        columns = columns * 3 // 4
    rows, columns = even_share(height, rows), even_share(width, columns)
    down, across = ceil_div(height, rows), ceil_div(width, columns)
    arguments = {"box.height": rows, "box.width": columns, "box.down": down, "box.across": across}
    return Tiling(batch * planes * down * across * blocks, rows, columns, arguments)


def each_box(b: KernelBuilder, layer: Layer, block: Block, shape: Sequence[Value]) -> Iterator[Box]:
    """The body is emitted twice if a group's last block has fewer channels than the others."""
    rows, columns, down, across = (b.argument(f"box.{name}") for name in ("height", "width", "down", "across"))
    blocks, pieces, places = block.count(layer), ceil_div(layer.channels, block.channels), shape[0] * down * across
    with b.tasks() as task:
        image, place = task // blocks // places, task // blocks % places
        top, left, piece = place // across % down * rows, place % across * columns, task % pieces
        extent = b.at_most(shape[1] - top, rows), b.at_most(shape[2] - left, columns)
        first = image, task % blocks // pieces * block.groups, piece * block.channels
        plane = place // (down * across)
        for channels in b.piece_length(piece, layer.channels, block.channels):
            yield Box(*first, channels, plane, top, left, *extent, place)


def walk(b: Builder, source: Value, target: Value, *loops: tuple[Index, Index, Index]) -> Iterator[tuple[Value, Value]]:
    """Two pointers through nested loops, each of which is a count and the two strides. Nothing is multiplied."""
    if not loops:
        yield source, target
        return
    count, *strides = loops[0]
    pointers = b.variable(source), b.variable(target)
    with b.loop(count):
        yield from walk(b, pointers[0].get(), pointers[1].get(), *loops[1:])
        for pointer, stride in zip(pointers, strides):
            pointer.set(pointer.get() + stride)
