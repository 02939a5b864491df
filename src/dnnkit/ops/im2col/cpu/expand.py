"""The kernels of im2col. They only move bytes, so the rate at which the caches take stores bounds their speed.

Each therefore writes the columns in the order in which they lie, with stores as wide as the layout allows.
"""

import itertools
from dataclasses import dataclass
from typing import TypeVar

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Builder, Module
from dnnkit.backends.cpu.copy import Pixels
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import I8, Index, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.integers import power_of_two_above
from dnnkit.ops.im2col.cpu.boxes import Block, Box, each_box, tiling, walk
from dnnkit.ops.im2col.cpu.layer import PAD_VALUE, Arrays, Layer
from dnnkit.ops.im2col.cpu.rows import row_copies
from dnnkit.ops.im2col.cpu.staging import Stage, scratch_for, stage_box, under_box
from dnnkit.ops.im2col.problem import Patches

T = TypeVar("T")

_MOST_UNROLLED_RUNS = 32
_MOST_STAGE_BYTES = 8 << 20  # under one position; a window that spans more is read in place


def kernels(layer: Layer) -> list["InPlace | Staged"]:
    size = layer.dtype.size
    whole_lines = layer.image == "interleaved" and layer.channels * size >= CACHE_LINE
    if layer.columns == "planes":
        staged = Staged(layer, Block.of(layer, 16, most_groups=1))
    elif layer.columns == "patches" and not whole_lines:
        staged = Staged(layer, Block.of(layer, 256 // size))
    else:
        return [InPlace(layer)]
    small = scratch_for(staged.stage(1, 1))["stage"] <= _MOST_STAGE_BYTES
    return [staged, InPlace(layer)] if small else [InPlace(layer)]


@dataclass(frozen=True)
class InPlace:
    """Each tap's channels go straight from the image to the columns. It takes any strides."""

    layer: Layer
    variant = "in place"

    @property
    def block(self) -> Block:
        return Block(self.layer.groups, self.layer.channels)

    def work(self, patches: Patches, threads: int) -> Work:
        def fits(rows: int, columns: int) -> bool:  # so that each group finds the image still in the cache
            return under_box(self.layer, self.block, False, rows, columns).fits() or rows * columns <= 64

        boxes = tiling(patches.batch, 1, [axis.output for axis in patches.volume], threads, fits)
        return Work(self, boxes.tasks, boxes.arguments, {})

    def generate(self) -> Module:
        layer, b = self.layer, KernelBuilder(Module(self.layer.target))
        arrays, pad_value = Arrays(b, layer), b.load(floats.stored_type(layer.dtype), b.array(PAD_VALUE))
        units = (1, 0, 0), (0, 1, 0), (0, 0, 1)
        taps = [
            (window.taps, window.dilation * arrays.image[name], layer.tap(*unit) * arrays.columns["tap"])
            for window, name, unit in zip(layer.windows, ("depth", "height", "width"), units)
        ]
        for box in each_box(b, layer, self.block, arrays.outputs):
            for index in b.nest(_in_memory_order(layer, b.index(layer.groups), box.height, box.width)):
                group, row, column = (index[2], *index[:2]) if layer.groups_inner else index
                position = box.plane, box.top + row, box.left + column
                corner = [p * w.stride - before for p, w, before in zip(position, layer.windows, arrays.befores)]
                source = arrays.cells(box.image, group, 0, *corner)
                target = arrays.entries(box.image, group, 0, 0, *position)
                last = [cell + (window.extent - 1) for cell, window in zip(corner, layer.windows)]
                for whole in b.either(_inside(arrays, corner) & _inside(arrays, last)):
                    if whole:
                        for read, written in walk(b, source.start, target.start, *taps):
                            self._move(b, source._replace(start=read), target._replace(start=written))
                        continue
                    for tap in b.nest([window.taps for window in layer.windows]):
                        cell = [first + t * window.dilation for first, t, window in zip(corner, tap, layer.windows)]
                        entries = target._replace(start=target.start + layer.tap(*tap) * arrays.columns["tap"])
                        for inside in b.either(_inside(arrays, cell)):
                            self._move(b, arrays.cells(box.image, group, 0, *cell) if inside else pad_value, entries)
        return b.module

    def _move(self, b: Builder, source: Pixels | Value, target: Pixels) -> None:
        """A group's channels, from a cell or from the pad value."""
        vectors = self.layer.image == "interleaved" and self.layer.columns == "patches"
        lanes = (b.target.vector_bytes if vectors else 16) // self.layer.dtype.size
        for channel, count in b.pieces(self.layer.channels, lanes, unroll=8 if vectors else 1):
            value = source.read(b, 0, channel, count) if isinstance(source, Pixels) else b.broadcast(source, count)
            target.write(b, value, 0, channel)


def _inside(arrays: Arrays, cell: list[Value]) -> Value:
    depth, height, width = (each.in_range(size) for each, size in zip(cell, arrays.sizes))
    return depth & height & width


@dataclass(frozen=True)
class Staged:
    """From a padded copy of each box, in which no tap needs a check and neighbouring taps form one run."""

    layer: Layer
    block: Block

    @property
    def variant(self) -> str:
        return f"staged {self.layer.columns}"

    def stage(self, rows: Value | int, columns: Value | int) -> Stage:
        return under_box(self.layer, self.block, self.layer.columns == "planes", rows, columns)

    def work(self, patches: Patches, threads: int) -> Work:
        shape, blocks = [axis.output for axis in patches.volume], self.block.count(self.layer)
        # A wide window may fill the cache alone, and must not then be staged anew for each position.
        least = scratch_for(self.stage(1, 1))["stage"]

        def fits(rows: int, columns: int) -> bool:
            return self.stage(rows, columns).fits() or scratch_for(self.stage(rows, columns))["stage"] <= 2 * least

        boxes = tiling(patches.batch, blocks, shape, threads, fits)
        return Work(self, boxes.tasks, boxes.arguments, scratch_for(self.stage(boxes.height, boxes.width)))

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.layer.target))
        arrays, stage = Arrays(b, self.layer), self.stage(b.argument("box.height"), b.argument("box.width"))
        for box in each_box(b, self.layer, self.block, arrays.outputs):
            stage_box(b, arrays, stage, box)
            (_write_planes if stage.planar else _write_patches)(b, arrays, stage, box)
        return b.module


