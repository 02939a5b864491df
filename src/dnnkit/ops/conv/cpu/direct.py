"""Direct convolution: each window is read where it lies, in the image or in a padded copy of a part of it."""

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import depthwise, tiled
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.cpu.unpacked import Unpacked
from dnnkit.ops.conv.problem import ConvProblem


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    layer = Layer.of(problem)
    dense = tiled.every_kind(problem, layer, patches=False)
    return offers(problem, settings, [*depthwise.kernels(layer), *dense, Unpacked(layer)])
