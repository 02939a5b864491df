"""Forward convolution as a workload."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dnnkit.core.activation import Activation
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.ops.conv import reference
from dnnkit.ops.conv.api import CONV
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.profiler import data
from dnnkit.profiler.verify import COST_OF_A_MOVE, REFERENCE_BUDGET, Expectation, sample_positions
from dnnkit.profiler.workload import Arrays, Workload


@dataclass(frozen=True)
class ConvShape(Workload):
    """What convolutions of every type have in common."""

    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    layout: str = "channels_last"
    pack: bool = True
    device: Device = CPU

    @property
    @abstractmethod
    def problem(self) -> ConvProblem: ...

    @property
    def sketch(self) -> str:
        return f"{self.input[1]}>{self.weight[0]} @{'x'.join(map(str, self.input[2:]))}"

    @property
    def matrix_sizes(self) -> tuple[int, int, int]:
        return self.problem.pixels, self.problem.group_outputs, self.problem.taps * self.problem.in_channels

    def _sampled_pixels(self) -> np.ndarray:
        problem = self.problem
        moves = problem.taps * problem.in_channels + problem.out_channels
        cost_of_a_pixel = 2 * problem.w.size + COST_OF_A_MOVE * moves
        return sample_positions((problem.batch, *problem.out.shape[2:]), REFERENCE_BUDGET // cost_of_a_pixel)

    def _spec(self, shape: tuple[int, ...], dtype: DType) -> ArraySpec:
        return data.laid_out(shape, self.layout, dtype, self.device)


@dataclass(frozen=True)
class ConvWorkload(ConvShape):
    primitive = CONV

    padding_mode: str = "zeros"
    bias: bool = False
    residual: bool = False
    activation: Activation | None = None
    blend: tuple[float, ...] | None = None
    dtype: DType = FLOAT32

    @cached_property
    def problem(self) -> ConvProblem:
        x, w = self._spec(self.input, self.dtype), replace(self._spec(self.weight, self.dtype), packed=self.pack)
        out = self._spec(ConvProblem.parse(x=x, w=w, **self.options | {"blend": None}).out.shape, self.dtype)
        bias = self._spec(self.weight[:1], self.dtype) if self.bias else None
        return ConvProblem.parse(x=x, w=w, bias=bias, residual=out if self.residual else None, out=out, **self.options)

    @property
    def bare(self) -> Self:
        """The convolution alone, without its epilogue."""
        return replace(self, bias=False, residual=False, activation=None, blend=None)

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        # Sums then deviate by 1, like the bias, so no term of the epilogue hides another.
        deviations = {"w": math.prod(self.weight[1:]) ** -0.5}
        return {
            name: data.normal(spec, random, deviations.get(name, 1.0))
            for name, spec in self.specs.items()
            if name != "out" or self.problem.epilogue.beta
        }

    def expect(self, values: Arrays) -> Expectation:
        pixels, arrays = self._sampled_pixels(), {name: values[name] for name in self.specs if name in values}
        return Expectation((pixels[0], slice(None), *pixels[1:]), reference.conv_at(self.problem, pixels, **arrays))
