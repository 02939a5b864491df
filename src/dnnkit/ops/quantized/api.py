"""The public functions of integer convolution."""

import functools
from collections.abc import Sequence
from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.conv.algorithms import NAMES
from dnnkit.ops.quantized import reference, sampling
from dnnkit.ops.quantized.algorithms import ALGORITHMS
from dnnkit.ops.quantized.problem import QuantizedProblem


def integer_conv(
    x: Any,
    w: Any,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    x_zero_point: Any = 0,
    w_zero_point: Any = 0,
    accumulate: str = "int32",
    algorithm: str = "auto",
    out: Any = None,
) -> Any:
    """The int32 sums of (x - x_zero_point) * (w - w_zero_point), exactly. `x` and `w` are uint8 or int8.

    Shapes and geometry are those of `dk.conv`, and the padding holds x_zero_point.

    w_zero_point: one value, one for each group, or one for each output channel.
    accumulate: "int16" gives FBGEMM's saturating 16-bit sums instead, bit for bit, for uint8 `x` and int8 `w`.
    algorithm: "auto", "direct", "implicit_gemm", "gemm", "winograd" or "reference".
    """
    options = stride, padding, dilation, groups, accumulate, algorithm
    return INTEGER_CONV.call((x, w, None, None, out), options, (x_zero_point, w_zero_point))


def quantized_conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    x_scale: Any,
    x_zero_point: Any,
    w_scale: Any,
    w_zero_point: Any = 0,
    y_scale: Any = None,
    y_zero_point: Any = 0,
    y_dtype: Any = None,
    residual: Any = None,
    residual_scale: Any = None,
    residual_zero_point: Any = 0,
    activation: str | Activation | None = None,
    accumulate: str = "int32",
    algorithm: str = "auto",
    out: Any = None,
) -> Any:
    """`dk.conv` on codes, each of which stands for scale * (code - zero_point), requantized in the same kernel.

    The sums are those of `dk.integer_conv`. Scales and zero points may change from call to call at little cost.

    bias: int32, in units of x_scale * w_scale, or float32.
    w_scale, w_zero_point: one value, one for each group, or one for each output channel.
    y_dtype: by default that of `x`. It may be int32 or floating, and only a floating one needs no y_scale.
    residual: codes with their scale and zero point, or floats. It is added before the activation.
    """
    return QUANTIZED_CONV.call(
        (x, w, bias, residual, out),
        (stride, padding, dilation, groups, y_dtype, activation, accumulate, algorithm),
        (x_scale, x_zero_point, w_scale, w_zero_point, y_scale, y_zero_point, residual_scale, residual_zero_point),
    )


_primitive = functools.partial(
    Primitive,
    arrays=("x", "w", "bias", "residual", "out"),
    may_be_out=("residual",),
    reference=reference.conv,
    expect=sampling.conv,
    algorithms=ALGORITHMS,
    algorithm_names=NAMES,
)
INTEGER_CONV = _primitive(
    function=integer_conv,
    options=("stride", "padding", "dilation", "groups", "accumulate", "algorithm"),
    parameters=("x_zero_point", "w_zero_point"),
    parse=functools.partial(QuantizedProblem.parse, requantizes=False),
)
QUANTIZED_CONV = _primitive(
    function=quantized_conv,
    options=("stride", "padding", "dilation", "groups", "y_dtype", "activation", "accumulate", "algorithm"),
    parameters=(
        *("x_scale", "x_zero_point", "w_scale", "w_zero_point"),
        *("y_scale", "y_zero_point", "residual_scale", "residual_zero_point"),
    ),
    parse=QuantizedProblem.parse,
)
