"""The matrix product as a workload."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from dnnkit.core.activation import Activation
from dnnkit.core.command_lines import switched
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.dispatch import data
from dnnkit.ops.matmul.api import MATMUL
from dnnkit.ops.matmul.problem import MatmulProblem
from dnnkit.profiler.workload import Workload, sketched

IDENTITY = Activation("identity")


@dataclass(frozen=True)
class MatmulWorkload(Workload):
    primitive = MATMUL

    input: tuple[int, ...]
    weight: tuple[int, ...]
    dtype: DType = FLOAT32
    bias: bool = False
    activation: Activation = IDENTITY
    blend: tuple[float, ...] = (1.0, 0.0)
    transposed_input: bool = False
    transposed_weight: bool = False
    pack: bool = True
    device: Device = CPU

    @cached_property
    def problem(self) -> MatmulProblem:
        a = self._spec(self.input, self.transposed_input)
        b = replace(self._spec(self.weight, self.transposed_weight), packed=self.pack)
        bias = self._spec((math.prod(self.weight[1:][-1:]),)) if self.bias else None
        return MatmulProblem.parse(a=a, b=b, bias=bias, out=MatmulProblem.parse(a=a, b=b).out, **self.options)

    @property
    def flags(self) -> list[str]:
        return super().flags + switched([("pack", self.pack, True)])

    @property
    def sketch(self) -> str:
        return sketched(self.input, self.weight)

    @property
    def bare(self) -> Self:
        """Without the epilogue."""
        return replace(self, bias=False, activation=IDENTITY, blend=(1.0, 0.0))

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        deviations = {"b": max(self.input[-1], 1) ** -0.5}
        read = {name: spec for name, spec in self.specs.items() if name != "out" or self.problem.epilogue.beta}
        return {name: data.normal(spec, random, deviations.get(name, 1)) for name, spec in read.items()}

    def _spec(self, shape: tuple[int, ...], transposed: bool = False) -> ArraySpec:
        order = list(range(len(shape)))
        order[-2:] = order[-2:][:: -1 if transposed else 1]
        return ArraySpec.dense(shape, tuple(order), self.dtype, self.device)
