"""Each window is read where it lies, in the image or in a padded copy of a part of it."""

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.quantized.cpu import kernel
from dnnkit.ops.quantized.problem import QuantizedProblem


def why_not(problem: QuantizedProblem, settings: Settings) -> str | None:
    if problem.accumulate == "int16":
        return 'needs accumulate="int32": 16-bit sums pair their terms along the rows of a matrix of patches'
    return None


def candidates(problem: QuantizedProblem, settings: Settings) -> list[Candidate]:
    return kernel.candidates(problem, settings, kernel.with_amx(problem, patches=False))
