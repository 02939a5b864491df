"""The conversions between real numbers and codes as workloads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dnnkit.core.dtypes import FLOAT32, UINT8, DType
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.dispatch import data
from dnnkit.ops.quantize.api import DEQUANTIZE, QUANTIZE
from dnnkit.ops.quantize.problem import QuantizeProblem
from dnnkit.profiler.primitives.codes import encoding
from dnnkit.profiler.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Conversion(Workload):
    """Along `axis`, each index has its own scale and zero point."""

    input: tuple[int, ...]
    input_dtype: DType
    axis: int | None = None
    layout: str = "channels_last"
    device: Device = CPU

    compute_dtype = None

    @cached_property
    def problem(self) -> QuantizeProblem:
        source = data.laid_out(self.input, self.layout, self.input_dtype, self.device)
        problem: Any = self.primitive.parse(**{self._source: source}, **self.options)
        return problem

    @property
    def specs(self) -> dict[str, ArraySpec]:
        return {self._source: self.problem.x, "out": self.problem.out}

    @cached_property
    def parameters(self) -> dict[str, Any]:
        (scale, zero_point), count = encoding(self.problem.code_type), self.problem.channels
        if self.axis is not None:
            random = np.random.default_rng(0)
            scale = (scale * random.uniform(0.5, 1.5, count)).astype(np.float32)
            zero_point = zero_point + random.integers(-16, 16, count)  # type: ignore[assignment]
        return {"scale": scale, "zero_point": zero_point}

    @property
    def _source(self) -> str:
        return self.primitive.arrays[0]

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        return {self._source: data.typical(self.problem.x, random)}


@dataclass(frozen=True, kw_only=True)
class QuantizeWorkload(Conversion):
    primitive = QUANTIZE

    input_dtype: DType = FLOAT32
    dtype: DType = UINT8


@dataclass(frozen=True, kw_only=True)
class DequantizeWorkload(Conversion):
    primitive = DEQUANTIZE

    input_dtype: DType = UINT8
