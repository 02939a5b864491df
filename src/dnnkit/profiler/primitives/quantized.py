"""Integer and requantized convolution as workloads."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dnnkit.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.quantized import reference
from dnnkit.ops.quantized.api import INTEGER_CONV, QUANTIZED_CONV
from dnnkit.ops.quantized.problem import Quantization, QuantizedProblem
from dnnkit.profiler import data
from dnnkit.profiler.primitives.conv import ConvShape, ConvWorkload
from dnnkit.profiler.verify import Expectation
from dnnkit.profiler.workload import Arrays

# Without VNNI, the peers saturate each pair of products to 16 bits. No pair with these weights does.
UNSATURATING_WEIGHTS = (-64, 63)
EXACT_ACTIVATIONS = ("identity", "relu", "abs", "clip", "clipped_relu")  # the others round in float32
REAL_REACH = 3.0  # real values deviate by about 1, so a few of them saturate


@dataclass(frozen=True)
class IntegerConvWorkload(ConvShape):
    primitive = INTEGER_CONV

    x_dtype: DType = UINT8
    w_dtype: DType = INT8
    x_zero_point: int = 0
    w_zero_point: int = 0
    accumulate: str = "int32"
    x_codes: tuple[int, int] | None = None  # the lowest and the highest to draw; by default those of the type
    w_codes: tuple[int, int] | None = None

    @cached_property
    def problem(self) -> QuantizedProblem:
        x, w = self._spec(self.input, self.x_dtype), replace(self._spec(self.weight, self.w_dtype), packed=self.pack)
        plain: Any = self.primitive.parse(x=x, w=w, **self.options)
        out = self._spec(plain.out.shape, plain.out.dtype)
        problem: Any = self.primitive.parse(x=x, w=w, out=out, **self._epilogue_specs(out.shape), **self.options)
        problem.parameters(**self.parameters)
        return problem

    @property
    def parameters(self) -> dict[str, Any]:
        return {"x_zero_point": self.x_zero_point, "w_zero_point": self.w_zero_point}

    @property
    def quantization(self) -> Quantization:
        return self.problem.parameters(**self.parameters)

    @property
    def compute_dtype(self) -> DType:
        return INT8

    @property
    def requantized(self) -> "QuantizedConvWorkload":
        """The nearest that the peers offer: exact sums, stored as codes."""
        return QuantizedConvWorkload(**self._fields_of(type(self)) | {"accumulate": "int32"})

    @property
    def in_float16(self) -> ConvWorkload:
        return ConvWorkload(**self._fields_of(ConvShape), dtype=FLOAT16)

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        return {
            "x": data.codes(self.problem.x, random, self.x_codes),
            "w": data.codes(self.problem.w, random, self.w_codes),
        }

    def expect(self, values: Arrays) -> Expectation:
        pixels, arrays = self._sampled_pixels(), map(values.get, ("x", "w", "bias", "residual"))
        expected = reference.conv_at(self.problem, pixels, *arrays, self.quantization)  # type: ignore[arg-type,call-arg]
        return Expectation((pixels[0], slice(None), *pixels[1:]), expected)

    def _epilogue_specs(self, shape: tuple[int, ...]) -> dict[str, ArraySpec | None]:
        return {}

    def _fields_of(self, kind: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(kind)}


@dataclass(frozen=True)
class QuantizedConvWorkload(IntegerConvWorkload):
    """Each output channel has its own weight scale. The scales make sums, bias and residual deviate by about 1."""

    primitive = QUANTIZED_CONV

    y_dtype: DType | None = None
    bias: DType | None = None
    residual: DType | None = None
    activation: Any = None

    @classmethod
    def like(cls, conv: ConvWorkload, **changes: Any) -> Self:
        """A float layer as it is served in int8."""
        shape = {field.name: getattr(conv, field.name) for field in fields(ConvShape)}
        return cls(**shape, bias=INT32 if conv.bias else None, activation=conv.activation, **changes)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        x_size = _root_mean_square(self.x_codes or self.x_dtype.limits, self.x_zero_point)
        w_size = _root_mean_square(self.w_codes or self.w_dtype.limits, self.w_zero_point)
        variety = np.random.default_rng(0).uniform(0.5, 1.5, self.weight[0])
        w_scale = (variety / (w_size * math.sqrt(math.prod(self.weight[1:])))).astype(np.float32)
        rectified = self.activation is not None and self.activation.name in ("relu", "clipped_relu")
        y_scale, y_zero_point = _encoding(self.y_dtype or self.x_dtype, rectified=rectified)
        residual_scale, residual_zero_point = _encoding(self.residual or FLOAT32, rectified=False)
        return super().parameters | {
            "x_scale": 1 / x_size,
            "w_scale": w_scale,
            "y_scale": y_scale,
            "y_zero_point": y_zero_point,
            "residual_scale": residual_scale,
            "residual_zero_point": residual_zero_point,
        }

    @property
    def tolerance(self) -> float:
        dtype = self.problem.out.dtype
        if dtype.is_integer:
            return int(self.problem.epilogue.activation.name not in EXACT_ACTIVATIONS)
        return max(dtype.tolerance, FLOAT32.tolerance)

    @property
    def in_float16(self) -> ConvWorkload:
        epilogue = {"bias": bool(self.bias), "residual": bool(self.residual), "activation": self.activation}
        return replace(super().in_float16, **epilogue)

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        values, bias, residual = super().draw(random), self.problem.bias, self.problem.residual
        if bias is not None:
            real = random.normal(size=bias.shape)
            values["bias"] = (real / self.quantization.sum_scales if bias.dtype == INT32 else real).astype(
                bias.dtype.numpy
            )
        if residual is not None:
            values["residual"] = (data.codes if residual.dtype.is_integer else data.normal)(residual, random)
        return values

    def real_bias(self, arrays: Arrays) -> np.ndarray | None:
        """The bias as the peers take it."""
        if self.bias == INT32:
            return (arrays["bias"] * self.quantization.sum_scales).astype(np.float32)
        return arrays.get("bias")

    def _epilogue_specs(self, shape: tuple[int, ...]) -> dict[str, ArraySpec | None]:
        return {
            "bias": self.bias and self._spec(self.weight[:1], self.bias),
            "residual": self.residual and self._spec(shape, self.residual),
        }


def _root_mean_square(limits: tuple[int, int], zero_point: int) -> float:
    lowest, highest = limits
    return math.hypot((highest - lowest + 1) / math.sqrt(12), (lowest + highest) / 2 - zero_point)


def _encoding(dtype: DType, *, rectified: bool) -> tuple[float | None, int]:
    """A scale and a zero point, as calibration would choose them."""
    if not dtype.is_integer:
        return None, 0
    lowest, highest = (-(2**15), 2**15 - 1) if dtype == INT32 else dtype.limits
    zero_point = lowest if rectified else (lowest + highest + 1) // 2
    return REAL_REACH / (highest - zero_point), zero_point
