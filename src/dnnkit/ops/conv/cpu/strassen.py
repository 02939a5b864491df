"""One level of Strassen's algorithm for a window of one cell: seven products of half the size instead of eight.

The halves are two neighbouring pixels of an image, the first and the last input channels, and two neighbouring runs of
output channels. A task is a batch of pairs of pixels by a block of outputs. The batch's seven sums of inputs are made
once and stay in the core's own cache, and the products are combined into the epilogue. The multipliers bound the speed.
"""

import math
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.gemm_tile import (
    BroadcastTile,
    Lookahead,
    Stream,
    keep_sums,
    most_rows,
    row_tiles,
    tile_count,
    tile_cycles,
)
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.values import I64, Value
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.algorithms import LEAST_FOR_STRASSEN
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.boxes import Box, unravel
from dnnkit.ops.conv.cpu.combinations import combine
from dnnkit.ops.conv.cpu.destination import Destination, Place, staged_arrays
from dnnkit.ops.conv.cpu.layer import ARRAYS, AXES, Layer, output_sizes
from dnnkit.ops.conv.cpu.lookahead import image_stream, lookahead, lookahead_arguments
from dnnkit.ops.conv.cpu.mirrored import why_not_strided
from dnnkit.ops.conv.cpu.strassen_weights import PRODUCTS, StrassenWeights
from dnnkit.ops.conv.cpu.weight_reader import WeightReader
from dnnkit.ops.conv.problem import ConvProblem

# Each product's share of the quarters of x, and each quarter of the result's share of the products. Quarters are by
# pixel, and then by channel.
_OF_INPUTS = ((1, 0, 0, 1), (0, 0, 1, 1), (1, 0, 0, 0), (0, 0, 0, 1), (1, 1, 0, 0), (-1, 0, 1, 0), (0, 1, 0, -1))
_OF_PRODUCTS = ((1, 0, 0, 1, -1, 0, 1), (0, 0, 1, 0, 1, 0, 0), (0, 1, 0, 1, 0, 0, 0), (1, -1, 1, 0, 0, 1, 0))

_LONGEST_SUM = 256  # in registers, so that its weights stay in the first-level cache
_PLACE_BYTES = 16  # a pixel's offsets into out and the residual


