"""im2col and col2im as workloads."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dnnkit.core import checks
from dnnkit.core.command_lines import changed
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.dispatch import data
from dnnkit.ops.im2col.api import COL2IM, IM2COL
from dnnkit.ops.im2col.problem import Col2imProblem, Im2colProblem, Patches
from dnnkit.profiler.workload import Workload, sketched

LAYOUTS = (*data.LAYOUTS, "group_first")


@dataclass(frozen=True)
class PatchWorkload(Workload):
    """What the two directions share. `layout` is the image's; the columns are contiguous."""

    input: tuple[int, ...]  # N, C, *spatial, whatever the layout
    window: tuple[int, ...]
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    order: str = "gemm"
    dtype: DType = FLOAT32
    layout: str = "channels_last"
    device: Device = CPU

    compute_dtype = None

    @property
    @abstractmethod
    def problem(self) -> Im2colProblem | Col2imProblem: ...

    @property
    def sketch(self) -> str:
        return f"{self.input[1]} @{sketched(self.input[2:])}"

    @property
    def as_pytorch(self) -> Self:
        """In the one order and layout that `unfold` and `fold` work in."""
        return replace(self, order="unfold", layout="contiguous")

    @cached_property
    def patches(self) -> Patches:
        if len(self.window) != len(self.input) - 2:
            raise InvalidArgument(f"window {self.window} does not have a size for each spatial axis of {self.input}")
        return Patches.parse("the image", self.input, *(getattr(self, name) for name in IM2COL.options[:-1]))

    @property
    def image(self) -> ArraySpec:
        patches, spatial = self.patches, self.input[2:]
        if checks.one_of("layout", self.layout, LAYOUTS) != "group_first":
            return data.laid_out(self.input, self.layout, self.dtype, self.device)
        shape = patches.batch, patches.groups, patches.group_channels, *spatial
        return ArraySpec.dense(shape, (1, 0, *range(3, len(shape)), 2), self.dtype, self.device)


@dataclass(frozen=True)
class Im2colWorkload(PatchWorkload):
    primitive = IM2COL

    pad_value: float = 0

    @cached_property
    def problem(self) -> Im2colProblem:
        problem = Im2colProblem.parse(x=self.image, **self.options)
        problem.parameters(**self.parameters)
        return problem

    @property
    def specs(self) -> dict[str, ArraySpec]:
        return {"x": self.problem.image, "out": self.problem.columns}

    @property
    def flags(self) -> list[str]:
        return changed([("pad-value", self.pad_value, 0)])

    @property
    def parameters(self) -> dict[str, Any]:
        if not math.isfinite(self.pad_value):
            raise InvalidArgument(f"only a finite pad_value can be verified, got {self.pad_value}")
        return {"pad_value": self.pad_value}

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        return {"x": data.typical(self.problem.image, random)}


@dataclass(frozen=True)
class Col2imWorkload(PatchWorkload):
    primitive = COL2IM

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.image.shape

    @cached_property
    def problem(self) -> Col2imProblem:
        columns = data.laid_out(self.patches.columns_shape, "contiguous", self.dtype, self.device)
        return Col2imProblem.parse(columns=columns, out=self.image, **self.options)

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        if not self.dtype.is_integer:
            return {"columns": data.normal(self.problem.columns, random)}
        # Small enough that most sums do not saturate, which would hide a wrong term.
        lowest, highest = (int(1.5 * limit / self.patches.taps) for limit in self.dtype.limits)
        limits = max(lowest, self.dtype.limits[0]), min(max(highest, 1), self.dtype.limits[1])
        return {"columns": data.codes(self.problem.columns, random, limits)}
