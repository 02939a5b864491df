"""The weights' gradient by Winograd's F(3x3, 4x4) or F(3x3, 2x2): 36 products for a tile of 16 pixels instead of 144.

A task is one part of the weights for one split of the tiles. A batch of tiles of x and of dy is transformed; at each
point their products are added to the part's sums; and only those sums are transformed back, at the end. The
multipliers bound the speed, or in small images the transform back and the writing of the result.
"""

import functools
import math
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import winograd_transforms as transforms
from dnnkit.ops.conv.cpu.layer import Layer, output_sizes
from dnnkit.ops.conv.cpu.weights.binding import offers, summed
from dnnkit.ops.conv.cpu.weights.fetching import Fetcher
from dnnkit.ops.conv.cpu.weights.parts import Part, Place, Row
from dnnkit.ops.conv.cpu.weights.products import Operands, Products
from dnnkit.ops.conv.cpu.weights.splits import splits_of, stretches, with_tasks_for
from dnnkit.ops.conv.cpu.winograd_tiles import Points, Tiles, why_not_tiles
from dnnkit.ops.conv.gradient_problems import WeightGradientProblem
from dnnkit.ops.conv.problem import ConvProblem


class Winograd(NamedTuple):
    """Transformed tiles are [point][tile][tap in depth][channel], and the sums have the point outermost."""

    part: Part
    tile: transforms.Tile

    @property
    def layer(self) -> Layer:
        return self.part.layer

    @property
    def products(self) -> Products:
        return Products(self.part, self.layer.window[0] * self.part.vectors)

    @property
    def sums_stride(self) -> int:
        """From point to point."""
        return odd_lines(self.products.nbytes)

    @property
    def x_tiles(self) -> Tiles:
        return Tiles(self.layer, self.tile)

    @property
    def dy_tiles(self) -> Tiles:
        return Tiles(self.layer.over_outputs(), self.tile, transforms.gradients)

    def _plane_bytes(self, group_channels: int) -> int:
        return round_up(self.part.groups * group_channels, self.layer.lanes) * self.layer.dtype.accumulator.size

    @property
    def tile_strides(self) -> dict[str, int]:
        inputs = self.layer.window[0] * self._plane_bytes(self.part.inputs)
        return {"inputs": odd_lines(inputs), "gradients": odd_lines(self._plane_bytes(self.part.outputs))}

    def _points(self, b: KernelBuilder, name: str) -> Points:
        point_stride = b.argument(f"{name}.point")
        return Points(b.scratch(name), self.tile_strides[name], point_stride, self._plane_bytes(self.part.inputs))

    def generate(self) -> Module:
        b, part = KernelBuilder(Module(self.layer.target)), self.part
        fill_zeros(b, b.scratch("zeros"), self.layer.dtype, part.groups * max(part.inputs, part.outputs))
        with b.tasks() as task:
            split, place = task // part.parts, part.place(task % part.parts)
            for stretch in stretches(b, split, b.index(0), b.argument("batches")):
                with b.loop(stretch.boxes) as index:
                    self._add_batch(b, place, stretch.first + index, index > 0)
                part.write(b, place, split, stretch.adds, functools.partial(self._row, b))
        return b.module

    def _add_batch(self, b: KernelBuilder, place: Place, batch: Value, any_earlier: Value) -> None:
        part, x, dy = self.part, self._points(b, "inputs"), self._points(b, "gradients")
        first, end, following = ((batch + n) * b.argument("tiles") // b.argument("batches") for n in range(3))
        with b.when_changed(batch * part.slabs + place.slab):
            for run in self.x_tiles.runs(b, first, end):
                for channel, count in part.input_channels(b, place.slab):
                    self.x_tiles.transform_inputs(b, run, channel, count, x)
        for run in self.dy_tiles.runs(b, first, end):
            for channel, count in part.output_channels(b, place):
                self.dy_tiles.transform_inputs(b, run, channel, count, dy)

        boxes = (run.box for run in self.x_tiles.runs(b, end, b.at_most(following, b.argument("tiles"))))
        turns = self.tile.points * self.products.tiles
        ahead = Fetcher(b, part, place, boxes, (end - first) * turns, turns / math.prod(self.tile))
        with b.loop(self.tile.points) as point:
            start, vector_bytes = x.start + point * x.point_stride, self.layer.target.vector_bytes
            operands = Operands(
                end - first,
                dy.start + point * dy.point_stride,
                self.tile_strides["gradients"],
                lambda column: start + (column // part.vectors * x.depth_stride + column % part.vectors * vector_bytes),
                lambda tile: tile * x.tile_stride,
            )
            self.products.emit(b, operands, b.scratch("sums") + point * self.sums_stride, any_earlier, ahead.fetch)

    def _row(self, b: KernelBuilder, bundle: Value, output: Value) -> Row:
        """Transformed back into scratch."""
        layer, vectors, size = self.layer, self.part.vectors, self.layer.target.vector_bytes
        sums, type = self.products.row(b.scratch("sums"), bundle, output), floats.sum_type(b, layer.dtype)
        row, (height, width) = Row(b.scratch("row"), 3 * vectors * size, vectors * size), self.tile.cells
        for depth, vector in b.nest([layer.window[0], vectors]):
            source = sums + (depth * vectors + vector) * size
            target = row.start + (depth * (layer.window[1] * row.line_stride) + vector * size)
            points = [[source + (y * width + x) * self.sums_stride for x in range(width)] for y in range(height)]
            for y, x, value in transforms.window(
                b, self.tile.side, [[b.load(type, p) for p in line] for line in points]
            ):
                b.store(value, target + (y * row.line_stride + x * row.column_stride))
        return row

    # Planning

    @property
    def variant(self) -> str:
        return f"F{self.tile.side} {self.part.name}"

    def _batches(self, problem: ConvProblem) -> int:
        held = self.tile.points * sum(self.tile_strides.values())
        most = min(max(self.layer.target.cache_bytes // 2 // held, 32), 96)
        return ceil_div(self.tile.tiles_in(output_sizes(problem)), most)

    def splits(self, problem: ConvProblem) -> int:
        return splits_of(self.part, self._batches(problem), self.tile.tiles_in(output_sizes(problem)) // 256)

    def work(self, problem: ConvProblem, splits: int, threads: int) -> Work:
        kernel = self._replace(part=with_tasks_for(threads, splits, self.part))
        return kernel.work_on(problem, self._batches(problem), splits)

    def work_on(self, problem: ConvProblem, batches: int, splits: int) -> Work:
        part, tiles = self.part, self.tile.tiles_in(output_sizes(problem))
        batch, inputs, outputs = ceil_div(tiles, batches), part.groups * part.inputs, part.groups * part.outputs
        run, beyond = self.x_tiles.longest_run(problem, batch), self.layer.target.vector_bytes * (1 + part.bundles)
        points = {name: odd_lines(batch * stride) for name, stride in self.tile_strides.items()}
        scratch = {name: self.tile.points * stride + beyond for name, stride in points.items()} | {
            "zeros": max(inputs, outputs) * self.layer.dtype.size,
            "staged": max(self.x_tiles.staged_bytes(run, inputs), self.dy_tiles.staged_bytes(run, outputs)),
            "sums": self.tile.points * self.sums_stride,
            "row": part.line_bytes,
            "line": part.line_bytes,
        }
        arguments = {f"{name}.point": stride for name, stride in points.items()} | {"tiles": tiles, "batches": batches}
        return Work(self, splits * part.parts, arguments, scratch)

    def cycles(self, problem: ConvProblem, splits: int) -> float:
        products, tiles = self.products, self.tile.tiles_in(output_sizes(problem))
        transforming = sum(self.tile_strides.values()) / self.layer.target.vector_bytes * 6
        keeping = products.nbytes / 64 * (2 * self._batches(problem) + 3 * splits)
        return self.part.parts * self.tile.points * (tiles * (products.cycles + transforming) + keeping)


def why_not(problem: WeightGradientProblem, settings: Settings) -> str | None:
    return why_not_tiles(problem.forward)


def candidates(problem: WeightGradientProblem, settings: Settings) -> list[Candidate]:
    forward = summed(problem)
    layer, kernels = Layer.of(forward), []
    for side in (2, 4):
        tile = transforms.Tile.of(side, layer.window)
        sums = layer.target.cache_bytes * 5 // 8 // layer.dtype.accumulator.size
        kernels.append(Winograd(Part.largest(forward, sums, tile.points), tile))
    return offers(problem, settings, kernels)
