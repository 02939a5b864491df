"""Any forward algorithm as one for the data gradient."""

import functools

from dnnkit.core.forking import import_module
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Algorithm, Candidate
from dnnkit.ops.conv.cpu import folding
from dnnkit.ops.conv.cpu.algorithms import FORWARD
from dnnkit.ops.conv.cpu.mirrored import MirroredProblem
from dnnkit.ops.conv.gradient_problems import DataGradientProblem

_DIRECT = next(algorithm for algorithm in FORWARD if algorithm.name == "direct")


def why_not(forward: Algorithm, problem: DataGradientProblem, settings: Settings) -> str | None:
    return forward.why_not(MirroredProblem.of(problem), settings)


def candidates(forward: Algorithm, problem: DataGradientProblem, settings: Settings) -> list[Candidate]:
    if problem.forward.padding_mode != "zeros":
        return folding.candidates(problem, settings, functools.partial(candidates, forward))
    found = forward.candidates(MirroredProblem.of(problem), settings)
    if forward.name == "gemm":
        overlap_add = import_module("dnnkit.ops.conv.cpu.overlap_add")
        found += overlap_add.candidates(problem, settings, functools.partial(candidates, _DIRECT))
    return found
