"""What the workloads on 8-bit codes share: their types, scales and zero points."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dnnkit.core import checks
from dnnkit.core.activation import Activation
from dnnkit.core.command_lines import changed
from dnnkit.core.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from dnnkit.dispatch import data
from dnnkit.ops.quantized.problem import Quantization
from dnnkit.profiler.workload import Arrays, Workload

# Without VNNI, the peers saturate each pair of products to 16 bits. No pair with these weights does.
UNSATURATING_WEIGHTS = (-64, 63)
REAL_REACH = 3.0  # real values deviate by about 1, so a few of them saturate
GIVEN_NUMBERS = ("x_scale", "w_scale", "y_scale", "y_zero_point", "residual_scale", "residual_zero_point")
MOST_CHANNELS = 2**24  # since even a listed problem has a scale for each


@dataclass(frozen=True, kw_only=True)
class IntegerProduct(Workload):
    """Sums of products of two arrays of codes, which are the primitive's first two."""

    x_dtype: DType = UINT8
    w_dtype: DType = INT8
    x_zero_point: int = 0
    w_zero_point: int = 0
    accumulate: str = "int32"
    x_codes: tuple[int, int] | None = None  # the lowest and the highest to draw; by default those of the type
    w_codes: tuple[int, int] | None = None

    @property
    def flags(self) -> list[str]:
        zero_points = ("x-zero-point", self.x_zero_point, 0), ("w-zero-point", self.w_zero_point, 0)
        return super().flags + changed(zero_points)

    @property
    def parameters(self) -> dict[str, Any]:
        return {"x_zero_point": self.x_zero_point, "w_zero_point": self.w_zero_point}

    @property
    def quantization(self) -> Quantization:
        return self.problem.parameters(**self.parameters)  # type: ignore[attr-defined]

    @property
    def compute_dtype(self) -> DType:
        return INT8

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        factors = zip(self.primitive.arrays, (self.x_codes, self.w_codes))
        return {name: data.codes(self.specs[name], random, limits) for name, limits in factors}


@dataclass(frozen=True, kw_only=True)
class RequantizedProduct(IntegerProduct):
    """Scales that are not given are chosen, with one for each channel's weights, so that results fill their type.

    If the weights' is given, the codes are narrowed instead. The bias and the residual deviate as the sums do.
    """

    y_dtype: DType | None = None
    bias: DType | None = None
    residual: DType | None = None
    activation: Activation | None = None
    scales: tuple[tuple[str, float], ...] = ()  # any of GIVEN_NUMBERS

    @property
    @abstractmethod
    def filters(self) -> tuple[int, int]:
        """The output channels, and the terms in the sum of each."""

    @property
    def flags(self) -> list[str]:
        given = ",".join(f"{name}={number}" for name, number in self.scales)
        return super().flags + ([f"--scales {given}"] if given else [])

    @property
    def activation_name(self) -> str:
        return self.activation.name if self.activation else "identity"

    @cached_property
    def parameters(self) -> dict[str, Any]:
        given, (channels, terms) = self._given, (max(count, 1) for count in self.filters)
        checks.integer("the number of output channels", channels, 1, MOST_CHANNELS)
        x_size = _root_mean_square(self.x_codes or self.x_dtype.limits, self.x_zero_point)
        w_size = _root_mean_square(self.w_codes or self.w_dtype.limits, self.w_zero_point)
        w_scale = np.random.default_rng(0).uniform(0.5, 1.5, channels) / (w_size * math.sqrt(terms))
        w_scale *= self._deviation / (given["x_scale"] * x_size if "x_scale" in given else 1)
        rectified = self.activation_name in ("relu", "clipped_relu")
        y_scale, y_zero_point = encoding(self.y_dtype or self.x_dtype, rectified=rectified)
        residual_scale, residual_zero_point = encoding(self.residual or FLOAT32)
        chosen = {
            "x_scale": 1 / x_size,
            "w_scale": w_scale.astype(np.float32),
            "y_scale": y_scale,
            "y_zero_point": y_zero_point,
            "residual_scale": residual_scale,
            "residual_zero_point": residual_zero_point,
        }
        return super().parameters | chosen | given

    @cached_property
    def _given(self) -> dict[str, float]:
        for name, number in self.scales:
            if checks.one_of("each name in --scales", name, GIVEN_NUMBERS).endswith("scale"):
                checks.between(name, number, 1e-9, 1e9)
        return dict(self.scales)

    @property
    def _deviation(self) -> float:
        """Of the real results."""
        chosen, _ = encoding(self.y_dtype or self.x_dtype)
        return self._given.get("y_scale", chosen) / chosen if chosen else 1

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        values = IntegerProduct.draw(self._narrowed() if "w_scale" in self._given else self, random)
        if self.bias:
            unit = self.quantization.sum_scales if self.bias == INT32 else 1
            values["bias"] = (random.normal(0, self._deviation, self.filters[0]) / unit).astype(self.bias.numpy)
        if self.residual:
            values["residual"] = data.typical(self.specs["residual"], random)
        return values

    def _narrowed(self) -> Self:
        """With codes around their zero points. Wider ones would saturate every result, and so hide a wrong one."""
        unit = float(self.quantization.sum_scales[0]) * math.sqrt(self.filters[1]) / 3
        reach = max(round(math.sqrt(self._deviation / unit)), 2)

        def near(zero_point: int, limits: tuple[int, int]) -> tuple[int, int]:
            lowest, highest = np.clip((zero_point - reach, zero_point + reach), *limits).tolist()
            return lowest, highest

        x_codes = near(self.x_zero_point, self.x_codes or self.x_dtype.limits)
        return replace(self, x_codes=x_codes, w_codes=near(self.w_zero_point, self.w_codes or self.w_dtype.limits))

    def real_bias(self, arrays: Arrays) -> np.ndarray | None:
        """The bias as the peers take it."""
        if self.bias == INT32:
            return (arrays["bias"] * self.quantization.sum_scales).astype(np.float32)
        return arrays.get("bias")


def encoding(dtype: DType, *, rectified: bool = False) -> tuple[Any, int]:
    """A scale and a zero point, as calibration would choose them. A floating type has no scale."""
    if not dtype.is_integer:
        return None, 0
    lowest, highest = data.typical_limits(dtype)
    zero_point = lowest if rectified else (lowest + highest + 1) // 2
    return REAL_REACH / (highest - zero_point), zero_point


def _root_mean_square(limits: tuple[int, int], zero_point: int) -> float:
    lowest, highest = limits
    return math.hypot((highest - lowest + 1) / math.sqrt(12), (lowest + highest) / 2 - zero_point)
