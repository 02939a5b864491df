"""The kernel of `direct` and `implicit_gemm`, which differ in how they stage x.

A task is one part of the weights for one split of the pixels. It copies a box of x and of dy into scratch, and
register tiles add the box's products to the part's sums. The multipliers bound the speed, or in narrow layers the
copies. Short sums are added to longer ones, which keeps the rounding error small.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import I64, Index, Value
from dnnkit.core.forking import cached_property, import_module
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.boxes import Box, Grid, unravel
from dnnkit.ops.conv.cpu.layer import Layer, output_sizes
from dnnkit.ops.conv.cpu.staging import Inputs, Staging
from dnnkit.ops.conv.cpu.weights.fetching import Fetcher
from dnnkit.ops.conv.cpu.weights.parts import Channels, Part, Place, Row
from dnnkit.ops.conv.cpu.weights.products import Operands, Products
from dnnkit.ops.conv.cpu.weights.splits import Stretch, splits_of, stretches, with_tasks_for
from dnnkit.ops.conv.problem import ConvProblem

_MOST_PIXELS = 128  # in a box, so that the lines of a register tile stay in the first-level cache
_NARROW_COLUMNS = 16  # of a box that gives up whole rows to be taller
_SUMS_BYTES = 512 << 10  # Each part copies its own pixels, which costs more than sums that overflow a small cache.


@dataclass(frozen=True)
class Tiled:
    part: Part
    unfolded: tuple[bool, ...]
    flat: bool  # whether the lanes run on from one tap to the next, as they do where inputs are few

    @property
    def layer(self) -> Layer:
        return self.part.layer

    @property
    def slabs(self) -> int:
        return self.part.slabs

    @cached_property
    def products(self) -> Products:
        taps, part = self.layer.taps, self.part
        return Products(part, ceil_div(taps * part.inputs, self.layer.lanes) if self.flat else taps * part.vectors)

    @cached_property
    def staging(self) -> Staging:
        part, wide = self.part, self.layer.dtype.accumulator
        room = part.inputs if self.flat else self._room(part.groups * part.inputs)
        return Staging(self.layer, wide, room, self.unfolded)

    @cached_property
    def dy_staging(self) -> Staging:
        room = self._room(self.part.groups * self.part.outputs)
        return Staging(self.layer.over_outputs(), self.layer.dtype.accumulator, room, (False,) * 3)

    def _room(self, channels: int) -> int:
        size = self.layer.dtype.accumulator.size
        return channels if channels < self.layer.lanes else odd_lines(channels * size) // size

    def generate(self) -> Module:
        b, part = KernelBuilder(Module(self.layer.target)), self.part
        with b.tasks() as task:
            split, place = task // part.parts, part.place(task % part.parts)
            for stretch in self._stretches(b, split):
                with b.loop(stretch.boxes) as index:
                    self._add_box(b, place, stretch.first + index, index > 0)
                part.write(b, place, split, stretch.adds, lambda bundle, output: self._row(b, bundle, output))
        return b.module

    def _stretches(self, b: KernelBuilder, split: Value) -> Iterator[Stretch]:
        return stretches(b, split, b.index(0), b.argument("boxes"))

    def _box(self, b: KernelBuilder, number: Value) -> Box:
        return Box.numbered(b, number)

    def _pixels(self, b: KernelBuilder, box: Box, columns: list[Index]) -> Value:
        """Those that a register tile of these columns takes."""
        return b.index(box.pixels)

    def _add_box(self, b: KernelBuilder, place: Place, number: Value, any_earlier: Value) -> None:
        box, staging = self._box(b, number), self.dy_staging
        inputs = self._inputs(b, box, number, place.slab)
        self._copy(b, staging, box, b.scratch("dy"), lambda: self.part.output_channels(b, place))

        def column(index: Index) -> Value:
            if self.flat:
                return inputs.pixels.start + index * self.layer.target.vector_bytes
            *tap, vector = unravel(b.index(index), [*self.layer.window, self.part.vectors])
            offset = sum(each * stride for each, stride in zip(tap, inputs.tap_strides))
            return inputs.pixels.start + (offset + vector * self.layer.target.vector_bytes)

        pixels, dy_stride = b.index(box.pixels), staging.channels * staging.dtype.size
        operands = Operands(
            functools.partial(self._pixels, b, box), b.scratch("dy"), dy_stride, column, self._offsets(b, box, inputs)
        )
        following = self._boxes_read(b, self._box(b, (number + 1) % b.argument("boxes")))
        ahead = Fetcher(
            b, self.part, place, following, self.products.turns(b, pixels), self.products.tiles / self.products.turn
        )
        self.products.emit(b, operands, b.scratch("sums"), any_earlier, ahead.fetch)

    def _offsets(self, b: KernelBuilder, box: Box, inputs: Inputs) -> Callable[[Value], Index]:
        """Of each pixel's inputs. They are evenly spaced if every axis is unfolded, and otherwise come from a table."""
        if all(self.unfolded):
            return lambda pixel: pixel * inputs.pixels.strides[-1]
        return listed_offsets(b, box, inputs)

    def _inputs(self, b: KernelBuilder, box: Box, number: Value, slab: Value) -> Inputs:
        with b.when_changed("staged", number * self.slabs + slab):
            self.stage(b, box, slab, b.scratch("staged"))
        return self.staging.inputs(box, b.scratch("staged"))

    def stage(self, b: KernelBuilder, box: Box, slab: Value, start: Value) -> None:
        self._copy(b, self.staging, box, start, lambda: self.part.input_channels(b, slab))

    def _copy(
        self, b: KernelBuilder, staging: Staging, box: Box, start: Value, channels: Callable[[], Channels]
    ) -> None:
        for first, count in channels():
            staging.stage(b, box, start, first, count)

    def _boxes_read(self, b: KernelBuilder, box: Box) -> Iterator[Box]:
        yield box

    def _row(self, b: KernelBuilder, bundle: Value, output: Value) -> Row:
        start, width = self.products.row(b.scratch("sums"), bundle, output), self.layer.window[2]
        tap = (self.part.inputs if self.flat else self.part.vectors * self.layer.lanes) * self.staging.dtype.size
        if self.flat and not self.unfolded[2]:
            return Row(start, tap, self.layer.taps // width * tap)
        return Row(start, width * tap, tap)

    # Planning

    @property
    def variant(self) -> str:
        return self.part.name + " flat" * self.flat

    @property
    def reads_x_once(self) -> bool:
        """Whether one register tile takes all that a vector of x is needed for, and x holds such vectors."""
        layer = self.layer
        whole = layer.x.interleaved and layer.dtype == layer.dtype.accumulator and layer.group_inputs % layer.lanes == 0
        pointwise = layer.taps == layer.groups == 1 and layer.padding_mode is None
        return whole and pointwise and layer.group_outputs <= layer.target.registers // 4 and self.part.parts == 1

    def _grid(self, problem: ConvProblem) -> Grid:
        return grid_of(self, output_sizes(problem))

    def splits(self, problem: ConvProblem) -> int:
        return splits_of(self.part.parts, self._grid(problem).boxes, problem.pixels // 768)

    def work(self, problem: ConvProblem, splits: int, threads: int) -> Work:
        return self.for_threads(threads, splits).work_on(problem, self._grid(problem), splits)

    def for_threads(self, threads: int, splits: int) -> Self:
        return replace(self, part=with_tasks_for(threads, splits, self.part))

    def work_on(self, problem: ConvProblem, grid: Grid, splits: int) -> Work:
        beyond = self.layer.target.vector_bytes * (1 + self.part.bundles)
        scratch = {
            "staged": self.staging.nbytes(grid.box) + beyond,
            "dy": self.dy_staging.nbytes(grid.box) + beyond,
            "sums": self.products.nbytes,
            "line": self.part.line_bytes,
        }
        arguments = grid.arguments() | {"boxes": grid.boxes}
        return Work(self, splits * self.part.parts, arguments, scratch)

    def _copy_cycles(self, grid: Grid) -> float:
        return costs.staging(self.staging, grid.box) + costs.staging(self.dy_staging, grid.box)

    def cycles(self, problem: ConvProblem, splits: int) -> float:
        grid = self._grid(problem)
        boxes = self._box_cycles(grid) * problem.pixels / grid.pixels
        return self.part.parts * (boxes + splits * self.products.nbytes / 8)

    def _box_cycles(self, grid: Grid, share_of_taps: float = 1) -> float:
        return self._copy_cycles(grid) + share_of_taps * grid.pixels * self.products.cycles + self.products.nbytes / 64


def listed_offsets(b: KernelBuilder, box: Box, inputs: Inputs) -> Callable[[Value], Index]:
    table = b.stack(8 * _MOST_PIXELS)
    cursor = b.variable(table)
    for place in b.nest(box.size):
        b.store(b.index(inputs.pixels.offset(place)), cursor.get())
        cursor.set(cursor.get() + 8)
    return lambda pixel: b.load(I64, table + 8 * pixel)


@functools.lru_cache(maxsize=32)
def grid_of(kernel: Tiled, outputs: tuple[int, ...]) -> Grid:
    staging, dy_staging, cache = kernel.staging, kernel.dy_staging, kernel.layer.target.cache_bytes

    def fits(box: Sequence[int]) -> bool:
        pixels, held = math.prod(box), staging.nbytes(box) + dy_staging.nbytes(box)
        most = _MOST_PIXELS // 2 if kernel.flat else _MOST_PIXELS  # whose vectors straddle two lines
        return pixels <= most and held <= (max(cache // 3, _SUMS_BYTES // 2) if pixels > 48 else 4 * cache)

    def cells_a_pixel(grid: Grid) -> float:
        return staging.cells(grid.box) / grid.pixels

    wide = Grid.cut(outputs, fits)
    if not kernel.layer.x.interleaved or outputs[3] <= _NARROW_COLUMNS:  # A plane is read fastest in whole rows.
        return wide
    # A box of a row or two copies as many again for its windows. A taller one has shorter runs, so must save a fifth.
    tall = Grid(outputs, Grid.cut((*outputs[:3], even_share(outputs[3], _NARROW_COLUMNS)), fits).box)
    return tall if cells_a_pixel(tall) < 0.8 * cells_a_pixel(wide) else wide


def _sums_bytes(layer: Layer) -> int:
    """With one tap the copies are as large as the sums, and 64-byte vectors outrun the shared cache."""
    return layer.target.cache_bytes // 4 if layer.taps == 1 and layer.target.vector_bytes == 64 else _SUMS_BYTES


def kernels(problem: ConvProblem, *, patches: bool) -> Iterator[Tiled]:
    """With `patches`, every axis is unfolded. Otherwise only those whose windows do not overlap."""
    layer = Layer.of(problem)
    sums = _sums_bytes(layer) // layer.dtype.accumulator.size
    unfolded = tuple(patches or window.stride >= window.taps for window in layer.windows)
    yield Tiled(Part.largest(problem, sums, layer.taps), unfolded, flat=False)
    if layer.group_inputs % layer.lanes and layer.group_inputs < 4 * layer.lanes and layer.taps > 1:
        part = Part.largest(problem, sums, ceil_div(layer.taps * layer.group_inputs, layer.lanes), one_group=True)
        yield Tiled(part, (True, True, unfolded[2] or layer.windows[2].dilation > 1), flat=True)


def every_kind(problem: ConvProblem, *, patches: bool) -> Iterator[Tiled]:
    """`kernels`, and where they apply, their paired and zoned forms."""
    for kernel in kernels(problem, patches=patches):
        form = kernel.part, kernel.unfolded, kernel.flat
        yield kernel
        if kernel.layer.target.bfloat16_dot and problem.batch > 1:
            yield import_module("dnnkit.ops.conv.cpu.weights.paired").Paired(*form)
        if not patches and kernel.reads_x_once:
            yield import_module("dnnkit.ops.conv.cpu.weights.in_place").InPlace(*form)
        if not kernel.flat and costs.wastes_much_on_padding(problem):
            yield import_module("dnnkit.ops.conv.cpu.weights.zoned").Zoned(*form)
