"""A matrix product whose rows, the patches, are gathered a box at a time and never exist in full."""

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.quantized.cpu import kernel
from dnnkit.ops.quantized.problem import QuantizedProblem


def candidates(problem: QuantizedProblem, settings: Settings) -> list[Candidate]:
    return kernel.candidates(problem, settings, kernel.with_amx(problem, patches=True))
