"""A box's part of the image in scratch memory, laid out as its kernel wants it whatever the caller's layout.

An image is usually several times smaller than its columns, so this is the cheap side on which to change layouts.
"""

from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.copy import Pixels, copy_pixels
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.ops.im2col.cpu.boxes import Block, Box, walk
from dnnkit.ops.im2col.cpu.layer import PAD_VALUE, Arrays, Layer
from dnnkit.ops.im2col.cpu.rows import row_copies

SLACK = 4 * CACHE_LINE  # after the last cell, for loads that run past it


class Stage(NamedTuple):
    """For each group of a block, some planes of rows of cells. A planar one holds each channel's planes apart."""

    layer: Layer
    block: Block
    planar: bool
    planes: int
    height: Index
    width: Index

    @property
    def cell_bytes(self) -> int:
        return self.layer.image_dtype.size * (1 if self.planar else self.block.channels)

    @property
    def row_bytes(self) -> Index:
        return self.width * self.cell_bytes

    @property
    def volume_bytes(self) -> Index:
        # An odd number of lines, so that the volumes of a block fall in different sets of the cache.
        return (self.planes * self.height * self.row_bytes // CACHE_LINE + 1 | 1) * CACHE_LINE

    @property
    def nbytes(self) -> Index:
        return self.volume_bytes * self.block.groups * (self.block.channels if self.planar else 1)

    def fits(self) -> bool:
        return bool(self.nbytes <= self.layer.target.cache_bytes // 4)

    def cells(self, start: Value, group: Index, plane: Index, row: Index, column: Index) -> Pixels:
        dtype, volumes = self.layer.image_dtype, self.block.channels if self.planar else 1
        within = (plane * self.height + row) * self.row_bytes + column * self.cell_bytes
        first = start + (group * volumes * self.volume_bytes + within)
        return Pixels(first, dtype, self.cell_bytes, self.volume_bytes if self.planar else dtype.size)


def under_box(layer: Layer, block: Block, planar: bool, rows: Index, columns: Index) -> Stage:
    """For the cells under so many positions: a plane for each tap in depth, with its padding."""
    depth, height, width = layer.windows
    return Stage(layer, block, planar, depth.taps, height.span(rows), width.span(columns))


def scratch_for(stage: Stage) -> dict[str, int]:
    assert isinstance(stage.nbytes, int)
    return {"stage": stage.nbytes + SLACK}


def stage_box(b: KernelBuilder, arrays: Arrays, stage: Stage, box: Box) -> None:
    """Fill a stage made by `under_box`."""
    layer, start, (depth, height, width) = arrays.layer, b.scratch("stage"), arrays.layer.windows
    with b.when_changed("stage", box.place):  # other boxes at this place leave the padding as it is
        pad_value = b.load(floats.stored_type(layer.dtype), b.array(PAD_VALUE))
        with b.loop(stage.nbytes, b.target.vector_bytes) as offset:
            b.store(b.broadcast(pad_value, b.target.vector_bytes // layer.dtype.size), start + offset)

    top, left = box.top * height.stride - arrays.befores[1], box.left * width.stride - arrays.befores[2]
    first_row, first_column = b.at_least(top, 0), b.at_least(left, 0)
    rows = b.at_most(top + height.span(box.height), arrays.sizes[1]) - first_row
    columns = b.at_most(left + width.span(box.width), arrays.sizes[2]) - first_column
    for tap, group in b.nest([depth.taps, stage.block.groups]):
        plane = box.plane * depth.stride + tap * depth.dilation - arrays.befores[0]
        with b.when(plane.in_range(arrays.sizes[0]) & (columns > 0)):
            source = arrays.cells(box.image, box.group + group, box.channel, plane, first_row, first_column)
            target = stage.cells(start, group, tap, first_row - top, first_column - left)
            copy_rows(b, (source, arrays.image["height"]), (target, stage.row_bytes), rows, columns, box.channels)


def unstage_box(b: KernelBuilder, arrays: Arrays, stage: Stage, box: Box, first_column: Index = 0) -> None:
    """Write a box of the image, which the stage holds from `first_column` on."""
    with b.loop(stage.block.groups) as group:
        source = stage.cells(b.scratch("stage"), group, 0, 0, first_column)
        target = arrays.cells(box.image, box.group + group, box.channel, box.plane, box.top, box.left)
        copy_rows(b, (source, stage.row_bytes), (target, arrays.image["height"]), box.height, box.width, box.channels)


def copy_rows(
    b: KernelBuilder, read: tuple[Pixels, Index], written: tuple[Pixels, Index], rows: Value, width: Value, count: int
) -> None:
    """`count` channels. Each side is its first row, and the bytes from one row to the next."""
    (source, source_pitch), (target, target_pitch) = read, written
    if source.pixel_stride == target.pixel_stride == source.dtype.size:
        for copy in row_copies(b, source.dtype, width):
            channels = count, source.channel_stride, target.channel_stride
            for row in walk(b, source.start, target.start, channels, (rows, source_pitch, target_pitch)):
                copy(b, *row)
    else:
        for first, second in walk(b, source.start, target.start, (rows, source_pitch, target_pitch)):
            copy_pixels(b, source._replace(start=first), target._replace(start=second), width, count)
