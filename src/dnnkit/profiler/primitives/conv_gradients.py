"""The gradients of convolution as workloads. Each is described by its forward call."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.spec import CPU, Device
from dnnkit.ops.conv import gradient_api, gradient_reference
from dnnkit.ops.conv.gradient_problems import BiasGradientProblem, WeightGradientProblem
from dnnkit.profiler import data
from dnnkit.profiler.primitives.conv import ConvWorkload, RealConvolution
from dnnkit.profiler.verify import COST_OF_A_MOVE, REFERENCE_BUDGET, Expectation, sample_indices
from dnnkit.profiler.workload import Arrays, Workload

FEWEST_PLANES = 4  # of the input's channels, over the whole batch, that a weight gradient is verified on


@dataclass(frozen=True)
class DataGradientWorkload(RealConvolution):
    primitive = gradient_api.CONV_BACKWARD_DATA

    padding_mode: str = "zeros"

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.input

    @property
    def forward(self) -> Any:
        return ConvWorkload.like(self, blend=None)

    @cached_property
    def problem(self) -> Any:
        forward = self.forward.problem
        return self.primitive.parse(dy=forward.out, w=forward.w, out=forward.x, **self.options)

    def expect(self, values: Arrays) -> Expectation:
        return self._at_pixels(gradient_reference.data_gradient_at, values)


@dataclass(frozen=True)
class WeightGradientWorkload(RealConvolution):
    """The result is contiguous, as it is without `out`."""

    primitive = gradient_api.CONV_BACKWARD_WEIGHTS

    padding_mode: str = "zeros"

    @property
    def w_shape(self) -> tuple[int, ...]:
        return self.weight

    @property
    def forward(self) -> Any:
        return ConvWorkload.like(self, blend=None)

    @cached_property
    def problem(self) -> Any:
        forward, dw = self.forward.problem, data.laid_out(self.weight, "contiguous", self.dtype, self.device)
        return self.primitive.parse(dy=forward.out, x=forward.x, out=dw, **self.options)

    @property
    def _deviations(self) -> dict[str, float]:
        return {"out": self.ordinary.pixels**0.5}

    def expect(self, values: Arrays) -> Expectation:
        return _on_some_channels(self.problem, values["dy"], values["x"], values.get("out"))


def _on_some_channels(problem: WeightGradientProblem, dy: Any, x: Any, out: Any) -> Expectation:
    """Every tap, for as many pairs of an output and an input as are affordable."""
    forward = problem.forward
    planes = max(FEWEST_PLANES, REFERENCE_BUDGET // (COST_OF_A_MOVE * max(forward.pixels, 1) * forward.taps))
    inputs = sample_indices(forward.group_inputs, planes if forward.groups == 1 else math.isqrt(planes))
    groups = sample_indices(forward.groups, planes // len(inputs))
    outputs = sample_indices(forward.group_outputs, 2 * planes // len(groups))
    expected = gradient_reference.weight_gradient_at(problem, (groups, outputs, inputs), dy, x, out)
    rows = groups[:, None] * forward.group_outputs + outputs
    return Expectation((rows[..., None], inputs), expected)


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

    @property
    def sketch(self) -> str:
        return "x".join(map(str, self.input))

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        dy, out = self.problem.dy, self.problem.out
        old = {"out": data.normal(out, random, (dy.size / max(out.size, 1)) ** 0.5)}
        return {"dy": data.normal(dy, random)} | (old if self.problem.epilogue.beta else {})

    def expect(self, values: Arrays) -> Expectation:
        return Expectation((...,), gradient_reference.bias_gradient(self.problem, values["dy"], values.get("out")))
