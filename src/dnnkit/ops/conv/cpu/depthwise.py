"""Depthwise convolution, read in place with one channel to a lane.

A tile of a few rows and columns loads each of its inputs once, for all the outputs that use it, and runs through
the channels before it moves on. A cell in the padding points at zeros. Memory bounds the speed, except in wide windows.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.gemm_tile import BroadcastTile
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.forking import import_module
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.destination import Destination, Place, staged_arrays
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer, Tensor, output_sizes
from dnnkit.ops.conv.cpu.packing import Packing
from dnnkit.ops.conv.problem import ConvProblem

MOST_TAPS = 49  # the window is unrolled
MOST_PHASES = 16  # and so are they

Addresses = dict[tuple[int, ...], Value]  # of each cell that a tile reads
Places = dict[tuple[int, ...], Place]  # of each that it writes, in the order of the stores


@dataclass(frozen=True)
class Depthwise:
    layer: Layer
    shape: tuple[int, ...]  # the outputs of a tile along each axis

    @property
    def slab(self) -> int:
        """The channels of a task: few enough that their weights stay in the first-level cache."""
        layer = self.layer
        most = (24 << 10) // (layer.taps * layer.target.vector_bytes)
        return even_share(ceil_div(layer.groups, layer.lanes), most) * layer.lanes

    @property
    def slabs(self) -> int:
        return ceil_div(self.layer.groups, self.slab)

    @property
    def cells(self) -> list[list[int]]:
        """Along each axis, those that a tile reads, counted from its first."""
        return [sorted({cell for cell, _, _ in uses}) for uses in self.uses]

    @property
    def uses(self) -> list[list[tuple[int, int, int]]]:
        """Along each axis, a cell that a tile reads, a cell of the output that uses it, and the tap between them."""
        return [
            [
                (output * window.stride + coarse * window.dilation, output * phases.stride + phase, tap)
                for output, phase, tap in itertools.product(range(count), range(phases.stride), range(phases.taps))
                if (coarse := phases.coarse_tap(phase, tap)) is not None
            ]
            for count, window, phases in zip(self.shape, self.layer.windows, self.layer.phases)
        ]

    @property
    def written(self) -> list[int]:
        """The cells of the output in a tile, along each axis."""
        return [count * phases.stride for count, phases in zip(self.shape, self.layer.phases)]

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        zeros = b.stack(self.slab * layer.dtype.size)
        fill_zeros(b, zeros, layer.dtype, self.slab)
        with b.tasks() as task:
            box, slab = Box.numbered(b, task // self.slabs), task % self.slabs
            destination = Destination.of(b, layer, box.with_all_phases(b, layer), slab * self.slab, self.slab)
            for corner in self._corners(b, box):
                self._tile(b, box, destination, corner, slab, zeros)
        return b.module

    def _corners(self, b: KernelBuilder, box: Box) -> Iterator[tuple[Value, ...]]:
        images, depth, rows, columns = box.size
        with (
            b.loop(images) as image,
            b.loop(depth) as plane,
            b.loop(rows, self.shape[1]) as row,
            b.loop(columns, self.shape[2]) as column,
        ):
            yield image, plane, row, column

    def _places(self, b: KernelBuilder, destination: Destination, corner: tuple[Value, ...]) -> Places:
        """An output beyond the box lands on the box's last one, which is stored after it."""
        places = {}
        for output in sorted(itertools.product(*map(range, self.written)), reverse=True):
            axes = zip(corner[1:], self.layer.phases, output, destination.box.size[1:])
            pixel = [b.at_most(first * phases.stride + step, size - 1) for first, phases, step, size in axes]
            places[output] = destination.place([corner[0], *pixel])
        return places

    def _tile(
        self, b: KernelBuilder, box: Box, destination: Destination, corner: tuple[Value, ...], slab: Value, zeros: Value
    ) -> None:
        layer = self.layer
        x = layer.tensor(b, "x").moved([box.first[0] + corner[0]], destination.first_channel)
        sources = [
            {
                cell: layer.source(b, axis, layer.cell(b, axis, box.first[1 + axis] + corner[1 + axis]) + cell)
                for cell in cells
            }
            for axis, cells in enumerate(self.cells)
        ]
        addresses = {}
        for cell in itertools.product(*self.cells):
            (plane, has_plane), (row, has_row), (column, has_column) = (each[c] for each, c in zip(sources, cell))
            addresses[cell] = b.select(has_plane & has_row & has_column, x.moved([0, plane, row, column]).start, zeros)
        places = self._places(b, destination, corner)

        def vector(channel: Index, count: int) -> None:
            with b.when(b.argument("prefetch") > 0):
                self._prefetch_next_tile(b, x, addresses, destination, places, channel)
            self._vector(b, addresses, destination, places, channel, count)

        channels, tail = b.at_most(layer.groups - slab * self.slab, self.slab), layer.groups % layer.lanes
        whole = channels // layer.lanes * layer.lanes
        with b.loop(whole, layer.lanes) as channel:
            vector(channel, layer.lanes)
        if tail:
            with b.when(whole < channels):
                vector(whole, tail)

    def _prefetch_next_tile(
        self,
        b: KernelBuilder,
        x: Tensor,
        addresses: Addresses,
        destination: Destination,
        places: Places,
        channel: Index,
    ) -> None:
        """Its outputs, and those of its inputs that no earlier tile has read. The processor misses so many streams."""
        steps = [outputs * window.stride for outputs, window in zip(self.shape, self.layer.windows)]
        offset, out = channel * self.layer.dtype.size, destination.out
        for cell in itertools.product(*(cells[-step:] for cells, step in zip(self.cells, steps))):
            b.prefetch(addresses[cell] + (x.strides[3] * steps[2] + offset), level=1)
        for place in places.values():
            b.prefetch(out.start + place.out + (out.strides[3] * self.written[2] + offset), level=1)

    def _vector(
        self,
        b: KernelBuilder,
        addresses: Addresses,
        destination: Destination,
        places: Places,
        channel: Index,
        count: int,
    ) -> None:
        """A tile's results for `count` channels."""
        layer, type, first = self.layer, floats.sum_type(b, self.layer.dtype), destination.first_channel
        weights = b.array(ARRAYS.index("w")) + (first + channel) * (layer.taps * layer.dtype.accumulator.size)
        sums = dict.fromkeys(itertools.product(*map(range, self.written)), layer.load_bias(b, first + channel, count))
        uses: dict[tuple[int, ...], list[tuple[tuple[int, ...], int]]] = {cell: [] for cell in addresses}
        for cell, output, (depth, y, x) in (zip(*use) for use in itertools.product(*self.uses)):
            uses[cell].append((output, (depth * layer.window[1] + y) * layer.window[2] + x))
        offset = channel * layer.dtype.size
        for cell, address in addresses.items():
            value = floats.load(b, layer.dtype, address + offset, count)
            for output, index in uses[cell]:
                sums[output] = b.fma(value, b.load(type, weights + index * layer.target.vector_bytes), sums[output])
        destination.write(b, [destination.cell(sums[o], place, channel, count) for o, place in places.items()])

    # Planning

    @property
    def variant(self) -> str:
        return f"depthwise {self.shape[1]}x{self.shape[2]}"

    def packing(self, w: ArraySpec) -> Packing:
        layer, lanes = self.layer, self.layer.lanes
        blocking = Blocking(BroadcastTile(layer.dtype.accumulator), 1, 0, lanes, layer.groups, 1, 1, lanes)
        return Packing.of(w, layer, blocking, 1)

    def cycles(self, problem: ConvProblem) -> float:
        layer, loads = self.layer, math.prod(map(len, self.cells)) / math.prod(self.shape)
        if layer.groups < layer.lanes:  # A part of a vector takes a load for each bit of its length.
            loads *= layer.groups.bit_count()
        vectors = problem.pixels * ceil_div(layer.groups, layer.lanes)
        return vectors * (layer.taps / 2 + loads + layer.phase_count - 1)

    def _grid(self, problem: ConvProblem, threads: int) -> Grid:
        """Boxes are cut in whole tiles."""
        units, outputs = (1, *self.shape), output_sizes(problem)
        tiles = [ceil_div(size, unit) for size, unit in zip(outputs, units)]
        share = ceil_div(math.prod(tiles) * self.slabs, 8 * threads)

        def box_of(counts: Sequence[int]) -> tuple[int, ...]:
            return tuple(count * unit for count, unit in zip(counts, units))

        return Grid(outputs, box_of(Grid.cut(tiles, lambda n: math.prod(n) <= share and self._fits(box_of(n))).box))

    def _fits(self, box: tuple[int, ...]) -> bool:
        return math.prod(box) <= 64 * math.prod(self.shape)

    def work(self, problem: ConvProblem, threads: int) -> Work:
        grid = self._grid(problem, threads)
        return Work(self, grid.boxes * self.slabs, grid.arguments() | {"prefetch": costs.exceeds_caches(problem)}, {})


def tile_shape(layer: Layer) -> tuple[int, ...]:
    """The sums and a few rows of weights should fit the registers. Height pays only where rows share inputs."""
    sums, rows = layer.target.registers // 4, layer.windows[1]
    if layer.phase_count > 1:
        outputs = max(2 * sums // layer.phase_count, 1)
        return (1, 2, outputs // 2) if rows.taps > 1 and outputs >= 4 else (1, 1, outputs)
    if rows.taps == 1:
        return 1, 1, sums
    if sums == 8 and layer.taps <= 9 and rows.stride == rows.dilation == 1:
        return 1, 4, 4
    return 1, 2, sums // 2


def kernels(layer: Layer) -> list[Depthwise]:
    is_depthwise = layer.group_inputs == layer.group_outputs == 1 and layer.groups > 1
    fits = layer.taps <= MOST_TAPS and layer.phase_count <= MOST_PHASES
    if not (is_depthwise and fits):
        return []
    if layer.x.interleaved and not staged_arrays(layer):
        return [Depthwise(layer, tile_shape(layer))]
    return [import_module("dnnkit.ops.conv.cpu.depthwise_staged").Staged.of(layer)]
