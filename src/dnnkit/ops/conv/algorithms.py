"""The algorithms of convolution, in each direction. Where two cost the same, the earlier wins."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Algorithm, Candidate, Kernel, Problem
from dnnkit.ops.conv.cpu import algorithms as cpu
from dnnkit.ops.conv.gpu import algorithms as gpu

NAMES = ("direct", "implicit_gemm", "gemm", "winograd", "fft")
OTHER_NAMES = {"algo_0": "gemm", "algo_1": "direct", "winograd_nonfused": "winograd"}  # cuDNN's, as LBANN maps them


class _WithImagesSwapped(Algorithm):
    """Its kernels take their first two arrays in the other order."""

    def candidates(self, problem: Problem, settings: Settings) -> list[Candidate]:
        return [_swapped(candidate) for candidate in super().candidates(problem, settings)]


def _swapped(candidate: Candidate) -> Candidate:
    def build() -> Kernel:
        kernel = candidate.build()

        def run(arrays: Sequence[Any], at: list[int]) -> None:
            kernel.run((arrays[1], arrays[0], arrays[2]), [at[1], at[0], at[2]])

        return Kernel(run, kernel.workspace_bytes)

    return replace(candidate, build=build)


ALGORITHMS = (*cpu.FORWARD, *gpu.FORWARD)
DATA_GRADIENT = (*cpu.DATA_GRADIENT, *gpu.DATA_GRADIENT)
WEIGHT_GRADIENT = (*cpu.WEIGHT_GRADIENT, *gpu.WEIGHT_GRADIENT)
BIAS_GRADIENT = (*cpu.BIAS_GRADIENT, *gpu.BIAS_GRADIENT)
TRANSPOSED_WEIGHT_GRADIENT = tuple(
    _WithImagesSwapped(a.name, a.device, a.module, a.transforms, a.may_win) for a in WEIGHT_GRADIENT
)
