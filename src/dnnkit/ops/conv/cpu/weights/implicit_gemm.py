"""The transpose of dy times the matrix of patches, whose rows are gathered a box at a time and never exist in full."""

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu.weights import tiled
from dnnkit.ops.conv.cpu.weights.binding import offers, summed
from dnnkit.ops.conv.gradient_problems import WeightGradientProblem


def candidates(problem: WeightGradientProblem, settings: Settings) -> list[Candidate]:
    return offers(problem, settings, tiled.every_kind(summed(problem), patches=True))
