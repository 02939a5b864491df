"""Forward convolution as a workload, and what its relatives share with it."""

from abc import abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dnnkit.core.activation import Activation
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.dispatch import data
from dnnkit.ops.conv.api import CONV
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.profiler.workload import Workload, sketched


@dataclass(frozen=True)
class ConvShape(Workload):
    """What convolutions of every type and direction have in common. The shapes are those of the forward call."""

    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    layout: str = "channels_last"
    pack: bool = True
    device: Device = CPU

    @classmethod
    def like(cls, other: "ConvShape", **changes: Any) -> Self:
        """With the fields that the two have in common."""
        shared = {field.name for field in fields(cls)} & {field.name for field in fields(other)}
        return cls(**{name: getattr(other, name) for name in shared} | changes)

    @property
    @abstractmethod
    def problem(self) -> Any: ...

    @property
    def ordinary(self) -> ConvProblem:
        """The convolution that it is, or of which it is a gradient."""
        return getattr(self.problem, "forward", self.problem)

    @property
    def flags(self) -> list[str]:
        """With one channel or one pixel, the input does not show the layout."""
        hidden = self.layout == "contiguous" and "--layout" not in self.problem.command_line()
        return super().flags + ["--layout contiguous"] * hidden + self._packing

    @property
    def _packing(self) -> list[str]:
        return [] if self.pack else ["--no-pack"]

    @property
    def sketch(self) -> str:
        return f"{self.input[1]}>{self.weight[0]} @{sketched(self.input[2:])}"

    @property
    def matrix_sizes(self) -> tuple[int, int, int]:
        return self.ordinary.pixels, self.ordinary.group_outputs, self.ordinary.taps * self.ordinary.in_channels

    def _spec(self, shape: tuple[int, ...], dtype: DType) -> ArraySpec:
        return data.laid_out(shape, self.layout, dtype, self.device)


@dataclass(frozen=True)
class RealConvolution(ConvShape):
    """Any direction in a floating type."""

    blend: tuple[float, ...] | None = None
    dtype: DType = FLOAT32

    @property
    def _w(self) -> ArraySpec:
        return replace(self._spec(self.weight, self.dtype), packed=self.pack)

    @property
    def _deviations(self) -> dict[str, float]:
        """Sums deviate as much as the bias and the old output do, so no term of the epilogue hides another."""
        return {"w": (self.problem.out.shape[1] / self.ordinary.w.size) ** 0.5}

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        return {
            name: data.normal(spec, random, self._deviations.get(name, 1.0))
            for name, spec in self.specs.items()
            if name != "out" or self.problem.epilogue.beta
        }


@dataclass(frozen=True)
class ConvWorkload(RealConvolution):
    primitive = CONV

    padding_mode: str = "zeros"
    bias: bool = False
    residual: bool = False
    activation: Activation | None = None

    @cached_property
    def problem(self) -> ConvProblem:
        x, w = self._spec(self.input, self.dtype), self._w
        out = self._spec(ConvProblem.parse(x=x, w=w, **self.options | {"blend": None}).out.shape, self.dtype)
        bias = self._spec(self.weight[:1], self.dtype) if self.bias else None
        return ConvProblem.parse(x=x, w=w, bias=bias, residual=out if self.residual else None, out=out, **self.options)

    @property
    def bare(self) -> Self:
        """The convolution alone, without its epilogue."""
        return replace(self, bias=False, residual=False, activation=None, blend=None)
