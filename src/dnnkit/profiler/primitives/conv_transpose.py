"""Transposed convolution and its gradients as workloads."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from dnnkit.core.activation import Activation
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv import transposed_api
from dnnkit.ops.conv.transposed_problems import TransposedProblem
from dnnkit.profiler.primitives.conv import RealConvolution
from dnnkit.profiler.primitives.conv_gradients import DataGradientWorkload, WeightGradientWorkload
from dnnkit.profiler.workload import sketched


@dataclass(frozen=True)
class Transposed(RealConvolution):
    output_padding: Any = 0

    @property
    def forward(self) -> "TransposedWorkload":
        return TransposedWorkload.like(self, blend=None)

    @property
    def sketch(self) -> str:
        return f"{self.input[1]}>{self.ordinary.in_channels} @{sketched(self.input[2:])}"


@dataclass(frozen=True)
class TransposedWorkload(Transposed):
    primitive = transposed_api.CONV_TRANSPOSE

    bias: bool = False
    activation: Activation | None = None

    @cached_property
    def problem(self) -> TransposedProblem:
        x, w = self._spec(self.input, self.dtype), self._w
        out = self._spec(TransposedProblem.parse(x=x, w=w, **self.options | {"blend": None}).out.shape, self.dtype)
        bias = self._spec(out.shape[1:2], self.dtype) if self.bias else None
        return TransposedProblem.parse(x=x, w=w, bias=bias, out=out, **self.options)

    @property
    def bare(self) -> Self:
        return replace(self, bias=False, activation=None, blend=None)


@dataclass(frozen=True)
class TransposedDataGradientWorkload(Transposed, DataGradientWorkload):
    primitive = transposed_api.CONV_TRANSPOSE_BACKWARD_DATA


@dataclass(frozen=True)
class TransposedWeightGradientWorkload(Transposed, WeightGradientWorkload):
    """Its problem knows the two images by each other's names."""

    primitive = transposed_api.CONV_TRANSPOSE_BACKWARD_WEIGHTS

    @property
    def specs(self) -> dict[str, ArraySpec]:
        return {"dy": self.problem.x, "x": self.problem.dy, "out": self.problem.out}