def _in_memory_order(layer: Layer, groups: T, rows: T, columns: T) -> tuple[T, ...]:
    return (rows, columns, groups) if layer.groups_inner else (groups, rows, columns)


def _write_planes(b: KernelBuilder, arrays: Arrays, stage: Stage, box: Box) -> None:
    layer, (depth, height, width), tap_bytes = arrays.layer, arrays.layer.windows, arrays.columns["tap"]
    target = arrays.entries(box.image, box.group, box.channel, 0, box.plane, box.top, box.left).start
    loops = (
        (box.channels, stage.volume_bytes, arrays.columns["channel"]),
        (depth.taps, stage.height * stage.row_bytes, layer.tap(1, 0, 0) * tap_bytes),
        (height.taps, height.dilation * stage.row_bytes, width.taps * tap_bytes),
        (width.taps, width.dilation * stage.cell_bytes, tap_bytes),
        (box.height, height.stride * stage.row_bytes, arrays.outputs[2] * layer.dtype.size),
    )
    for copy in row_copies(b, layer.dtype, box.width, width.stride):
        for row in walk(b, b.scratch("stage"), target, *loops):
            copy(b, *row)


def _write_patches(b: KernelBuilder, arrays: Arrays, stage: Stage, box: Box) -> None:
    layer, (depth, height, width), strides = arrays.layer, arrays.layer.windows, arrays.columns
    whole = box.channels == layer.channels
    merged = width.taps if whole and width.dilation == 1 else 1
    length, patch_bytes = merged * box.channels * layer.dtype.size, layer.taps * layer.channels * layer.dtype.size
    runs = (
        (depth.taps, stage.height * stage.row_bytes, layer.tap(1, 0, 0) * strides["tap"]),
        (height.taps, height.dilation * stage.row_bytes, width.taps * strides["tap"]),
        (width.taps // merged, width.dilation * stage.cell_bytes, strides["tap"]),
    )
    unrolled: list[tuple[Index, int]] = []  # where each run starts in the stage and in the patch, if they are few
    if layer.taps // merged <= _MOST_UNROLLED_RUNS:
        for number, index in enumerate(itertools.product(*(range(count) for count, _, _ in runs))):
            start = sum(i * step for i, (_, step, _) in zip(index, runs) if i)
            unrolled.append((start, number * merged * layer.channels * layer.dtype.size))
    loops: tuple[tuple[Index, Index, Index], ...] = _in_memory_order(
        layer,
        (stage.block.groups, stage.volume_bytes, strides["group"]),
        (box.height, height.stride * stage.row_bytes, arrays.outputs[2] * strides["position"]),
        (box.width, width.stride * stage.cell_bytes, strides["position"]),
    )
    corner = arrays.entries(box.image, box.group, box.channel, 0, box.plane, box.top, box.left).start
    for source, target in walk(b, b.scratch("stage"), corner, *loops):
        for start, offset in unrolled:
            _copy_run(b, source + start, target + offset, length, patch_bytes - offset if whole else length)
        if not unrolled:
            for run in walk(b, source, target, *runs):
                _copy_run(b, *run, length, length)


def _copy_run(b: Builder, source: Value, target: Value, length: int, room: int) -> None:
    """`length` bytes. Stores may run on up to `room`, over what later runs will write."""
    width = min(power_of_two_above(length), 32, b.target.vector_bytes)
    if width > room:
        width //= 2
    for start, count in b.pieces(length, width, unroll=8):
        if count < width:
            start = min(length - count, room - width)
        b.store(b.load(I8.times(width), source + start), target + start)
