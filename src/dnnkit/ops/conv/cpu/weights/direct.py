"""Each tap is read where it lies, in x or in a padded copy of a box of it."""

from dnnkit.core.forking import import_module
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu.algorithms import has_few_planes
from dnnkit.ops.conv.cpu.weights import depthwise, tiled, unbuffered
from dnnkit.ops.conv.cpu.weights.binding import GradientKernel, offers, summed
from dnnkit.ops.conv.gradient_problems import WeightGradientProblem


def candidates(problem: WeightGradientProblem, settings: Settings) -> list[Candidate]:
    forward = summed(problem)
    kernels: list[GradientKernel] = [*depthwise.kernels(forward), *tiled.every_kind(forward, patches=False)]
    if has_few_planes(forward):
        kernels += import_module("dnnkit.ops.conv.cpu.weights.rows").kernels(forward)
    return [*offers(problem, settings, kernels), unbuffered.candidate(problem, settings)]
