"""The kernels of col2im. Each cell gathers the entries that came from it, in the order of the taps, and is stored once.

Sums stay in registers and every entry is loaded once, so the rate at which the columns arrive bounds the speed.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from dnnkit.backends.cpu.builder import Builder, Module
from dnnkit.backends.cpu.copy import Pixels
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import lane_numbers
from dnnkit.backends.cpu.values import I32, Index, Value
from dnnkit.core.integers import ceil_div
from dnnkit.ops.im2col.cpu import covering
from dnnkit.ops.im2col.cpu.boxes import Block, each_box, tiling, walk
from dnnkit.ops.im2col.cpu.layer import Arrays, Layer, floor_divide
from dnnkit.ops.im2col.cpu.staging import Stage, scratch_for, unstage_box
from dnnkit.ops.im2col.cpu.sums import masked_load, narrow, sum_type, widen
from dnnkit.ops.im2col.problem import Patches

_SUMS = 4  # vectors that a cell sums at once
_MOST_PHASES, _MOST_UNROLLED_TAPS = 16, 32  # along the width
_FAR = 1 << 30  # distances along a row are capped at this, to be compared in 32-bit lanes


def kernels(layer: Layer) -> list["AcrossChannels | AlongRows | AlongPatches"]:
    width, lanes = layer.windows[2], layer.target.lanes(layer.dtype)
    groups = max(_SUMS // ceil_div(layer.channels, lanes), 1)
    in_place = AcrossChannels(layer, Block.of(layer, 1024, groups), staged=False)
    if (
        layer.columns == "planes"
        and width.stride <= _MOST_PHASES
        and width.taps <= _MOST_UNROLLED_TAPS
        and width.extent < _FAR // 2
    ):
        return [AlongRows(layer, Block.of(layer, 16, most_groups=1)), in_place]
    if (
        layer.columns == "patches"
        and layer.groups == width.dilation == 1
        and width.stride < width.taps <= _MOST_UNROLLED_TAPS
        and width.stride * layer.channels <= lanes
        and 2 * layer.channels <= lanes
    ):
        return [AlongPatches(layer, Block(1, layer.channels)), in_place]
    if layer.image == "planar":
        return [AcrossChannels(layer, Block.of(layer, 256, groups), staged=True), in_place]
    return [in_place]


@dataclass(frozen=True)
class AcrossChannels:
    """Lanes are the channels of one cell. Several small groups share each step. It takes any strides."""

    layer: Layer
    block: Block
    staged: bool  # whether sums go through a stage, to be transposed in blocks

    @property
    def variant(self) -> str:
        return "staged " * self.staged + "across channels"

    def stage(self, rows: Index, columns: Index) -> Stage:
        return Stage(self.layer, self.block, False, 1, rows, columns)

    def work(self, patches: Patches, threads: int) -> Work:
        return _work(self, patches, threads)

    def generate(self) -> Module:
        layer, b = self.layer, KernelBuilder(Module(self.layer.target))
        arrays, stage = Arrays(b, layer), self.stage(b.argument("box.height"), b.argument("box.width"))
        for box in each_box(b, layer, self.block, arrays.sizes):
            covering.fill_row_table(b, arrays, box)
            source = arrays.entries(box.image, box.group, box.channel, 0, 0, 0, 0)
            target = arrays.cells(box.image, box.group, box.channel, box.plane, box.top, box.left)
            pitch, group_stride = arrays.image["height"], arrays.image["group"]
            if self.staged:
                target = stage.cells(b.scratch("stage"), 0, 0, 0, 0)
                pitch, group_stride = stage.row_bytes, stage.volume_bytes
            groups = [(g * arrays.columns["group"], g * group_stride) for g in range(self.block.groups)]
            left = box.left + arrays.befores[2]
            for entry, row in walk(
                b, b.scratch("table"), target.start, (box.height, covering.table_pitch(layer), pitch)
            ):
                with b.loop(box.width) as column:
                    cell = target._replace(start=row + column * target.pixel_stride)
                    self._sum_cell(b, arrays, source, cell, groups, entry, left + column, box.channels)
            if self.staged:
                unstage_box(b, arrays, stage, box)
        return b.module

    def _sum_cell(
        self,
        b: Builder,
        arrays: Arrays,
        source: Pixels,
        target: Pixels,
        groups: list[tuple[Index, Index]],
        entry: Value,
        padded: Value,
        channels: int,
    ) -> None:
        """`groups` has the offset of each in the source and in the target, and `padded` is the cell's column."""
        layer, lanes = self.layer, b.target.lanes(self.layer.dtype)
        for channel, count in b.pieces(channels, _SUMS * lanes):
            parts = [(*group, c, min(lanes, count - c)) for group in groups for c in range(0, count, lanes)]
            sums = [b.variable(b.constant(sum_type(layer, part[-1]), 0)) for part in parts]
            for address in _entries_over(b, arrays, entry, source.at(0, channel), padded):
                for (offset, _, first, size), total in zip(parts, sums):
                    entries = source._replace(start=address + offset)
                    stored = entries.read(b, 0, first, size)
                    total.set(total.get() + widen(b, layer.dtype, b.resize(stored, total.get().type.lanes)))
            for (_, offset, first, size), total in zip(parts, sums):
                result = b.resize(narrow(b, layer, total.get()), size)
                target._replace(start=target.start + offset).write(b, result, 0, channel + first)