class Strassen(NamedTuple):
    """Scratch has the sums of inputs as [pair][product][channel], the products likewise, and each pixel's place."""

    layer: Layer
    blocking: Blocking  # of one product
    weights: StrassenWeights

    @property
    def _half_bytes(self) -> int:
        return self.weights.half * self.layer.dtype.accumulator.size

    @property
    def _input_stride(self) -> int:
        return odd_lines(PRODUCTS * self._half_bytes)

    @property
    def _product_stride(self) -> int:
        return PRODUCTS * self.blocking.input_bytes

    @property
    def _segment(self) -> int:
        return round_up(even_share(self.weights.half, _LONGEST_SUM), self.blocking.turn_inputs)

    def generate(self) -> Module:
        b, layer, blocks = KernelBuilder(Module(self.layer.target)), self.layer, self.weights.blocks
        with b.tasks() as task:
            batch, block = task // blocks, task % blocks
            first, end = (self._first_pair(b, each) for each in (batch, batch + 1))
            width = 2 * self.blocking.width
            destination = Destination.of(b, layer, Box((0,) * 4, (1,) * 4), block * width, width)
            with b.when_changed("inputs", batch), b.loop(end - first) as pair:
                self._add_inputs(b, destination, first + pair, pair)
            self._multiply(b, destination, block, end - first, self._lookahead(b, block, end, end - first))
            with b.loop(end - first) as pair:
                self._write(b, destination, pair)
        return b.module

    def _first_pair(self, b: KernelBuilder, batch: Value) -> Value:
        return batch * b.argument("pairs") // b.argument("batches")

    def _pixel(self, b: KernelBuilder, pair: Value, second: int) -> tuple[list[Value], Value]:
        """Its place in the output, and the address of its inputs. An image's odd last pixel is paired with itself."""
        sizes = [b.argument(f"outputs.{name}") for name in AXES]
        pixels = math.prod(sizes, start=b.index(1))
        image, within = unravel(pair, [0, tile_count(pixels, 2)])
        place = unravel(b.at_most(2 * within + second, pixels - 1), sizes)
        cells = [self.layer.cell(b, axis, output) for axis, output in enumerate(place)]
        return [image, *place], self.layer.tensor(b, "x").moved([image, *cells]).start

    def _add_inputs(self, b: KernelBuilder, destination: Destination, pair: Value, slot: Value) -> None:
        layer, half, sources = self.layer, self.weights.half, []
        type, wide = floats.sum_type(b, layer.dtype), layer.dtype.accumulator.size
        for second in range(2):
            pixel, source = self._pixel(b, pair, second)
            sources.append(source)
            for field, offset in enumerate(destination.place(pixel)):
                b.store(b.index(offset), b.scratch("places") + ((2 * slot + second) * _PLACE_BYTES + 8 * field))
        scales, target = b.array(ARRAYS.index("w")), b.scratch("inputs") + slot * self._input_stride
        with b.loop(half, layer.lanes) as channel:
            halves = [(channel + start, b.load(type, scales + (channel + start) * wide)) for start in (0, half)]
            quarters = [
                floats.load(b, layer.dtype, source + at * layer.dtype.size) * scale
                for source in sources
                for at, scale in halves
            ]
            for product, value in enumerate(combine(b, _OF_INPUTS, quarters)):
                b.store(value, target + (channel * wide + product * self._half_bytes))

    def _places(self, b: KernelBuilder, pair: Value) -> list[Place]:
        entries = (b.scratch("places") + (2 * pair + second) * _PLACE_BYTES for second in range(2))
        return [Place(b.load(I64, entry), b.load(I64, entry + 8)) for entry in entries]

    def _panels(self, b: KernelBuilder, block: Value) -> Value:
        return b.array(ARRAYS.index("w")) + (self.weights.scales_bytes + block * self.weights.block_bytes)

    def _lookahead(self, b: KernelBuilder, block: Value, end: Value, pairs: Value) -> Lookahead:
        """The weights a little further on, or this block's share of the next batch's inputs."""
        blocking, weights, following = self.blocking, self.weights, self._pixel(b, end, 0)[1]
        ahead = Stream(self._panels(b, block) + self._segment * blocking.input_bytes, weights.block_bytes)
        first, second = (image_stream(b, "x", following, 2 * pairs, 2 * block + n, 2 * weights.blocks) for n in (0, 1))
        turns = tile_count(pairs, blocking.rows) * (PRODUCTS * weights.half // blocking.turn_inputs)
        return lookahead(b, ahead, (first, second), turns)

    def _multiply(
        self, b: KernelBuilder, destination: Destination, block: Value, pairs: Value, ahead: Lookahead
    ) -> None:
        blocking, tile, half, size = self.blocking, self.blocking.tile, self.weights.half, b.target.vector_bytes
        nothing = [b.constant(floats.sum_type(b, self.layer.dtype), -0.0)] * blocking.vectors
        with b.loop(PRODUCTS) as product, b.loop(half, self._segment) as start:
            inputs = b.scratch("inputs") + (product * half + start) * tile.operand.size
            panel = self._panels(b, block) + (product * half + start) * blocking.input_bytes
            for first, rows in row_tiles(b, pairs, blocking.rows):
                # The epilogue's lines are asked for a pair at a time. A tile past the batch repeats its last pair.
                with b.when(start.equals(0)), b.loop(b.at_least(rows - product, 0), PRODUCTS) as row:
                    places = self._places(b, b.at_most(first + product + row, pairs - 1))
                    destination.prefetch(b, places, 2 * blocking.width)
                sources = [inputs + b.at_most(first + row, pairs - 1) * self._input_stride for row in range(rows)]
                sums = [tile.start(b, nothing) for _ in range(rows)]
                with b.loop(b.at_most(half - start, self._segment), blocking.turn_inputs) as input:
                    offset = input * tile.operand.size
                    blocking.turn(b, sums, [each + offset for each in sources], panel + input * blocking.input_bytes)
                    ahead.fetch()
                corner = b.scratch("products") + (first * self._product_stride + product * blocking.input_bytes)
                slots = [
                    corner + (r * self._product_stride + v * size) for r in range(rows) for v in range(blocking.vectors)
                ]
                keep_sums(b, [total for row in sums for total in tile.finish(b, row)], slots, start > 0)

    def _write(self, b: KernelBuilder, destination: Destination, pair: Value) -> None:
        layer, blocking, places = self.layer, self.blocking, self._places(b, pair)
        type, start = floats.sum_type(b, layer.dtype), b.scratch("products") + pair * self._product_stride
        with b.loop(blocking.width, layer.lanes) as channel:
            first = start + channel * layer.dtype.accumulator.size
            products = [b.load(type, first + product * blocking.input_bytes) for product in range(PRODUCTS)]
            halves = [
                (at, layer.load_bias(b, destination.first_channel + at, layer.lanes))
                for at in (channel, channel + blocking.width)
            ]
            quarters = zip(combine(b, _OF_PRODUCTS, products), ((place, *half) for place in places for half in halves))
            destination.write(
                b, [destination.cell(total + bias, place, at, layer.lanes) for total, (place, at, bias) in quarters]
            )

    # Planning

    @property
    def variant(self) -> str:
        return f"strassen {self.blocking.name}"

    def packing(self, w: ArraySpec) -> StrassenWeights:
        return self.weights

    def _batches(self, pairs: int, threads: int) -> int:
        """A batch should stay in the cache, but the smaller it is, the more often the weights are read."""
        rows, cache = self.blocking.rows, self.layer.target.cache_bytes
        most = rows * (
            6 if self.weights.nbytes > 4 * cache else min(max(cache // 2 // self._input_stride // rows, 3), 6)
        )
        batches = max(ceil_div(pairs, most), ceil_div(threads, self.weights.blocks))
        if pairs // round_up(batches, threads) >= 2 * rows:  # then no two threads add the same inputs
            batches = round_up(batches, threads)
        return max(min(batches, pairs), 1)

    def work(self, problem: ConvProblem, threads: int) -> Work:
        pairs = _pairs(problem)
        batches = self._batches(pairs, threads)
        batch = ceil_div(pairs, batches)
        scratch = {
            "inputs": batch * self._input_stride,
            "products": (batch + self.blocking.rows) * self._product_stride,
            "places": 2 * batch * _PLACE_BYTES,
        }
        arguments = {"pairs": pairs, "batches": batches} | lookahead_arguments(
            problem, self.layer, self.weights.nbytes, 2 * batch
        )
        return Work(self, batches * self.weights.blocks * (pairs > 0), arguments, scratch)

    def cycles(self, problem: ConvProblem) -> float:
        blocking, weights, batches = self.blocking, self.weights, self._batches(_pairs(problem), 1)
        batch = ceil_div(_pairs(problem), batches)
        multiplying = weights.half * tile_cycles(blocking.tile, batch, blocking.rows, blocking.vectors)
        keeping = batch * blocking.vectors * (ceil_div(weights.half, self._segment) + 2)
        adding = batch * self._input_stride / 12
        products = max(weights.blocks * PRODUCTS * (multiplying + keeping), costs.streaming(self.layer, weights.nbytes))
        footprint = costs.footprint(problem, self.layer, weights.nbytes)
        return (products + adding) * _pairs(problem) / max(batch, 1) + footprint + costs.waiting_for_images(problem)


def _pairs(problem: ConvProblem) -> int:
    return problem.batch * ceil_div(math.prod(output_sizes(problem)[1:]), 2)


def why_not(problem: ConvProblem, settings: Settings) -> str | None:
    layer = Layer.of(problem)
    inputs, outputs, lanes = layer.group_inputs, layer.group_outputs, layer.lanes
    if min(inputs, outputs) < LEAST_FOR_STRASSEN or layer.groups > 1:
        wanted = f"one group of at least {LEAST_FOR_STRASSEN} channels on each side"
        got = f"{problem.w.shape[2:]} and {layer.groups} of {inputs} to {outputs}"
    elif inputs % (2 * lanes) or outputs % (4 * lanes):
        wanted, got = (
            f"a multiple of {2 * lanes} channels to read and of {4 * lanes} to write",
            f"{inputs} and {outputs}",
        )
    elif layer.padding_mode:
        wanted, got = "no padding", str(tuple((axis.before, axis.after) for axis in problem.axes))
    elif planar := ["x"] * (not layer.x.interleaved) + staged_arrays(layer):
        wanted, got = "channels-last arrays", f"another layout for {planar[0]}"
    else:
        return why_not_strided(problem)
    return f"needs a window of 3 taps or more, or with one cell {wanted}, got {got}"


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer, kernels = Layer.of(problem), []
    for vectors in (2, 3, 4) if layer.target.registers > 16 else (2,):
        if layer.group_outputs % (2 * vectors * layer.lanes) == 0:
            tile, halves = BroadcastTile(layer.dtype.accumulator), (layer.group_inputs // 2, layer.group_outputs // 2)
            blocking = Blocking(tile, vectors, most_rows(layer.target, vectors), layer.lanes, 1, *halves)
            weights = StrassenWeights(layer.target, WeightReader.of(problem.w, layer), layer.group_inputs, vectors)
            kernels.append(Strassen(layer, blocking, weights))
    return offers(problem, settings, kernels)
