"""The whole matrix of patches is built first, and then multiplied. It is there to be compared with `implicit_gemm`."""

import math
from dataclasses import dataclass, field, replace

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import gemm
from dnnkit.ops.quantized.cpu import kernel
from dnnkit.ops.quantized.problem import QuantizedProblem


@dataclass(frozen=True, kw_only=True)
class FromMatrix(gemm.FromMatrix, kernel.IntegerTiled):
    room: float = field(default=math.inf, repr=False)


def kernels(problem: QuantizedProblem, kind: type[FromMatrix] = FromMatrix) -> list[kernel.IntegerTiled]:
    return [replace(each, unfolded=(True,) * 3) for each in kernel.kernels(problem, patches=True, kind=kind)]


def candidates(problem: QuantizedProblem, settings: Settings) -> list[Candidate]:
    return kernel.candidates(problem, settings, kernels(problem))
