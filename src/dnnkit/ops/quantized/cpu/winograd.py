"""Exact 3x3 integer convolution with a third of the products, for processors that have no dot product of bytes.

A box's inputs are transformed once, to [point][tile][channel]. For each block, every point is then a matrix product
over the channels, on the 16-bit tile. The products are transformed back into an image of sums, which the ends finish.
The multipliers bound the speed, or in small images the reading of the transformed weights.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, Lookahead, Stream, most_rows, row_tiles, tile_count
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import I16, Index, Value
from dnnkit.core.dtypes import INT16, INT32
from dnnkit.core.forking import cached_property
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.destination import Destination, destination_scratch
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer, Tensor, output_sizes
from dnnkit.ops.conv.cpu.phases import PhaseTaps
from dnnkit.ops.conv.cpu.pixel_table import MOST_PIXELS, PixelTable
from dnnkit.ops.conv.cpu.staging import Inputs
from dnnkit.ops.conv.cpu.tiled import Tiled
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.quantized.cpu import kernel
from dnnkit.ops.quantized.cpu import winograd_transforms as transforms
from dnnkit.ops.quantized.cpu.weights import IntegerWeights
from dnnkit.ops.quantized.cpu.winograd_transforms import COLUMNS, HEIGHT, POINTS, ROWS, WIDTH
from dnnkit.ops.quantized.problem import QuantizedProblem

_TILE = (1, 1, HEIGHT, WIDTH)
_GEOMETRY = "window", "stride", "dilation"
_FETCHED_AHEAD = 8192  # bytes of weights


class _Weights(IntegerWeights):
    def _by_tap(self, signed: np.ndarray) -> np.ndarray:
        return transforms.weights(signed.reshape(len(signed), 9, -1))


@dataclass(frozen=True)
class _Sums(Tiled):
    """The points of a tile take the place of the taps."""

    @cached_property
    def outer_taps(self) -> int:
        return POINTS

    @cached_property
    def run(self) -> int:
        return self.blocking.padded_inputs

    @cached_property
    def segment(self) -> int:
        return self.run

    @property
    def _row_bytes(self) -> int:
        """Of the transformed inputs, for one point and tile."""
        return round_up(self.run * INT16.size, self.layer.target.vector_bytes)

    @property
    def _sum_bytes(self) -> int:
        """Of a block, for one pixel or one point."""
        return self.blocking.width * INT32.size

    def _inputs(self, b: KernelBuilder, box: Box, number: Value, slab: Value) -> Inputs:
        """What the table of pixels leads to is the image of sums."""
        assert self.staging
        counts = _tile_counts(b, box)
        whole = box._replace(size=tuple(count * side for count, side in zip(counts, _TILE)))
        with b.when_changed("inputs", number):
            self.stage(b, whole, slab, b.scratch("staged"))
            self._transform_inputs(b, self.staging.inputs(whole, b.scratch("staged")).pixels, counts)
        strides: list[Index] = [self._sum_bytes]
        for size in reversed(whole.size[1:]):
            strides.insert(0, strides[0] * size)
        return Inputs(Tensor(b.scratch("sums"), INT32, tuple(strides), INT32.size), ())

    def _transform_inputs(self, b: KernelBuilder, staged: Tensor, counts: Sequence[Value]) -> None:
        words, point_bytes = I16.times(b.target.vector_bytes // 2), b.argument("point_bytes")
        for tile, corner in _tiles(b, staged, counts):
            with b.loop(self._row_bytes, b.target.vector_bytes) as channels:
                cells = [
                    [b.load(words, corner.moved([0, 0, y, x]).start + channels) for x in range(COLUMNS)]
                    for y in range(ROWS)
                ]
                start = b.scratch("inputs") + (tile * self._row_bytes + channels)
                for point, value in enumerate(transforms.inputs(cells)):
                    b.store(value, start + point * point_bytes)

    def _block(
        self,
        b: KernelBuilder,
        table: PixelTable,
        inputs: Inputs,
        taps: list[PhaseTaps],
        destination: Destination,
        block: Value,
        outputs: int,
    ) -> None:
        ends, counts = self._ends(b, destination, block, outputs), _tile_counts(b, destination.box)
        (needs_input_sums, ones), vectors = ends.ones(), len(self.blocking.lane_counts(outputs))
        image, image_bytes = inputs.pixels, b.argument("sums_bytes")
        with b.loop(b.select(needs_input_sums, 2, 1)) as second:
            weights = b.select(second > 0, ones, b.array(ARRAYS.index("w")) + block * self.panel_bytes)
            self._multiply(b, weights, functools.reduce(Value.__mul__, counts), vectors)
            self._transform_products(b, image._replace(start=image.start + second * image_bytes), counts, vectors)
        with b.loop(destination.box.pixels) as pixel:
            start, size = image.start + table.inputs(pixel, 1)[0], b.target.vector_bytes
            sums = [b.load(floats.sum_type(b, INT32), start + v * size) for v in range(vectors)]
            ends.finish(ends.completed(sums, start + image_bytes), table.places(pixel, 1))

    def _multiply(self, b: KernelBuilder, weights: Value, tiles: Value, vectors: int) -> None:
        """A register tile that reaches past the box multiplies whatever lies there, into room that is never read."""
        blocking, zeros = self.blocking, [b.constant(floats.sum_type(b, INT32), 0)] * vectors
        first_half, second_half = (Stream(weights + (_FETCHED_AHEAD + line), self.panel_bytes) for line in (0, 64))
        turns = tile_count(tiles, blocking.rows) * (POINTS * self.run // self.turn_inputs)
        ahead = Lookahead(b, (first_half, second_half), turns)
        with b.loop(POINTS) as point:
            panel = weights + point * (self.run * blocking.input_bytes)
            for first, rows in row_tiles(b, tiles, blocking.rows):
                start = b.scratch("inputs") + (point * b.argument("point_bytes") + first * self._row_bytes)
                sums = [blocking.tile.start(b, zeros) for _ in range(rows)]
                with b.loop(self.run, self.turn_inputs) as input:
                    sources = [start + input * INT16.size + row * self._row_bytes for row in range(rows)]
                    blocking.turn(b, sums, sources, panel + input * blocking.input_bytes)
                    ahead.fetch()
                for row, totals in enumerate(sums):
                    for v, total in enumerate(totals):
                        b.store(total.get(), self._products(b, first + row, point) + v * b.target.vector_bytes)

    def _products(self, b: KernelBuilder, tile: Value, point: Index) -> Value:
        return b.scratch("products") + (tile * odd_lines(POINTS * self._sum_bytes) + point * self._sum_bytes)

    def _transform_products(self, b: KernelBuilder, image: Tensor, counts: Sequence[Value], vectors: int) -> None:
        type, size = floats.sum_type(b, INT32), b.target.vector_bytes
        for tile, corner in _tiles(b, image, counts):
            with b.loop(vectors * size, size) as channels:
                start = self._products(b, tile, 0) + channels
                points = [b.load(type, start + point * self._sum_bytes) for point in range(POINTS)]
                rows = [points[first : first + COLUMNS] for first in range(0, POINTS, COLUMNS)]
                for pixel, value in enumerate(transforms.outputs(rows)):
                    b.store(value, corner.moved([0, 0, *divmod(pixel, WIDTH)]).start + channels)

    # Planning

    @property
    def variant(self) -> str:
        return f"F{HEIGHT}x{WIDTH} {self.blocking.name}"

    def _grid(self, problem: ConvProblem, threads: int) -> Grid:
        """Whole tiles. A box should stay in the cache, but the smaller it is, the more often the weights are read."""
        outputs, rows = output_sizes(problem), self.blocking.rows
        counts = [ceil_div(size, side) for size, side in zip(outputs, _TILE)]
        fitting = self.layer.target.cache_bytes // 2 // (POINTS * (self._row_bytes + self._sum_bytes))
        share = ceil_div(math.prod(counts), ceil_div(3 * threads, self.blocking.blocks) if threads > 1 else 1)
        most = min(max(fitting, 5 * rows), max(share, 2 * rows), MOST_PIXELS // math.prod(_TILE))
        box = Grid.cut(counts, lambda box: math.prod(box) <= most).box
        return Grid(outputs, tuple(count * side for count, side in zip(box, _TILE)))

    def work(self, problem: ConvProblem, threads: int) -> Work:
        assert self.staging
        grid, blocking = self._grid(problem, threads), self.blocking
        tiles = grid.pixels // math.prod(_TILE) + blocking.rows
        sizes = {"point_bytes": odd_lines(tiles * self._row_bytes), "sums_bytes": grid.pixels * self._sum_bytes}
        scratch = destination_scratch(self.layer, grid.pixels, blocking.width) | {
            "staged": self.staging.nbytes(grid.box) + self._row_bytes,  # which the last cell's loads reach into
            "inputs": POINTS * sizes["point_bytes"],
            "products": tiles * odd_lines(POINTS * self._sum_bytes),
            "sums": 2 * sizes["sums_bytes"],
        }
        return Work(self, grid.boxes * blocking.blocks, grid.arguments() | sizes, scratch)

    def cycles(self, problem: ConvProblem) -> float:
        assert self.staging
        grid, blocking = self._grid(problem, 1), self.blocking
        tiles = grid.pixels // math.prod(_TILE)
        multiplying = max(self.multiplying_cycles(tiles), costs.streaming(self.layer, self.weight_bytes))
        vectors = self._row_bytes // self.layer.target.vector_bytes + 2 * blocking.blocks * blocking.vectors
        return grid.boxes * (multiplying + 2 * POINTS * tiles * vectors + costs.staging(self.staging, grid.box))


@dataclass(frozen=True, kw_only=True)
class Winograd(kernel.IntegerTiled, _Sums):
    @property
    def weights(self) -> IntegerWeights:
        return _Weights(*super().weights)


def _tile_counts(b: KernelBuilder, box: Box) -> list[Value]:
    return [tile_count(b.index(size), side) for size, side in zip(box.size, _TILE)]


def _tiles(b: KernelBuilder, image: Tensor, counts: Sequence[Value]) -> Iterator[tuple[Value, Tensor]]:
    """The number of each, and the image from its first pixel on."""
    number = b.variable(0)
    for place in b.nest(counts):
        yield number.get(), image.moved([index * side for index, side in zip(place, _TILE)])
        number.set(number.get() + 1)


def why_not(problem: QuantizedProblem, settings: Settings) -> str | None:
    depth, *plane = problem.volume
    if problem.accumulate == "int16":
        return 'needs accumulate="int32"'
    if depth.window > 1 or any((axis.window, axis.stride, axis.dilation) != (3, 1, 1) for axis in plane):
        given = (f"a {name} of {tuple(getattr(axis, name) for axis in problem.axes)}" for name in _GEOMETRY)
        return f"needs a 3x3 window with a stride and a dilation of 1, got {', '.join(given)}"
    if problem.groups > 1:
        return f"needs one group, got {problem.groups}"
    if problem.group_inputs > transforms.MOST_INPUTS:
        return f"is exact for up to {transforms.MOST_INPUTS} input channels, got {problem.group_inputs}"
    if Layer.of(problem).target.byte_dot:
        return "multiplies 16-bit integers, and this processor has a dot product of bytes"
    return None


def kernels(problem: QuantizedProblem, kind: type[Winograd] = Winograd) -> list[kernel.IntegerTiled]:
    layer = Layer.of(problem)
    vectors = min(ceil_div(layer.group_outputs, layer.lanes), layer.target.registers // 8)
    shape = layer.lanes, 1, layer.group_inputs, layer.group_outputs
    blocking = Blocking(BroadcastTile(INT16), vectors, most_rows(layer.target, vectors), *shape)
    return [kind(layer, blocking, (True, False, False), result=kernel.result_of(problem), outlier_bits=None)]


def candidates(problem: QuantizedProblem, settings: Settings) -> list[Candidate]:
    return kernel.candidates(problem, settings, kernels(problem))
