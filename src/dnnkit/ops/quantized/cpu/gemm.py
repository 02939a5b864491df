"""The whole matrix of patches is built first, and then multiplied. It is there to be compared with `implicit_gemm`."""

import math
from dataclasses import dataclass, field, replace

from dnnkit.backends.cpu.launch import Work
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.cpu import gemm
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.quantized.cpu import kernel
from dnnkit.ops.quantized.cpu.bounded_tile import BoundedTile, with_lengths
from dnnkit.ops.quantized.problem import QuantizedProblem


@dataclass(frozen=True, kw_only=True)
class FromMatrix(gemm.FromMatrix, kernel.IntegerTiled):
    room: float = field(default=math.inf, repr=False)

    def work(self, problem: ConvProblem, threads: int) -> Work:
        work = super().work(problem, threads)
        if not isinstance(self.blocking.tile, BoundedTile):
            return work
        arguments = {**work.arguments, "lengths": work.shared_bytes}
        return work._replace(arguments=arguments, shared_bytes=with_lengths(work.shared_bytes))


def kernels(problem: QuantizedProblem, kind: type[FromMatrix] = FromMatrix) -> list[kernel.IntegerTiled]:
    found = kernel.kernels(problem, patches=True, kind=kind)
    return [replace(each, blocking=_on_matrix(each.blocking), unfolded=(True,) * 3) for each in found]


def _on_matrix(blocking: Blocking) -> Blocking:
    tile = blocking.tile
    return blocking._replace(tile=tile._replace(in_matrix=True)) if isinstance(tile, BoundedTile) else blocking


def candidates(problem: QuantizedProblem, settings: Settings) -> list[Candidate]:
    return kernel.candidates(problem, settings, kernels(problem))
