"""A window of one cell over planar images, as a matrix product whose lanes run along the pixels.

Weights are broadcast against vectors of pixels, so neither they nor the images are transposed, and nothing is packed.
A task is a stretch of one image by a block of output channels. The pixels of a register tile are copied during
their first use and its results written at once, while those of the next tile are fetched. So the multipliers bound the
speed, or for a layer of few channels the memory.

A square image with an odd side has one pixel past its last vector, which at 7x7 would waste an eighth of the work.
For that lone pixel the lanes run along the inputs instead.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, keep_sums, most_rows, row_tiles, tile_count, whole_sums
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.lanes import folded
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.backends.cpu.runs import Run, Span, partial_span, spans
from dnnkit.backends.cpu.values import BOOL, I64, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec, dense_strides
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.boxes import unravel
from dnnkit.ops.conv.cpu.layer import ARRAYS, AXES, Layer, output_sizes
from dnnkit.ops.conv.cpu.weight_reader import first_weight
from dnnkit.ops.conv.problem import ConvProblem

_MOST_VECTORS = 30  # of pixels in a stretch
_MOST_OUTPUTS = 64  # in a block
_CYCLES_A_VECTOR = 5  # of an image, in such runs as a register tile takes


class Stretch(NamedTuple):
    image: Value
    first: Value
    pixels: Value  # without a lone one
    has_lone: Value
    is_new: Value  # whether its pixels have yet to be copied
    offsets: Value  # where x is not in order, a table with that of each pixel


class TilePixels(NamedTuple):
    """Those of a register tile."""

    plane: Run  # of the segment's first input
    copy: Value
    wait_for_a_tile: Value  # whether the first tile to use them is to copy them


class Planar(NamedTuple):
    """Scratch has the pixels as [vector][input][lane], the weights in w's own order, and sums as [output][pixel]."""

    layer: Layer
    x_in_order: bool  # whether the cells that are read follow each other
    inputs_last: bool  # whether an output's weights lie side by side, or else an input's

    @property
    def vectors(self) -> int:
        """Of a register tile. Fewer leave room for more rows, which may divide a few outputs better."""
        target, outputs = self.layer.target, self.layer.group_outputs
        tall, wide = (round_up(outputs, most_rows(target, vectors)) for vectors in (3, 4))
        return 4 if target.registers > 16 and wide < 1.1 * tall else 3

    @property
    def rows(self) -> int:
        return most_rows(self.layer.target, self.vectors)

    @property
    def block(self) -> int:
        return round_up(even_share(self.layer.group_outputs, _MOST_OUTPUTS), self.rows)

    @property
    def blocks(self) -> int:
        return ceil_div(self.layer.group_outputs, self.block)

    @property
    def turn(self) -> int:
        """The inputs in one turn of the innermost loop."""
        return math.gcd(self.layer.group_inputs, 4)

    @property
    def segment(self) -> int:
        """So many inputs of a register tile's pixels stay in the first-level cache."""
        return round_up(even_share(self.layer.group_inputs, 4096 // self.layer.target.vector_bytes), self.turn)

    @property
    def _size(self) -> int:
        return self.layer.dtype.accumulator.size

    @property
    def _vector_stride(self) -> int:
        return odd_lines(self.layer.group_inputs * self.layer.target.vector_bytes)

    @property
    def _piece(self) -> tuple[int, int]:
        """The runs of weights in a piece, and the bytes from one to the next."""
        runs, length = (self.block, self.segment) if self.inputs_last else (self.segment, self.block)
        return runs, odd_lines(length * self._size)

    @property
    def _sums_stride(self) -> int:
        return odd_lines((_MOST_VECTORS + self.vectors) * self.layer.target.vector_bytes)

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        # Register tiles reach past the last output and pixel. Leftovers there could be subnormal, and so slow.
        fill_zeros(b, b.scratch("weights"), layer.dtype.accumulator, math.prod(self._piece) // self._size)
        with b.tasks() as task:
            stretch, block = self._stretch(b, task // self.blocks), task % self.blocks
            with b.loop(layer.group_inputs, self.segment) as start:
                self._copy_weights(b, block, start)
                self._multiply(b, stretch, block, start)
                with b.when(stretch.has_lone):
                    self._multiply_lone(b, block, start)
            with b.when(stretch.has_lone):
                self._write_lone(b, stretch, block)
        return b.module

    def _stretch(self, b: KernelBuilder, number: Value) -> Stretch:
        layer, (image, index) = self.layer, unravel(number, [0, b.argument("stretches")])
        first = index * b.argument("stretch")
        pixels = b.at_most(b.argument("pixels") - first, b.argument("stretch"))
        has_lone = (pixels % layer.lanes).equals(1) & self.inputs_last
        x, offsets = layer.tensor(b, "x").moved([image]), b.stack(8 * (_MOST_VECTORS + self.vectors) * layer.lanes)

        def offset_of(pixel: Value) -> Value:
            place = unravel(first + b.at_most(pixel, pixels - 1), [b.argument(f"outputs.{name}") for name in AXES])
            return b.index(x.offset([0, *(layer.cell(b, axis, output) for axis, output in enumerate(place))]))

        is_new = b.variable(b.constant(BOOL, False))
        with b.when_changed("stretch", number):
            is_new.set(b.constant(BOOL, True))
            if not self.x_in_order:
                with b.loop(pixels + self.vectors * layer.lanes) as pixel:
                    b.store(offset_of(pixel), offsets + 8 * pixel)
            with b.when(has_lone):
                lone = Run(x.start + offset_of(pixels), layer.dtype, x.channel_stride)
                for span in spans(b, b.index(layer.group_inputs), layer.lanes):
                    b.store(lone.load(b, span), b.scratch("lone") + span.first * self._size)
        return Stretch(image, first, pixels - b.select(has_lone, 1, 0), has_lone, is_new.get(), offsets)

    def _plane(self, b: KernelBuilder, name: str, stretch: Stretch, channel: Value, pixel: Value) -> Run:
        tensor = self.layer.tensor(b, name).moved([stretch.image], channel)
        return Run(tensor.start + (stretch.first + pixel) * tensor.dtype.size, tensor.dtype, tensor.dtype.size)

    def _copy_pixels(
        self, b: KernelBuilder, stretch: Stretch, pixel: Value, count: int, start: Value, inputs: Value, to: Value
    ) -> None:
        """Those of a register tile of `count` vectors, for a segment of the inputs, where it cannot do so itself."""
        layer, lanes, size = self.layer, self.layer.lanes, self.layer.target.vector_bytes
        left, type = stretch.pixels - pixel, floats.stored_type(layer.dtype)
        with b.loop(inputs) as input:
            plane = self._plane(b, "x", stretch, start + input, pixel)
            for vector in range(count):
                if self.x_in_order:
                    values = plane.load(b, partial_span(b, b.index(vector * lanes), lanes, left - vector * lanes))
                else:
                    x = layer.tensor(b, "x").moved([stretch.image], start + input).start
                    entries = stretch.offsets + 8 * (pixel + vector * lanes)
                    cells = [b.load(type, x + b.load(I64, entries + 8 * lane)) for lane in range(lanes)]
                    values = floats.widen(b, layer.dtype, b.vector(cells))
                b.store(values, to + (input * size + vector * self._vector_stride))

    def _sizes(self, b: KernelBuilder, block: Value, start: Value) -> tuple[Value, Value]:
        """The outputs and the inputs of a piece of weights."""
        outputs = b.at_most(self.layer.group_outputs - block * self.block, self.block)
        return outputs, b.at_most(self.layer.group_inputs - start, self.segment)

    def _weights(self, b: KernelBuilder, block: Value, start: Value) -> tuple[Value, Value]:
        """Where a piece starts in w, and the stride of its runs."""
        first = first_weight(b, b.array(ARRAYS.index("w")), self.layer.group_outputs, block * self.block)
        return first + start * b.argument("w.channel"), b.argument("w.image" if self.inputs_last else "w.channel")

    def _copy_weights(self, b: KernelBuilder, block: Value, start: Value) -> None:
        dtype, (first, stride), target = self.layer.dtype, self._weights(b, block, start), b.scratch("weights")
        runs, length = self._sizes(b, block, start)[:: 1 if self.inputs_last else -1]
        with b.loop(runs) as run:
            source, line = Run(first + run * stride, dtype, dtype.size), target + run * self._piece[1]
            for span in spans(b, length, self.layer.lanes):
                b.store(source.load(b, span), line + span.first * self._size)

    def _multiply(self, b: KernelBuilder, stretch: Stretch, block: Value, start: Value) -> None:
        layer, size, (runs, pitch) = self.layer, self.layer.target.vector_bytes, self._piece
        (outputs, inputs), vectors = self._sizes(b, block, start), tile_count(stretch.pixels, layer.lanes)
        is_last = start + self.segment >= layer.group_inputs
        following, run_stride = self._weights(
            b, b.select(is_last, (block + 1) % self.blocks, block), b.select(is_last, 0, start + self.segment)
        )
        tiles, cursor = tile_count(vectors, self.vectors) * tile_count(outputs, self.rows), b.variable(following)
        share = (tiles + (runs - 1)) // b.at_least(tiles, 1)
        for first, count in row_tiles(b, vectors, self.vectors):
            pixel, beyond = first * layer.lanes, (first + count) * layer.lanes
            # With one block they are not needed again, so all use the same lines of the first-level cache.
            copy = b.scratch("pixels") + (first * self._vector_stride + start * size if self.blocks > 1 else 0)
            are_whole = (stretch.pixels >= beyond) & self.x_in_order
            pixels = TilePixels(self._plane(b, "x", stretch, start, pixel), copy, stretch.is_new & are_whole)
            with b.when(stretch.is_new & are_whole.equals(False)):
                self._copy_pixels(b, stretch, pixel, count, start, inputs, copy)
            with b.loop(outputs, self.rows) as output:
                with b.loop(share):
                    self._prefetch(b, cursor.get(), pitch * layer.dtype.size // self._size)
                    cursor.set(cursor.get() + run_stride)
                with b.when(is_last), b.loop(self.rows) as row:
                    for name in ("out", "residual")[: 1 + bool(layer.residual)]:
                        plane = self._plane(b, name, stretch, block * self.block + output + row, pixel)
                        self._prefetch(b, plane.start, self.vectors * layer.lanes * plane.dtype.size)
                fetch = self._fetching(b, stretch, start, beyond, output // self.rows)
                totals = self._tile(b, count, pixels, output, inputs, fetch)
                corner = b.scratch("sums") + (output * self._sums_stride + first * size)
                slots = [corner + (r * self._sums_stride + v * size) for r in range(self.rows) for v in range(count)]
                for whole in whole_sums(b, totals, slots, start > 0, is_last):
                    self._write_tile(b, stretch, block * self.block + output, outputs - output, pixel, whole)

    def _fetching(
        self, b: KernelBuilder, stretch: Stretch, start: Value, pixel: Value, tile: Value
    ) -> Callable[[], None]:
        """For each input in turn, that tile's share of the lines of x that the next pixels lie in."""
        if not self.x_in_order:
            return lambda: None
        lines = ceil_div(self.vectors * self.layer.lanes * self.layer.dtype.size, CACHE_LINE)
        share = ceil_div(lines, self.block // self.rows)
        at = b.variable(self._plane(b, "x", stretch, start, pixel).start + tile * (share * CACHE_LINE))
        step = b.select(stretch.is_new & (tile * share < lines), self.layer.tensor(b, "x").channel_stride, 0)

        def fetch() -> None:
            self._prefetch(b, at.get(), share * CACHE_LINE)
            at.set(at.get() + step)

        return fetch

    def _tile(
        self, b: KernelBuilder, count: int, pixels: TilePixels, output: Value, inputs: Value, fetch: Callable[[], None]
    ) -> list[Value]:
        """The sums over a segment, row by row."""
        size, pitch, lanes = self.layer.target.vector_bytes, self._piece[1], self.layer.lanes
        type, tile = floats.sum_type(b, self.layer.dtype), BroadcastTile(self.layer.dtype.accumulator)
        output_stride, input_stride = (pitch, self._size) if self.inputs_last else (self._size, pitch)
        weights = b.scratch("weights") + output * output_stride
        sums = [tile.start(b, [b.constant(type, -0.0)] * count) for _ in range(self.rows)]

        def panel(input: Value, step: int, copying: bool) -> list[Value]:
            slots = [pixels.copy + input * size + (v * self._vector_stride + step * size) for v in range(count)]
            if not copying:
                return [b.load(type, slot) for slot in slots]
            plane = pixels.plane._replace(start=pixels.plane.start + input * self.layer.tensor(b, "x").channel_stride)
            vectors = [plane.load(b, Span(b.index(v * lanes), lanes)) for v in range(count)]
            for vector, slot in zip(vectors, slots):
                b.store(vector, slot)
            return vectors

        for copying in b.either(pixels.wait_for_a_tile & output.equals(0)) if self.x_in_order else (False,):
            turn = 1 if copying else self.turn
            with b.loop(inputs, turn) as input:
                w = weights + input * input_stride
                for step in range(turn):
                    rows = [w + (row * output_stride + step * input_stride) for row in range(self.rows)]
                    tile.multiply(b, sums, rows, panel(input, step, copying))
                    fetch()
        return [total for row in sums for total in tile.finish(b, row)]

    def _multiply_lone(self, b: KernelBuilder, block: Value, start: Value) -> None:
        """Each output has a vector of sums, whose lanes are added up at the end."""
        layer, wide, pitch, size = self.layer, self.layer.dtype.accumulator, self._piece[1], b.target.vector_bytes
        (outputs, inputs), type = self._sizes(b, block, start), floats.sum_type(b, wide)
        pixel = Run(b.scratch("lone") + start * wide.size, wide, wide.size)
        with b.loop(outputs, self.rows) as output:
            weights = b.scratch("weights") + output * pitch
            sums = [b.variable(b.constant(type, 0)) for _ in range(self.rows)]
            for span in spans(b, inputs, layer.lanes):
                x = pixel.load(b, span)
                for row, total in enumerate(sums):
                    total.set(b.fma(x, b.load(type, weights + (span.first * wide.size + row * pitch)), total.get()))
            slots = [b.scratch("lone_sums") + (output + row) * size for row in range(self.rows)]
            keep_sums(b, [total.get() for total in sums], slots, start > 0)

    def _prefetch(self, b: KernelBuilder, start: Value, nbytes: int) -> None:
        for line in range(0, nbytes, CACHE_LINE):
            b.prefetch(start + line, level=1)

    def _write_tile(
        self, b: KernelBuilder, stretch: Stretch, channel: Value, outputs: Value, pixel: Value, totals: list[Value]
    ) -> None:
        """A tile that reaches past those outputs or the stretch goes through memory, and a loop takes what exists."""
        lanes, size, count = self.layer.lanes, b.target.vector_bytes, len(totals) // self.rows
        left, spilled = stretch.pixels - pixel, b.stack(len(totals) * size)
        for is_inside in b.either((outputs >= self.rows) & (left >= count * lanes)):
            if is_inside:
                for row in range(self.rows):
                    write = self._writer(b, stretch, channel + row, pixel)
                    for vector in range(count):
                        write(Span(b.index(vector * lanes), lanes), totals[row * count + vector])
                continue
            for index, total in enumerate(totals):
                b.store(total, spilled + index * size)
            with b.loop(b.at_most(outputs, self.rows)) as output:
                write = self._writer(b, stretch, channel + output, pixel)
                for span in spans(b, b.at_most(left, count * lanes), lanes):
                    write(span, b.load(totals[0].type, spilled + (output * (count * size) + span.first * self._size)))

    def _write_lone(self, b: KernelBuilder, stretch: Stretch, block: Value) -> None:
        lanes, type = self.layer.lanes, floats.sum_type(b, self.layer.dtype)
        with b.loop(self._sizes(b, block, b.index(0))[0]) as output:
            sums = b.load(type, b.scratch("lone_sums") + output * b.target.vector_bytes)
            write = self._writer(b, stretch, block * self.block + output, stretch.pixels)
            total = b.resize(folded(b, sums, lambda x, y: x + y, lanes), lanes)
            write(partial_span(b, b.index(0), lanes, b.index(1)), total)

    def _writer(
        self, b: KernelBuilder, stretch: Stretch, channel: Value, pixel: Value
    ) -> Callable[[Span, Value], None]:
        """The epilogue for sums of one channel, whose spans count from that pixel."""
        layer, out = self.layer, self._plane(b, "out", stretch, channel, pixel)
        parameters = layer.epilogue.activation_parameters(b, floats.sum_type(b, layer.dtype))
        bias = layer.load_bias_of(b, channel)
        residual = layer.residual and self._plane(b, "residual", stretch, channel, pixel)
        return lambda span, total: layer.epilogue.write_span(b, total + bias, parameters, out, residual, span)

    # Planning

    @property
    def variant(self) -> str:
        return f"{self.rows}x{self.vectors * self.layer.lanes} planar"

    def packing(self, w: ArraySpec) -> None:
        return None

    def _stretch_vectors(self, problem: ConvProblem, threads: int) -> int:
        vectors = ceil_div(_pixels(problem), self.layer.lanes)
        wanted = ceil_div(4 * threads, max(problem.batch, 1) * self.blocks) if threads > 1 else 1
        most = min(_MOST_VECTORS, 2 * self.layer.target.cache_bytes // self._vector_stride)
        alone = even_share(vectors, max(most, self.vectors))
        return min(alone, round_up(ceil_div(vectors, wanted), self.vectors))

    def work(self, problem: ConvProblem, threads: int) -> Work:
        vectors, pixels = self._stretch_vectors(problem, threads), _pixels(problem)
        stretch = vectors * self.layer.lanes
        scratch = {
            "pixels": round_up(vectors, self.vectors) * self._vector_stride,
            "weights": math.prod(self._piece),
            "sums": self.block * self._sums_stride,
            "lone": round_up(self.layer.group_inputs, self.layer.lanes) * self._size,
            "lone_sums": self.block * self.layer.target.vector_bytes,
        }
        arguments = {"pixels": pixels, "stretch": stretch, "stretches": ceil_div(pixels, stretch)}
        return Work(self, problem.batch * arguments["stretches"] * self.blocks, arguments, scratch)

    def cycles(self, problem: ConvProblem) -> float:
        layer, vectors = self.layer, self._stretch_vectors(problem, 1)
        outputs, reach = round_up(layer.group_outputs, self.rows), ceil_div(vectors, self.vectors) * (self.vectors - 1)
        saved = 0.6 * (self.inputs_last and _pixels(problem) == (vectors - 1) * layer.lanes + 1)  # by a lone pixel
        multiplying = outputs * layer.group_inputs * (max(vectors, reach) - saved) / 2
        copying = layer.group_inputs * (5 * outputs / layer.lanes + vectors * (3 if self.x_in_order else layer.lanes))
        finishing = outputs * (vectors * ceil_div(layer.group_inputs, self.segment) / 2 + 2)
        # With few channels on one side no multiplying hides the memory, which comes in a short run of each plane.
        waiting = _CYCLES_A_VECTOR * vectors * (layer.group_inputs + layer.group_outputs)
        stretch = max(multiplying + copying + finishing, waiting)
        return problem.batch * ceil_div(_pixels(problem), layer.lanes) / vectors * stretch


def _pixels(problem: ConvProblem) -> int:
    """Of one image."""
    return math.prod(output_sizes(problem)[1:])


def _has_dense_planes(spec: ArraySpec) -> bool:
    image = spec.shape[2:]
    dense = dense_strides(image, tuple(range(len(image))), spec.dtype.size)
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(image, spec.strides[2:], dense))


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer, w = Layer.of(problem), problem.w
    pointwise = layer.taps == layer.groups == layer.phase_count == 1 and layer.padding_mode is None
    written = all(_has_dense_planes(spec) for spec in (problem.out, problem.residual) if spec)
    if not (pointwise and written and _pixels(problem) > 1 and (w.is_unit_stride(0) or w.is_unit_stride(1))):
        return []
    in_order = _has_dense_planes(problem.x) and problem.x.shape[2:] == problem.out.shape[2:]
    return offers(problem, settings, [Planar(layer, in_order, w.is_unit_stride(1))])