def _entries_over(b: Builder, arrays: Arrays, entry: Value, start: Value, padded: Value) -> Iterator[Value]:
    """Runs its body at each entry that came from a cell. Away from the ends of a row, no tap is checked."""
    width, positions, strides = arrays.layer.windows[2], arrays.outputs[2], arrays.columns
    if arrays.layer.columns != "patches" or width.taps > _MOST_UNROLLED_TAPS:
        for row in covering.rows_over(b, entry, start):
            for tap, position in covering.covering(b, width, padded, positions):
                yield row + (tap * strides["tap"] + position * strides["position"])
        return
    (last, remainder), offsets = floor_divide(b, padded, width.stride), covering.offsets_of_taps(arrays)
    start += last * strides["position"]
    for phase, taps in covering.taps_by_phase(width).items():
        with b.when(remainder.equals(phase)):
            for inside in b.either((last >= taps[-1][1]) & (last - taps[0][1] < positions)):
                for row in covering.rows_over(b, entry, start):
                    for number, back in taps:
                        with contextlib.nullcontext() if inside else b.when((last - back).in_range(positions)):
                            yield row + offsets[number]


@dataclass(frozen=True)
class AlongRows:
    """Lanes are cells of a row that lie a stride apart, whose entries under any one tap lie side by side.

    A vector is summed for each phase of the stride, and these are then interleaved.
    """

    layer: Layer
    block: Block
    variant, staged = "along rows", True

    @property
    def lanes(self) -> int:
        return self.layer.target.lanes(self.layer.dtype)

    def stage(self, rows: Index, columns: Index) -> Stage:
        """With room for a row's first and last vectors to overhang it."""
        stride = self.layer.windows[2].stride
        step = self.lanes * stride
        return Stage(self.layer, self.block, True, 1, rows, (columns + stride + step - 2) // step * step)

    def work(self, patches: Patches, threads: int) -> Work:
        return _work(self, patches, threads)

    def generate(self) -> Module:
        layer, b, stride = self.layer, KernelBuilder(Module(self.layer.target)), self.layer.windows[2].stride
        arrays, stage = Arrays(b, layer), self.stage(b.argument("box.height"), b.argument("box.width"))
        offsets, table, channel_bytes = covering.offsets_of_taps(arrays), b.scratch("table"), arrays.columns["channel"]
        # A small plane ends before the processor has noticed it as a stream, so the next channels are fetched.
        near = b.at_least(b.index(channel_bytes), 1)
        ahead = b.select(near < 32768, (near + 4095) // near * near, 1024)
        for box in each_box(b, layer, self.block, arrays.sizes):
            covering.fill_row_table(b, arrays, box)
            first, skew = floor_divide(b, box.left + arrays.befores[2], stride)
            steps = (skew + box.width + stride - 1) // stride
            corner = arrays.entries(box.image, box.group, box.channel, 0, 0, 0, first).start
            rows = box.height, covering.table_pitch(layer), stage.row_bytes
            for source, plane in walk(b, corner, b.scratch("stage"), (box.channels, channel_bytes, stage.volume_bytes)):
                for entry, target in walk(b, table, plane, rows):
                    with b.loop(steps, self.lanes) as step:
                        masks = self._masks(b, first + step, arrays.outputs[2])
                        cells = self._sums(b, entry, source + step * layer.dtype.size, offsets, masks, ahead)
                        b.store(cells, target + step * (stride * stage.cell_bytes))
            unstage_box(b, arrays, stage, box, skew)
        return b.module

    def _masks(self, b: Builder, first: Value, positions: Value) -> dict[int, Value]:
        """For each distance back from position `first`, the lanes that then lie within the row."""
        numbers = lane_numbers(b, I32.times(self.lanes))
        low, high = (
            b.broadcast(b.convert(b.clamp(end, -_FAR, _FAR), I32), self.lanes) for end in (first, positions - first)
        )
        backs = {back for taps in covering.taps_by_phase(self.layer.windows[2]).values() for _, back in taps}
        return {back: (low >= back - numbers) & (high > numbers - back) for back in sorted(backs)}

    def _sums(
        self, b: KernelBuilder, entry: Value, start: Value, offsets: list[Index], masks: dict[int, Value], ahead: Value
    ) -> Value:
        layer, lanes, width = self.layer, self.lanes, self.layer.windows[2]
        sums = [b.variable(b.constant(sum_type(layer, lanes), 0)) for _ in range(width.stride)]
        for row in covering.rows_over(b, entry, start):
            for phase, taps in covering.taps_by_phase(width).items():
                for tap, back in taps:
                    b.prefetch(row + ahead + offsets[tap], level=1)
                    stored = masked_load(b, layer.dtype, row + offsets[tap], masks[back])
                    sums[phase].set(sums[phase].get() + widen(b, layer.dtype, stored))
        phases = b.concatenate([narrow(b, layer, total.get()) for total in sums])
        return b.shuffle(phases, [phase * lanes + lane for lane in range(lanes) for phase in range(width.stride)])


@dataclass(frozen=True)
class AlongPatches:
    """For a few channels. Lanes are the channels of neighbouring cells, which a row of a patch holds side by side.

    A vector spans some whole strides, and adds the part of each patch that overlaps it.
    """

    layer: Layer
    block: Block
    variant, staged = "along patches", True

    @property
    def span(self) -> int:
        """The strides in a vector."""
        return self.layer.target.lanes(self.layer.dtype) // (self.layer.windows[2].stride * self.layer.channels)

    def stage(self, rows: Index, columns: Index) -> Stage:
        """With room for a row's first and last vectors to overhang it."""
        overhang = self.layer.windows[2].stride * (self.span + 2)
        return Stage(self.layer, self.block, False, 1, rows, columns + overhang)

    def work(self, patches: Patches, threads: int) -> Work:
        return _work(self, patches, threads)

    def generate(self) -> Module:
        layer, b, stride = self.layer, KernelBuilder(Module(self.layer.target)), self.layer.windows[2].stride
        arrays, stage = Arrays(b, layer), self.stage(b.argument("box.height"), b.argument("box.width"))
        for box in each_box(b, layer, self.block, arrays.sizes):
            covering.fill_row_table(b, arrays, box)
            first, skew = floor_divide(b, box.left + arrays.befores[2], stride)
            corner = arrays.entries(box.image, 0, 0, 0, 0, 0, 0).start
            rows = box.height, covering.table_pitch(layer), stage.row_bytes
            for entry, target in walk(b, b.scratch("table"), b.scratch("stage"), rows):
                with b.loop((skew + box.width + stride - 1) // stride, self.span) as step:
                    cells = self._sum(b, arrays, entry, corner, first + step)
                    b.store(cells, target + step * (stride * stage.cell_bytes))
            unstage_box(b, arrays, stage, box, skew)
        return b.module

    def _sum(self, b: KernelBuilder, arrays: Arrays, entry: Value, corner: Value, position: Value) -> Value:
        """The cells from the first under that position on."""
        layer, width = self.layer, self.layer.windows[2]
        positions, pitch = arrays.outputs[2], arrays.columns["position"]
        lanes, shift = b.target.lanes(layer.dtype), width.stride * layer.channels
        numbers = lane_numbers(b, I32.times(lanes))
        backs = range(1 - self.span, ceil_div(width.taps, width.stride))  # in the order of the taps
        total = b.variable(b.constant(sum_type(layer, lanes), 0))
        for inside in b.either((position >= backs[-1]) & (position - backs[0] < positions)):
            for row in covering.rows_over(b, entry, corner + position * pitch):
                for back in backs:
                    patch, skipped = row + -back * pitch, back * shift
                    if back <= 0:  # the processor cannot foresee these short, scattered runs
                        b.prefetch(patch + positions * pitch)
                    with contextlib.nullcontext() if inside else b.when((position - back).in_range(positions)):
                        mask = (numbers >= -skipped) & (numbers < width.taps * layer.channels - skipped)
                        stored = masked_load(b, layer.dtype, patch + skipped * layer.dtype.size, mask)
                        total.set(total.get() + widen(b, layer.dtype, stored))
        return narrow(b, layer, total.get())


def _work(kernel: AcrossChannels | AlongRows | AlongPatches, patches: Patches, threads: int) -> Work:
    layer, shape, pitch = kernel.layer, [axis.size for axis in patches.volume], covering.table_pitch(kernel.layer)

    def fits(rows: int, columns: int) -> bool:
        return kernel.stage(rows, columns).fits() and (rows == 1 or rows * pitch <= covering.MOST_TABLE_BYTES)

    boxes = tiling(patches.batch, kernel.block.count(layer), shape, threads, fits)
    scratch = scratch_for(kernel.stage(boxes.height, boxes.width)) if kernel.staged else {}
    return Work(kernel, boxes.tasks, boxes.arguments, scratch | {"table": boxes.height * pitch})
