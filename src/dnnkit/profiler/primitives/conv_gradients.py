"""The gradients of convolution as workloads. Each is described by its forward call."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.spec import CPU, Device
from dnnkit.dispatch import data
from dnnkit.ops.conv import gradient_api
from dnnkit.ops.conv.gradient_problems import BiasGradientProblem
from dnnkit.profiler.primitives.conv import ConvWorkload, RealConvolution
from dnnkit.profiler.workload import Workload


@dataclass(frozen=True)
class _Gradient(RealConvolution):
    padding_mode: str = "zeros"

    @property
    def forward(self) -> Any:
        return ConvWorkload.like(self, blend=None)


@dataclass(frozen=True)
class DataGradientWorkload(_Gradient):
    primitive = gradient_api.CONV_BACKWARD_DATA

    @property
    def _packing(self) -> list[str]:
        return ["--pack"] if self.pack else []

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.input

    @cached_property
    def problem(self) -> Any:
        forward = self.forward.problem
        return self.primitive.parse(dy=forward.out, w=forward.w, out=forward.x, **self.options)


@dataclass(frozen=True)
class WeightGradientWorkload(_Gradient):
    """The result is contiguous, as it is without `out`."""

    primitive = gradient_api.CONV_BACKWARD_WEIGHTS

    @property
    def _packing(self) -> list[str]:
        return []

    @property
    def w_shape(self) -> tuple[int, ...]:
        return self.weight

    @cached_property
    def problem(self) -> Any:
        forward, dw = self.forward.problem, data.laid_out(self.weight, "contiguous", self.dtype, self.device)
        return self.primitive.parse(dy=forward.out, x=forward.x, out=dw, **self.options)

    @property
    def _deviations(self) -> dict[str, float]:
        return {"out": self.ordinary.pixels**0.5}


@dataclass(frozen=True)
class BiasGradientWorkload(Workload):
    primitive = gradient_api.CONV_BACKWARD_BIAS
    compute_dtype = None

    input: tuple[int, ...]
    blend: tuple[float, ...] | None = None
    dtype: DType = FLOAT32
    layout: str = "channels_last"
    device: Device = CPU

    @cached_property
    def problem(self) -> BiasGradientProblem:
        dy = data.laid_out(self.input, self.layout, self.dtype, self.device)
        return BiasGradientProblem.parse(dy=dy, out=BiasGradientProblem.parse(dy=dy).out, blend=self.blend)

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        dy, out = self.problem.dy, self.problem.out
        old = {"out": data.normal(out, random, (dy.size / max(out.size, 1)) ** 0.5)}
        return {"dy": data.normal(dy, random)} | (old if self.problem.epilogue.beta else {})
