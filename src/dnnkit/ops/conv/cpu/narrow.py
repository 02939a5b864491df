"""A window of one cell over channels-last images of a few channels, such as a colour matrix.

A vector along the channels would be mostly empty. So the result is taken as one flat run, in which a vector holds
several pixels, and each input is shuffled to the lanes of its own pixel. Memory bounds the speed, or the shuffles.
"""

from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.copy import Pixels
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.runs import Run, Span, partial_span, spans
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer
from dnnkit.ops.conv.cpu.weight_reader import first_weight
from dnnkit.ops.conv.problem import ConvProblem

_TASK = 4096  # pixels


class Narrow(NamedTuple):
    """A step takes as many pixels as a vector has lanes, and so as many vectors of an image as it has channels."""

    layer: Layer

    def generate(self) -> Module:
        b, layer = KernelBuilder(Module(self.layer.target)), self.layer
        inputs, outputs, lanes = layer.group_inputs, layer.group_outputs, layer.lanes
        x, out, residual = (self._run(b, name) for name in ("x", "out", "residual"))
        assert x and out
        # For each vector of a step's results, the pixel and the channel in each lane.
        places = [[divmod(v * lanes + lane, outputs) for lane in range(lanes)] for v in range(outputs)]
        bias, *weights = (
            [b.shuffle(row, [channel for _, channel in vector]) for vector in places]
            for row in (layer.load_bias(b, 0, outputs), *(self._weights(b, input) for input in range(inputs)))
        )
        parameters = layer.epilogue.activation_parameters(b, floats.sum_type(b, layer.dtype))
        with b.tasks() as task:
            for step in spans(b, b.at_most(b.argument("pixels") - task * _TASK, _TASK), lanes):
                pixels = step._replace(first=step.first + task * _TASK)
                cells = b.concatenate([x.load(b, span) for span in _vectors(b, pixels, inputs)])
                for v, span in enumerate(_vectors(b, pixels, outputs)):
                    total = bias[v]
                    for input in range(inputs):
                        spread = b.shuffle(cells, [pixel * inputs + input for pixel, _ in places[v]])
                        total = b.fma(spread, weights[input][v], total)
                    layer.epilogue.write_span(b, total, parameters, out, residual, span)
        return b.module

    def _run(self, b: KernelBuilder, name: str) -> Run | None:
        layout = getattr(self.layer, name)
        return layout and Run(b.array(ARRAYS.index(name)), layout.dtype, layout.dtype.size)

    def _weights(self, b: KernelBuilder, input: int) -> Value:
        """Those of one input, with an output in each lane."""
        layer, first = self.layer, first_weight(b, b.array(ARRAYS.index("w")), self.layer.group_outputs, 0)
        w = Pixels(first, layer.dtype, b.argument("w.channel"), b.argument("w.image"))
        return floats.widen(b, layer.dtype, b.resize(w.read(b, input, 0, layer.group_outputs), layer.lanes))

    # Planning

    @property
    def variant(self) -> str:
        return "narrow"

    def packing(self, w: ArraySpec) -> None:
        return None

    def work(self, problem: ConvProblem, threads: int) -> Work:
        return Work(self, ceil_div(problem.pixels, _TASK), {"pixels": problem.pixels}, {})

    def cycles(self, problem: ConvProblem) -> float:
        inputs, outputs = self.layer.group_inputs, self.layer.group_outputs
        return problem.pixels / self.layer.lanes * (0.75 * inputs * outputs + inputs + outputs / 2)


def _vectors(b: KernelBuilder, pixels: Span, channels: int) -> list[Span]:
    """Those that hold the pixels of a step."""
    first, offsets = pixels.first * channels, range(0, channels * pixels.lanes, pixels.lanes)
    if pixels.length is None:
        return [Span(first + offset, pixels.lanes) for offset in offsets]
    return [partial_span(b, first + offset, pixels.lanes, pixels.length * channels - offset) for offset in offsets]


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer = Layer.of(problem)
    dense = all(spec.is_channels_last for spec in (problem.x, problem.out, problem.residual) if spec)
    fits = problem.is_pointwise and layer.groups == layer.phase_count == 1 and layer.group_outputs < layer.lanes
    return offers(problem, settings, [Narrow(layer)]) if dense and fits else []
