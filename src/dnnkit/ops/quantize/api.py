"""The public functions that convert between real numbers and codes."""

import functools
from typing import Any

from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.quantize import reference, sampling
from dnnkit.ops.quantize.problem import QuantizeProblem


def quantize(
    x: Any,
    scale: Any,
    zero_point: Any,
    dtype: Any,
    *,
    axis: int | None = None,
    algorithm: str = "auto",
    out: Any = None,
) -> Any:
    """The codes rint(x / scale) + zero_point, saturated. Ties go to even, and NaN gives the lowest code.

    The division is in float32, or in float64 for float64 `x`. The result is laid out like `x`.

    scale, zero_point: one value each or, given `axis`, one for each index along it.
    dtype: uint8, int8 or int32.
    algorithm: "auto", "direct" or "reference".
    """
    return QUANTIZE.call((x, out), (dtype, axis, algorithm), (scale, zero_point))


def dequantize(
    q: Any, scale: Any, zero_point: Any, *, axis: int | None = None, algorithm: str = "auto", out: Any = None
) -> Any:
    """The float32 values (q - zero_point) * scale, laid out like `q`, which is uint8, int8 or int32.

    scale, zero_point: one value each or, given `axis`, one for each index along it.
    algorithm: "auto", "direct" or "reference".
    """
    return DEQUANTIZE.call((q, out), (axis, algorithm), (scale, zero_point))


_primitive = functools.partial(
    Primitive,
    parameters=("scale", "zero_point"),
    may_be_out=(),
    algorithms=tuple(Algorithm("direct", device, f"dnnkit.ops.quantize.{device}") for device in ("cpu", "gpu")),
    algorithm_names=("direct",),
)
QUANTIZE = _primitive(
    function=quantize,
    arrays=("x", "out"),
    options=("dtype", "axis", "algorithm"),
    parse=QuantizeProblem.parse_quantize,
    reference=reference.quantize,
    expect=sampling.convert,
)
DEQUANTIZE = _primitive(
    function=dequantize,
    arrays=("q", "out"),
    options=("axis", "algorithm"),
    parse=QuantizeProblem.parse_dequantize,
    reference=reference.dequantize,
    expect=sampling.convert,
)
