"""The weights' gradient by the Fourier transform: the spectrum of each tile of x, times the conjugate of dy's.

A task is a vector of inputs by a vector of outputs, for one split of the tiles. The products are summed as spectra,
and only the sums are transformed back. The transforms bound the speed.
"""

import functools
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import Pixels, copy_pixels
from dnnkit.backends.cpu.gemm_tile import keep_sums
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.fft_tiles import Tiling, cell_offset, clear, read_tile, room_for_spectra, why_not_tiles
from dnnkit.ops.conv.cpu.fft_transform import Complex, Transform, add_correlation
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.cpu.weights.binding import offers, summed
from dnnkit.ops.conv.cpu.weights.parts import Part, Place, Row, inputs_last
from dnnkit.ops.conv.cpu.weights.splits import splits_of, stretches
from dnnkit.ops.conv.gradient_problems import WeightGradientProblem
from dnnkit.ops.conv.problem import ConvProblem


class _Kernel(NamedTuple):
    """The sums are a spectrum for each output, with the inputs along the lanes."""

    part: Part

    def generate(self) -> Module:
        b, part = KernelBuilder(Module(self.part.layer.target)), self.part
        fft = Transform(b, part.layer.dtype)
        with b.tasks() as task:
            split, place = task // part.parts, part.place(task % part.parts)
            for stretch in stretches(b, split, b.index(0), b.argument("batches")):
                with b.loop(stretch.boxes) as index:
                    first = (stretch.first + index) * b.argument("batch")
                    tiles = b.at_most(b.argument("tiles") - first, b.argument("batch"))
                    with b.loop(tiles) as tile:
                        self._transform(b, fft, place, Box.numbered(b, first + tile), tile * b.argument("spectrum"))
                    self._multiply(b, fft, tiles, index > 0)
                part.write(b, place, split, stretch.adds, functools.partial(self._row, b, fft))
        return b.module

    def _transform(self, b: KernelBuilder, fft: Transform, place: Place, box: Box, offset: Value) -> None:
        layer, x, dy = self.part.layer, b.scratch("inputs") + offset, b.scratch("gradients") + offset
        wide, strides = layer.dtype.accumulator, [window.stride for window in layer.windows]
        for first, count in self.part.input_channels(b, place.slab):
            read_tile(b, layer, box, x, first, count)
        fft.forward(x)
        clear(b, layer, dy)
        for first, count in self.part.output_channels(b, place):
            source = layer.tensor(b, "out").moved(box.first, first)
            for depth, row in b.nest(box.size[1:3]):
                start = dy + cell_offset(b, (depth, row, 0), strides)
                target = Pixels(start, wide, strides[2] * layer.target.vector_bytes, wide.size)
                copy_pixels(b, source.run([0, depth, row]), target, box.size[3], count)
        fft.forward(dy)

    def _multiply(self, b: KernelBuilder, fft: Transform, tiles: Value, any_earlier: Value) -> None:
        part, layer, stride, half = self.part, self.part.layer, b.argument("spectrum"), b.argument("fft.half")
        x, dy, zero = b.scratch("inputs"), b.scratch("gradients"), b.constant(floats.sum_type(b, layer.dtype), 0)
        for first, rows in b.pieces(part.outputs, layer.target.registers // 4, unroll=4):
            sums = [b.scratch("sums") + (first + row) * stride for row in range(rows)]
            with b.loop(half, layer.target.vector_bytes) as frequency:
                totals = [(b.variable(zero), b.variable(zero)) for _ in sums]
                with b.loop(tiles * stride, stride) as tile:
                    inputs = fft.load(x + (tile + frequency))
                    for row, (real, imag) in enumerate(totals):
                        gradient = self._gradient(fft, dy + (tile + frequency), first + row)
                        total = add_correlation(Complex(real.get(), imag.get()), inputs, gradient)
                        real.set(total.real)
                        imag.set(total.imag)
                slots = [start + (frequency + offset) for start in sums for offset in (0, half)]
                keep_sums(b, [each.get() for pair in totals for each in pair], slots, any_earlier)

    def _gradient(self, fft: Transform, address: Value, output: Index) -> Complex:
        """In the lanes of the inputs that feed it."""
        part = self.part
        if part.bundle_groups == 1:
            return fft.load_lane(address + output * part.layer.dtype.accumulator.size)
        assert isinstance(output, int)
        return fft.load_spread(address, part.inputs, part.outputs, output)

    def _row(self, b: KernelBuilder, fft: Transform, bundle: Value, output: Value) -> Row:
        layer, size = self.part.layer, b.target.vector_bytes
        spectrum = b.scratch("sums") + output * b.argument("spectrum")
        type, row = floats.sum_type(b, layer.dtype), Row(b.scratch("row"), layer.window[2] * size, size)
        fft.inverse(spectrum)
        for depth, y, x in b.nest(layer.window):
            total = b.load(type, spectrum + cell_offset(b, (depth, y, x), [each.dilation for each in layer.windows]))
            offset = (depth * layer.window[1] + y) * row.line_stride + x * size
            b.store(total * b.real("fft.scale", type), row.start + offset)
        return row


class Fourier(NamedTuple):
    part: Part
    tiling: Tiling
    room: int

    @property
    def variant(self) -> str:
        return self.tiling.name

    @property
    def batch(self) -> int:
        """A larger one passes over the sums less often."""
        most = (self.room // self.tiling.spectrum_bytes(self.part.layer) - self.part.outputs - 1) // 2
        return even_share(self.tiling.grid.boxes, min(most, ceil_div(self.part.outputs, 2)))

    def splits(self, problem: ConvProblem) -> int:
        tiles = self.tiling.grid.boxes
        return splits_of(self.part.parts, ceil_div(tiles, self.batch), tiles // (2 * self.part.outputs + 2))

    def work(self, problem: ConvProblem, splits: int, threads: int) -> Work:
        part, tiling, spectrum = self.part, self.tiling, self.tiling.spectrum_bytes(self.part.layer)
        scratch = dict.fromkeys(("inputs", "gradients"), self.batch * spectrum) | {"sums": part.outputs * spectrum}
        scratch |= dict.fromkeys(("row", "line"), part.line_bytes)
        batches = {"batch": self.batch, "batches": ceil_div(tiling.grid.boxes, self.batch)}
        schedule = tiling.schedule(part.layer)
        arguments = tiling.arguments(part.layer, schedule) | batches
        return Work(_Kernel(part), splits * part.parts, arguments, scratch, kept=schedule)

    def cycles(self, problem: ConvProblem, splits: int) -> float:
        part, tiles = self.part, self.tiling.grid.boxes
        transforms = (2 * tiles + splits * part.outputs) * self.tiling.transform_cycles(part.layer)
        return part.parts * (transforms + tiles * self.tiling.cells * part.outputs * (1.5 + 3 / self.batch))


def why_not(problem: WeightGradientProblem, settings: Settings) -> str | None:
    return why_not_tiles(problem.forward)


def candidates(problem: WeightGradientProblem, settings: Settings) -> list[Candidate]:
    forward = summed(problem)
    layer = Layer.of(forward)
    outputs, inputs = even_share(layer.group_outputs, layer.lanes), min(layer.group_inputs, layer.lanes)
    part = Part(layer, inputs_last(forward), layer.groups_in_a_vector, 1, outputs, inputs)
    return offers(
        problem, settings, [Fourier(part, tiling, room_for_spectra(settings)) for tiling in Tiling.choices(forward)]
    )
