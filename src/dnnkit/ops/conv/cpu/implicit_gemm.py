"""Convolution as a matrix product whose rows, the patches, are gathered a box at a time and never exist in full.

Overlapping windows are copied once for each, so this wins over `direct` only where taps are far apart.
"""

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import tiled
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.problem import ConvProblem


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    return offers(problem, settings, tiled.every_kind(problem, Layer.of(problem), patches=True))
