"""Convolution by the Fourier transform, whose cost for each output hardly grows with the window.

A task is a batch of tiles by a vector of output channels. It transforms the tiles a vector of inputs at a time, and
the weights a few inputs at a time, so the workspace does not grow with the channels. The transforms bound the speed.
"""

from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import fill_zeros
from dnnkit.backends.cpu.gemm_tile import BroadcastTile
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.destination import Destination, destination_scratch
from dnnkit.ops.conv.cpu.fft_tiles import AHEAD, Tiling, cell_offset, clear, read_tile, room_for_spectra, why_not_tiles
from dnnkit.ops.conv.cpu.fft_transform import Complex, Transform, add_correlation
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer
from dnnkit.ops.conv.cpu.mirrored import why_not_strided
from dnnkit.ops.conv.cpu.weight_reader import WeightReader
from dnnkit.ops.conv.problem import ConvProblem

_FREQUENCIES = 16  # whose weights stay in the first-level cache while the tiles pass


class _Kernel(NamedTuple):
    layer: Layer
    blocking: Blocking
    weights: WeightReader

    @property
    def chunk(self) -> int:
        """The inputs whose weights are transformed at a time."""
        return min(self.layer.group_inputs, self.layer.lanes, 8)

    @property
    def in_place(self) -> bool:
        """Whether one chunk makes the whole sum, which can then take the place of the inputs."""
        return self.chunk == self.layer.group_inputs

    def generate(self) -> Module:
        b, layer, blocking = KernelBuilder(Module(self.layer.target)), self.layer, self.blocking
        fft, sums = Transform(b, layer.dtype), b.scratch("inputs" if self.in_place else "sums")
        fill_zeros(b, b.scratch("plain"), layer.dtype.accumulator, self.chunk * layer.taps * layer.lanes)
        with b.tasks() as task:
            block, first = task // b.argument("batches"), task % b.argument("batches") * b.argument("batch")
            tiles = b.at_most(b.argument("tiles") - first, b.argument("batch"))
            for start, inputs in b.pieces(layer.group_inputs, layer.lanes):
                self._transform_inputs(b, fft, block // blocking.bundle_blocks, first, tiles, start, inputs)
                for lane, count in b.pieces(inputs, self.chunk):
                    with b.when_changed("weights", block) if self.in_place else b.when(tiles > 0):
                        self._transform_weights(b, fft, block, start + lane, count)
                    self._multiply(b, fft, sums, tiles, lane, count, b.index(start + lane) > 0)
            with b.loop(tiles) as tile:
                fft.inverse(sums + tile * b.argument("spectrum"))
                self._write(b, Box.numbered(b, first + tile), sums + tile * b.argument("spectrum"), block)
        return b.module

    def _transform_inputs(
        self, b: KernelBuilder, fft: Transform, bundle: Value, first: Value, tiles: Value, start: Index, inputs: int
    ) -> None:
        layer, width = self.layer, self.blocking.bundle_inputs
        shared = self.blocking.bundle_groups > 1
        with b.loop(tiles) as tile:
            spectrum = b.scratch("inputs") + tile * b.argument("spectrum")
            for count in b.piece_length(bundle, layer.groups * layer.group_inputs, width) if shared else [inputs]:
                read_tile(b, layer, Box.numbered(b, first + tile), spectrum, bundle * width + start, count)
            fft.forward(spectrum)

    def _transform_weights(self, b: KernelBuilder, fft: Transform, block: Value, first: Index, inputs: int) -> None:
        layer, size, type = self.layer, self.layer.target.vector_bytes, floats.sum_type(b, self.layer.dtype)
        panel = self.weights.panel(b.scratch("plain"), size, self.chunk)
        for outputs in self.blocking.outputs(b, block):
            w = b.array(ARRAYS.index("w"))
            self.weights.read(b, w, self.blocking.first_output(block), outputs, first, inputs, panel)
        with b.loop(inputs) as input:
            spectrum = b.scratch("weights") + input * b.argument("spectrum")
            clear(b, layer, spectrum)
            for depth, y, x in b.nest(layer.window):
                weight = b.load(type, panel.at((depth * layer.window[1] + y) * layer.window[2] + x, input))
                offset = cell_offset(b, (depth, y, x), [window.dilation for window in layer.windows])
                b.store(weight * b.real("fft.scale", type), spectrum + offset)
            fft.forward(spectrum)

    def _multiply(
        self, b: KernelBuilder, fft: Transform, sums: Value, tiles: Value, lane: Index, inputs: int, any_earlier: Value
    ) -> None:
        layer, size, stride = self.layer, self.layer.target.vector_bytes, b.argument("spectrum")
        weights, spectra, half = b.scratch("weights"), b.scratch("inputs"), b.argument("fft.half")
        zero = Complex(*[b.constant(floats.sum_type(b, layer.dtype), -0.0)] * 2)
        for adding in [False] if self.in_place else b.either(any_earlier):
            with (
                b.loop(half, _FREQUENCIES * size) as first,
                b.loop(tiles) as tile,
                b.loop(b.at_most(half - first, _FREQUENCIES * size), size) as offset,
            ):
                at = tile * stride + first + offset
                totals = [fft.load(sums + at) if adding else zero, zero]  # two chains keep the multipliers busier
                for input in range(inputs):
                    w = fft.load(weights + (input * stride + first + offset))
                    totals[input % 2] = add_correlation(
                        totals[input % 2], self._input(fft, spectra + at, lane, input), w
                    )
                fft.store(totals[0].plus(totals[1]), sums + at)

    def _input(self, fft: Transform, address: Value, lane: Index, input: int) -> Complex:
        """In the lanes of the outputs that it feeds."""
        layer = self.layer
        if self.blocking.bundle_groups == 1:
            return fft.load_lane(address + (lane + input) * layer.dtype.accumulator.size)
        return fft.load_spread(address, layer.group_outputs, layer.group_inputs, input)

    def _write(self, b: KernelBuilder, box: Box, tile: Value, block: Value) -> None:
        layer, first = self.layer, self.blocking.first_output(block)
        destination = Destination.of(b, layer, box, first, layer.lanes)
        for outputs in self.blocking.outputs(b, block):
            bias = layer.load_bias(b, first, outputs)
            with destination.open(b, outputs):
                for pixel in b.nest(box.size):
                    destination.prefetch(b, [destination.place([*pixel[:3], pixel[3] + AHEAD])], outputs)
                    total = b.load(bias.type, tile + cell_offset(b, pixel[1:], [w.stride for w in layer.windows]))
                    destination.write(b, [destination.cell(total + bias, destination.place(pixel), 0, outputs)])


class Fourier(NamedTuple):
    kernel: _Kernel
    tiling: Tiling
    room: int

    @property
    def variant(self) -> str:
        return self.tiling.name

    def packing(self, w: ArraySpec) -> None:
        return None

    def _batch(self, threads: int) -> int:
        """A larger one transforms the weights less often. Those of a single chunk stay from task to task anyway."""
        kernel, tiles = self.kernel, max(self.tiling.grid.boxes, 1)
        most = (self.room // self.tiling.spectrum_bytes(kernel.layer) - kernel.chunk - 1) // 2
        wanted = kernel.chunk if kernel.in_place else ceil_div(tiles, ceil_div(threads, kernel.blocking.blocks))
        return even_share(tiles, min(most, wanted, 32))

    def work(self, problem: ConvProblem, threads: int) -> Work:
        kernel, layer, tiling, batch = self.kernel, self.kernel.layer, self.tiling, self._batch(threads)
        spectrum, batches = tiling.spectrum_bytes(layer), ceil_div(tiling.grid.boxes, batch)
        scratch = destination_scratch(layer, tiling.grid.pixels, layer.lanes) | {
            "plain": kernel.chunk * layer.taps * layer.target.vector_bytes,
            "weights": kernel.chunk * spectrum,
            "inputs": batch * spectrum,
            "sums": 0 if kernel.in_place else batch * spectrum,
        }
        schedule = tiling.schedule(layer)
        arguments = tiling.arguments(layer, schedule) | {"batch": batch, "batches": batches}
        return Work(kernel, batches * kernel.blocking.blocks, arguments, scratch, kept=schedule)

    def cycles(self, problem: ConvProblem) -> float:
        kernel, layer, tiles = self.kernel, self.kernel.layer, self.tiling.grid.boxes
        of_weights = layer.group_inputs * (1 if kernel.in_place else ceil_div(tiles, self._batch(1)))
        transforms = of_weights + tiles * (ceil_div(layer.group_inputs, layer.lanes) + 1)
        products = (
            tiles * self.tiling.cells * (1.5 * layer.group_inputs + 3 * ceil_div(layer.group_inputs, kernel.chunk))
        )
        return kernel.blocking.blocks * (transforms * self.tiling.transform_cycles(layer) + products)


def why_not(problem: ConvProblem, settings: Settings) -> str | None:
    return why_not_strided(problem) or why_not_tiles(problem)


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer = Layer.of(problem)
    shape = layer.lanes, layer.groups, layer.group_inputs, layer.group_outputs
    blocking = Blocking(BroadcastTile(layer.dtype.accumulator), 1, 0, *shape, layer.groups_in_a_vector)
    kernel = _Kernel(layer, blocking, WeightReader.of(problem.w, layer))
    return offers(
        problem, settings, [Fourier(kernel, tiling, room_for_spectra(settings)) for tiling in Tiling.choices(problem)]
    )
