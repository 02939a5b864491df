"""The requantized matrix product as a workload."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from dnnkit.core.command_lines import switched
from dnnkit.core.dtypes import DType
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.dispatch import data
from dnnkit.ops.quantized.matmul import QUANTIZED_MATMUL
from dnnkit.ops.quantized.matmul_problem import QuantizedMatmulProblem
from dnnkit.profiler.primitives.codes import RequantizedProduct
from dnnkit.profiler.workload import sketched


@dataclass(frozen=True)
class QuantizedMatmulWorkload(RequantizedProduct):
    primitive = QUANTIZED_MATMUL

    input: tuple[int, ...]
    weight: tuple[int, ...]
    pack: bool = True
    device: Device = CPU

    @cached_property
    def problem(self) -> QuantizedMatmulProblem:
        a, b = self._spec(self.input, self.x_dtype), replace(self._spec(self.weight, self.w_dtype), packed=self.pack)
        shape = QuantizedMatmulProblem.parse(a=a, b=b, **self.options).out.shape
        bias = self._spec(self.filters[:1], self.bias) if self.bias else None
        residual = self._spec(shape, self.residual) if self.residual else None
        problem = QuantizedMatmulProblem.parse(a=a, b=b, bias=bias, residual=residual, **self.options)
        problem.parameters(**self.parameters)
        return problem

    @property
    def filters(self) -> tuple[int, int]:
        return math.prod(self.weight[1:][-1:]), self.input[-1]

    @property
    def flags(self) -> list[str]:
        return super().flags + switched([("pack", self.pack, True)])

    @property
    def sketch(self) -> str:
        return sketched(self.input, self.weight)

    @property
    def requantized(self) -> Self:
        """The nearest that the peers offer."""
        return replace(self, accumulate="int32")

    def _spec(self, shape: tuple[int, ...], dtype: DType) -> ArraySpec:
        return data.laid_out(shape, "contiguous", dtype, self.device)
