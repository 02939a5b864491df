"""The CPU's algorithms in each direction. Their modules are imported on first use."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dnnkit.core.forking import import_module
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Algorithm, Candidate, Problem

LEAST_FOR_STRASSEN = 128  # channels on each side. With fewer, its additions cost more than the product that they save.
MOST_FOR_NARROW = 8  # likewise. With more, its shuffles cost more than the empty lanes that they save.
FEW_CHANNELS = 16  # Fewer leave lanes of the widest vector empty.

_FOLDER = "dnnkit.ops.conv.cpu"


@dataclass(frozen=True, slots=True)
class _Forward(Algorithm):
    """A window of one cell has kernels of its own, and no other call waits for their modules."""

    def why_not(self, problem: Problem, settings: Settings) -> str | None:
        return self._parts(problem)[0].why_not(problem, settings)

    def candidates(self, problem: Problem, settings: Settings) -> list[Candidate]:
        return [each for part in self._parts(problem) for each in part.candidates(problem, settings)]

    def _parts(self, problem: Problem) -> list[Algorithm]:
        modules = [self.module]
        if max(_window(problem)) == 1 and self.name == "winograd":
            modules = [f"{_FOLDER}.strassen"]
        elif max(_window(problem)) == 1 and self.name == "direct":
            if _is_planar(problem):
                modules.append(f"{_FOLDER}.planar")
            elif max(_channels(problem)) <= MOST_FOR_NARROW:
                modules.append(f"{_FOLDER}.narrow")
        if self.name == "direct" and has_few_planes(problem):
            modules.append(f"{_FOLDER}.rows")
        return [Algorithm(self.name, self.device, module) for module in modules]


@dataclass(frozen=True, slots=True)
class _Mirrored(Algorithm):
    """`module` is that of the forward algorithm."""

    def why_not(self, problem: Problem, settings: Settings) -> str | None:
        return import_module(f"{_FOLDER}.data_gradient").why_not(self._forward(), problem, settings)

    def candidates(self, problem: Problem, settings: Settings) -> list[Candidate]:
        return import_module(f"{_FOLDER}.data_gradient").candidates(self._forward(), problem, settings)

    def _forward(self) -> Algorithm:
        return _Forward(self.name, self.device, self.module, self.transforms)


def _window(problem: Any) -> tuple[int, ...]:
    return getattr(problem, "forward", problem).w.shape[2:]


def _channels(problem: Any) -> tuple[int, ...]:
    return getattr(problem, "forward", problem).w.shape[:2]


def _is_planar(problem: Any) -> bool:
    """A result of one channel has every layout, so there x decides."""
    return not (problem.out if problem.out_channels > 1 else problem.x).is_unit_stride(1)


def has_few_planes(problem: Any) -> bool:
    """Whether a group has few inputs or outputs, and each image is planar or has hardly any channels to part."""
    are_planar = all(spec.shape[1] <= 4 or not spec.is_unit_stride(1) for spec in (problem.x, problem.out))
    return are_planar and min(problem.group_inputs, problem.group_outputs) < FEW_CHANNELS


def _suits_winograd(problem: Any) -> bool:
    return max(_window(problem)) > 2 or min(_channels(problem)) >= LEAST_FOR_STRASSEN


def _suits_overlap_add(problem: Any) -> bool:
    """A data gradient of few channels, or one whose dy is so small that the windows over it are mostly padding."""
    forward = problem.forward
    shrinks = 2 * math.prod(axis.output * axis.stride for axis in forward.axes) <= math.prod(forward.x.shape[2:])
    return forward.taps > 1 and (forward.group_inputs < FEW_CHANNELS <= forward.group_outputs or shrinks)


def _algorithms(
    kind: type[Algorithm], folder: str, suits_gemm: Callable[[Any], bool] = lambda problem: False
) -> tuple[Algorithm, ...]:
    return (
        kind("direct", "cpu", f"{folder}.direct"),
        kind("implicit_gemm", "cpu", f"{folder}.implicit_gemm"),
        kind("gemm", "cpu", f"{folder}.gemm", may_win=suits_gemm),
        kind("winograd", "cpu", f"{folder}.winograd", transforms=True, may_win=_suits_winograd),
        kind("fft", "cpu", f"{folder}.fft", transforms=True, may_win=lambda problem: max(_window(problem)) > 3),
    )


FORWARD = _algorithms(_Forward, _FOLDER)
DATA_GRADIENT = _algorithms(_Mirrored, _FOLDER, _suits_overlap_add)
WEIGHT_GRADIENT = _algorithms(Algorithm, f"{_FOLDER}.weights")
BIAS_GRADIENT = (Algorithm("direct", "cpu", f"{_FOLDER}.bias_gradient"),)
