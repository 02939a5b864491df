"""What an integer convolution computes, without its data."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dnnkit.core import checks
from dnnkit.core.dtypes import ALL_DTYPES, FLOAT32, INT8, INT32, UINT8, as_dtype
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.parameters import scales, zero_points
from dnnkit.core.spec import ArraySpec, check_type, required
from dnnkit.ops.codes import CODES
from dnnkit.ops.conv.problem import ConvProblem

SATURATING_RUN = 256  # with accumulate="int16", the products after which the 16-bit sum moves to a 32-bit one


class Quantization(NamedTuple):
    """The checked parameters of a call. Arrays have a value for each output channel; every float is a float32."""

    x_zero_point: int
    w_zero_points: np.ndarray
    sum_scales: np.ndarray  # x_scale * w_scale: what a unit of the sum is worth
    multipliers: np.ndarray  # sum_scales / y_scale
    inverse_y_scale: float
    y_zero_point: int
    residual_scale: float
    residual_zero_point: int
    largest_sum: int  # in magnitude, whatever the codes


class Wording(NamedTuple):
    """What errors call things, for a primitive that is computed as a convolution."""

    weights: str
    channels: str = "output channels"
    x_scale: str = "x_scale"
    x_zero_point: str = "x_zero_point"
    w_scale: str = "w_scale"
    w_zero_point: str = "w_zero_point"


@dataclass(frozen=True, kw_only=True)
class QuantizedProblem(ConvProblem):
    accumulate: str
    requantizes: bool  # False for integer_conv, whose result is the sum itself

    @classmethod
    def parse(  # type: ignore[override]
        cls,
        *,
        x: ArraySpec | None,
        w: ArraySpec | None,
        bias: ArraySpec | None = None,
        residual: ArraySpec | None = None,
        out: ArraySpec | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        y_dtype: Any = None,
        activation: Any = None,
        accumulate: Any = "int32",
        requantizes: bool = True,
    ) -> Self:
        """Check the arguments of `dk.quantized_conv` or `dk.integer_conv`, but for scales and zero points."""
        x, w = required("x", x), required("w", w)
        check_type("x", x, CODES)
        check_type("w", w, CODES)
        check_type("bias", bias, (INT32, FLOAT32))
        usual = x.dtype if requantizes else INT32
        result = usual if y_dtype is None else as_dtype("y_dtype", y_dtype, ALL_DTYPES.values())
        if out is not None and out.dtype != result:
            raise InvalidArgument(f"out has type {out.dtype}, but the result has type {result}")
        if checks.one_of("accumulate", accumulate, ("int32", "int16")) == "int16" and (x.dtype, w.dtype) != CODES:
            raise InvalidArgument(f'accumulate="int16" is defined for uint8 x and int8 w, got {x.dtype} and {w.dtype}')
        return cls.fitted(
            *(x, w, bias, residual, out or result),
            *(stride, padding, dilation, groups, "zeros"),
            epilogue=Epilogue.parse(activation, None, FLOAT32, has_out=False),
            accumulate=accumulate,
            requantizes=requantizes,
        )

    @property
    def terms(self) -> int:
        """The products in one sum."""
        return self.taps * self.group_inputs

    @property
    def rounds_once(self) -> bool:
        """Whether a code is the sum times one multiplier. Otherwise the real value is formed, and then quantized."""
        plain = self.residual is None and self.epilogue.activation.name in ("identity", "relu")
        return plain and self.out.dtype.is_integer

    def parameters(
        self,
        *,
        x_zero_point: Any = 0,
        w_zero_point: Any = 0,
        x_scale: Any = 1.0,
        w_scale: Any = 1.0,
        y_scale: Any = None,
        y_zero_point: Any = 0,
        residual_scale: Any = None,
        residual_zero_point: Any = 0,
        wording: Wording | None = None,
    ) -> Quantization:
        words = wording or Wording(f"w of shape {self.w.shape}")
        for name, spec, scale in (("y", self.out, y_scale), ("residual", self.residual, residual_scale)):
            if scale is None and spec is not None and spec.dtype.is_integer and self.requantizes:
                raise InvalidArgument(f"{name}_scale must be given, since {name} has type {spec.dtype}")
        lengths = {self.groups: "groups", self.out_channels: words.channels}

        def each_channel(values: np.ndarray) -> np.ndarray:
            return np.repeat(values, self.out_channels // len(values))

        x_zero = int(zero_points(words.x_zero_point, x_zero_point, self.x.dtype)[0])
        w_zeros = each_channel(zero_points(words.w_zero_point, w_zero_point, self.w.dtype, lengths))
        y_step = scales("y_scale", 1 if y_scale is None else y_scale)[0]
        with np.errstate(all="ignore"):
            sum_scales = each_channel(scales(words.x_scale, x_scale) * scales(words.w_scale, w_scale, lengths))
            multipliers, inverse = sum_scales / y_step, 1 / y_step
        return Quantization(
            x_zero,
            w_zeros,
            scales(f"{words.x_scale} * {words.w_scale}", sum_scales, lengths),
            scales(f"{words.x_scale} * {words.w_scale} / y_scale", multipliers, lengths),
            float(scales("1 / y_scale", inverse)[0]),
            int(zero_points("y_zero_point", y_zero_point, self.out.dtype)[0]),
            float(scales("residual_scale", 1 if residual_scale is None else residual_scale)[0]),
            int(zero_points("residual_zero_point", residual_zero_point, (self.residual or self.out).dtype)[0]),
            self._largest_sum(x_zero, w_zeros, words.weights),
        )

    def _largest_sum(self, x_zero: int, w_zeros: np.ndarray, weights: str) -> int:
        (x_low, x_high), (w_low, w_high) = self.x.dtype.limits, self.w.dtype.limits
        x_reach, w_reach = max(x_zero - x_low, x_high - x_zero), max(w_zeros.max() - w_low, w_high - w_zeros.min())
        largest = self.terms * x_reach * int(w_reach)
        if self.accumulate == "int16":  # what saturation drops no longer cancels against the zero points' terms
            largest += self.terms * 255 * 128
        if largest > INT32.limits[1]:
            raise InvalidArgument(
                f"a sum could pass int32: {weights} gives it {self.terms} terms,"
                f" and with these zero points it could reach {largest}"
            )
        return largest

    def command_line(self) -> str:
        types = [("x-dtype", self.x.dtype, UINT8), ("w-dtype", self.w.dtype, INT8)]
        if self.requantizes:
            types += [("y-dtype", self.out.dtype, self.x.dtype)]
        given = [(name, spec.dtype, None) for name in ("bias", "residual") if (spec := getattr(self, name))]
        flags = self.flags(*types, ("accumulate", self.accumulate, "int32"), *given)
        return " ".join(["quantized_conv" if self.requantizes else "integer_conv", *flags])
