"""The function that adds two arrays of codes."""

from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.arithmetic import reference, sampling
from dnnkit.ops.arithmetic.problem import QuantizedAddProblem


def quantized_add(
    a: Any,
    b: Any,
    *,
    a_scale: Any,
    a_zero_point: Any,
    b_scale: Any,
    b_zero_point: Any,
    y_scale: Any,
    y_zero_point: Any,
    y_dtype: Any = None,
    activation: str | Activation | None = None,
    algorithm: str = "auto",
    out: Any = None,
) -> Any:
    """`quantize(activation(dequantize(a) + dequantize(b)))` in one pass, with NumPy's broadcasting.

    Each array is uint8 or int8, and has one scale and one zero point. `out` may be `a` or `b`.

    y_dtype: by default the type of `out`, or else that of `a`.
    """
    scaling = a_scale, a_zero_point, b_scale, b_zero_point, y_scale, y_zero_point
    return QUANTIZED_ADD.call((a, b, out), (y_dtype, activation, algorithm), scaling)


QUANTIZED_ADD = Primitive(
    function=quantized_add,
    arrays=("a", "b", "out"),
    options=("y_dtype", "activation", "algorithm"),
    parameters=("a_scale", "a_zero_point", "b_scale", "b_zero_point", "y_scale", "y_zero_point"),
    may_be_out=("a", "b"),
    parse=QuantizedAddProblem.parse,
    reference=reference.quantized_add,
    expect=sampling.expect_codes,
    algorithms=tuple(Algorithm("direct", each, f"dnnkit.ops.arithmetic.{each}.quantized") for each in ("cpu", "gpu")),
    algorithm_names=("direct",),
)
