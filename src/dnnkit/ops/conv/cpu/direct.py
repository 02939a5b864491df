"""Direct convolution: each window is read where it lies, in the image or in a padded copy of a part of it."""

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import depthwise, tiled, unpacked
from dnnkit.ops.conv.problem import ConvProblem


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    return [
        *depthwise.candidates(problem, settings),
        *tiled.candidates(problem, settings, patches=False),
        *unpacked.candidates(problem, settings),
    ]
