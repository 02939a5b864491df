"""Integer and requantized convolution as workloads."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from dnnkit.core.dtypes import FLOAT16, INT32
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.quantized.api import INTEGER_CONV, QUANTIZED_CONV
from dnnkit.ops.quantized.problem import QuantizedProblem
from dnnkit.profiler.primitives.codes import IntegerProduct, RequantizedProduct
from dnnkit.profiler.primitives.conv import ConvShape, ConvWorkload


@dataclass(frozen=True)
class IntegerConvWorkload(IntegerProduct, ConvShape):
    primitive = INTEGER_CONV

    @cached_property
    def problem(self) -> QuantizedProblem:
        x, w = self._spec(self.input, self.x_dtype), replace(self._spec(self.weight, self.w_dtype), packed=self.pack)
        result = self.primitive.parse(x=x, w=w, **self.options).out
        out = self._spec(result.shape, result.dtype)
        problem: Any = self.primitive.parse(x=x, w=w, out=out, **self._epilogue_specs(out.shape), **self.options)
        problem.parameters(**self.parameters)
        return problem

    @property
    def requantized(self) -> "QuantizedConvWorkload":
        """The nearest that the peers offer: exact sums, stored as codes."""
        return QuantizedConvWorkload.like(self, accumulate="int32")

    @property
    def in_float16(self) -> ConvWorkload:
        return ConvWorkload.like(self, dtype=FLOAT16)

    def _epilogue_specs(self, shape: tuple[int, ...]) -> dict[str, ArraySpec | None]:
        return {}


@dataclass(frozen=True)
class QuantizedConvWorkload(RequantizedProduct, IntegerConvWorkload):
    primitive = QUANTIZED_CONV

    @classmethod
    def serving(cls, conv: ConvWorkload, **other_fields: Any) -> Self:
        """A float layer as it is served in int8."""
        return cls.like(conv, bias=INT32 if conv.bias else None, residual=None, **other_fields)

    @property
    def filters(self) -> tuple[int, int]:
        return self.weight[0], math.prod(self.weight[1:])

    @property
    def in_float16(self) -> ConvWorkload:
        return ConvWorkload.like(self, dtype=FLOAT16, bias=bool(self.bias), residual=bool(self.residual))

    def _epilogue_specs(self, shape: tuple[int, ...]) -> dict[str, ArraySpec | None]:
        return {
            "bias": self._spec(self.weight[:1], self.bias) if self.bias else None,
            "residual": self._spec(shape, self.residual) if self.residual else None,
        }
