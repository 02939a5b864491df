"""The weights' gradient by Winograd's algorithm: for a 3x3 window, 36 products for a tile of 16 pixels instead of 144.

A task is one part of the weights for one split of the tiles. A batch of tiles of x and of dy is transformed; for each
term their products are added to the part's sums; and only those sums are transformed back, at the end. The
multipliers bound the speed, or in small images the transform back and the writing of the result.
"""

import functools
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.combinations import combine
from dnnkit.ops.conv.cpu.layer import Layer, output_sizes
from dnnkit.ops.conv.cpu.weights.binding import offers, summed
from dnnkit.ops.conv.cpu.weights.fetching import Fetcher
from dnnkit.ops.conv.cpu.weights.parts import Part, Place, Row
from dnnkit.ops.conv.cpu.weights.products import Operands, Products
from dnnkit.ops.conv.cpu.weights.splits import splits_of, stretches, with_tasks_for
from dnnkit.ops.conv.cpu.winograd_choices import tiles_to_offer, why_not_tiles
from dnnkit.ops.conv.cpu.winograd_scheme import Tile, transposed
from dnnkit.ops.conv.cpu.winograd_tiles import Terms, Tiles
from dnnkit.ops.conv.gradient_problems import WeightGradientProblem
from dnnkit.ops.conv.problem import ConvProblem

_MOST_GROWTH = 10  # of rounding errors. It is less than in the forward pass, as these sums are longer.
_SUMS_BYTES = 5 << 18  # Each part transforms its own tiles, which costs more than sums that overflow a core's cache.


class Winograd(NamedTuple):
    """Transformed tiles are [term][tile][tap in depth][channel], and the sums have the term outermost."""

    part: Part
    tile: Tile

    @property
    def layer(self) -> Layer:
        return self.part.layer

    @property
    def products(self) -> Products:
        return Products(self.part, self.layer.window[0] * self.part.vectors)

    @property
    def sums_stride(self) -> int:
        """From term to term."""
        return odd_lines(self.products.nbytes)

    @property
    def x_tiles(self) -> Tiles:
        return Tiles(self.layer, self.tile)

    @property
    def dy_tiles(self) -> Tiles:
        return Tiles(self.layer.over_outputs(), self.tile)

    def _plane_bytes(self, group_channels: int) -> int:
        return round_up(self.part.groups * group_channels, self.layer.lanes) * self.layer.dtype.accumulator.size

    @property
    def tile_strides(self) -> dict[str, int]:
        inputs = self.layer.window[0] * self._plane_bytes(self.part.inputs)
        return {"inputs": odd_lines(inputs), "gradients": odd_lines(self._plane_bytes(self.part.outputs))}

    def _terms(self, b: KernelBuilder, name: str) -> Terms:
        term_stride = b.argument(f"{name}.term")
        return Terms(b.scratch(name), self.tile_strides[name], term_stride, self._plane_bytes(self.part.inputs))

    def generate(self) -> Module:
        b, part = KernelBuilder(Module(self.layer.target)), self.part
        self.x_tiles.prepare(b, part.groups * max(part.inputs, part.outputs))
        with b.tasks() as task:
            split, place = task // part.parts, part.place(task % part.parts)
            for stretch in stretches(b, split, b.index(0), b.argument("batches")):
                with b.loop(stretch.boxes) as index:
                    self._add_batch(b, place, stretch.first + index, index > 0)
                part.write(b, place, split, stretch.adds, functools.partial(self._row, b))
        return b.module

    def _add_batch(self, b: KernelBuilder, place: Place, batch: Value, any_earlier: Value) -> None:
        part, x, dy = self.part, self._terms(b, "inputs"), self._terms(b, "gradients")
        first, end, following = ((batch + n) * b.argument("tiles") // b.argument("batches") for n in range(3))
        with b.when_changed("inputs", batch * part.slabs + place.slab):
            for run in self.x_tiles.runs(b, first, end):
                for channel, count in part.input_channels(b, place.slab):
                    self.x_tiles.transform_inputs(b, run, channel, count, x)
        for run in self.dy_tiles.runs(b, first, end):
            for channel, count in part.output_channels(b, place):
                self.dy_tiles.transform_inputs(b, run, channel, count, dy)

        boxes = (run.box for run in self.x_tiles.runs(b, end, b.at_most(following, b.argument("tiles"))))
        turns = self.tile.terms * self.products.tiles / self.products.turn / self.tile.pixels
        ahead = Fetcher(b, part, place, boxes, self.tile.terms * self.products.turns(b, end - first), turns)
        rows, columns = self.tile
        with b.loop(self.tile.terms) as term:
            point = term // columns.terms // rows.phases * columns.points + term % columns.terms // columns.phases
            start, vector_bytes = x.start + term * x.term_stride, self.layer.target.vector_bytes
            operands = Operands(
                lambda columns: end - first,
                dy.start + point * dy.term_stride,
                self.tile_strides["gradients"],
                lambda column: start + (column // part.vectors * x.depth_stride + column % part.vectors * vector_bytes),
                lambda tile: tile * x.tile_stride,
            )
            self.products.emit(b, operands, b.scratch("sums") + term * self.sums_stride, any_earlier, ahead.fetch)

    def _row(self, b: KernelBuilder, bundle: Value, output: Value) -> Row:
        """Transformed back into scratch."""
        layer, vectors, size = self.layer, self.part.vectors, self.layer.target.vector_bytes
        sums, type = self.products.row(b.scratch("sums"), bundle, output), floats.sum_type(b, layer.dtype)
        row = Row(b.scratch("row"), layer.window[2] * vectors * size, vectors * size)
        (down, along), width = (transposed(scheme.of_weights()) for scheme in self.tile), self.tile.columns.terms
        halfway = b.stack(len(down) * width * vectors * size)
        with b.loop(layer.window[0]) as depth:
            with b.loop(width) as x, b.loop(vectors * size, size) as offset:
                source = sums + (depth * (vectors * size) + x * self.sums_stride + offset)
                values = [b.load(type, source + y * width * self.sums_stride) for y in range(self.tile.rows.terms)]
                for y, value in enumerate(combine(b, down, values)):
                    b.store(value, halfway + (x * (vectors * size) + offset) + y * width * vectors * size)
            with b.loop(len(down)) as line, b.loop(vectors * size, size) as offset:
                source = halfway + (line * (width * vectors * size) + offset)
                target = row.start + ((depth * len(down) + line) * row.line_stride + offset)
                values = [b.load(type, source + term * vectors * size) for term in range(width)]
                for tap, value in enumerate(combine(b, along, values)):
                    b.store(value, target + tap * row.column_stride)
        return row

    # Planning

    @property
    def variant(self) -> str:
        return f"{self.tile.name} {self.part.name}"

    def _batches(self, problem: ConvProblem) -> int:
        held = self.tile.terms * self.tile_strides["inputs"] + self.tile.points * self.tile_strides["gradients"]
        most = min(max(self.layer.target.cache_bytes // 2 // held, 48), 96)
        return ceil_div(self.tile.tiles_in(output_sizes(problem)), most)

    def splits(self, problem: ConvProblem) -> int:
        return splits_of(self.part.parts, self._batches(problem), self.tile.tiles_in(output_sizes(problem)) // 256)

    def work(self, problem: ConvProblem, splits: int, threads: int) -> Work:
        kernel = self._replace(part=with_tasks_for(threads, splits, self.part))
        return kernel.work_on(problem, self._batches(problem), splits)

    def work_on(self, problem: ConvProblem, batches: int, splits: int) -> Work:
        part, tiles = self.part, self.tile.tiles_in(output_sizes(problem))
        batch, inputs, outputs = ceil_div(tiles, batches), part.groups * part.inputs, part.groups * part.outputs
        run, beyond = self.x_tiles.longest_run(problem, batch), self.layer.target.vector_bytes * (1 + part.bundles)
        terms = {name: odd_lines(batch * stride) for name, stride in self.tile_strides.items()}
        of_x, of_dy = self.x_tiles.scratch(run, inputs), self.dy_tiles.scratch(run, outputs)
        scratch = {name: max(size, of_dy[name]) for name, size in of_x.items()} | {
            "inputs": self.tile.terms * terms["inputs"] + beyond,
            "gradients": self.tile.points * terms["gradients"] + beyond,
            "sums": self.tile.terms * self.sums_stride,
            "row": part.line_bytes,
            "line": part.line_bytes,
        }
        arguments = {f"{name}.term": stride for name, stride in terms.items()} | {"tiles": tiles, "batches": batches}
        return Work(self, splits * part.parts, arguments, scratch)

    def cycles(self, problem: ConvProblem, splits: int) -> float:
        products, tiles = self.products, self.tile.tiles_in(output_sizes(problem))
        part, tile = self.part, self.tile
        transforming = self.x_tiles.cycles(part.groups * part.inputs) / tile.terms
        transforming += self.dy_tiles.cycles(part.groups * part.outputs) * tile.points / tile.terms**2
        keeping = products.nbytes / 64 * (2 * self._batches(problem) + 3 * splits)
        working = part.parts * tile.terms * (tiles * (products.cycles + 1.2 * transforming) + keeping)
        # Whole pixels stream from memory, and for planes `direct` waits as long.
        slices_pixels = self.layer.x.interleaved and part.parts > 1
        return working + slices_pixels * costs.waiting_for_images(problem)


def why_not(problem: WeightGradientProblem, settings: Settings) -> str | None:
    return why_not_tiles(problem.forward)


def candidates(problem: WeightGradientProblem, settings: Settings) -> list[Candidate]:
    forward = summed(problem)
    layer = Layer.of(forward)
    sums = _SUMS_BYTES // layer.dtype.accumulator.size

    def kernel(tile: Tile) -> Winograd:
        return Winograd(Part.largest(forward, sums, tile.terms), tile)

    tiles = tiles_to_offer(forward, layer, _MOST_GROWTH, lambda tile: kernel(tile).cycles(forward, 1))
    return offers(problem, settings, map(kernel, tiles))
