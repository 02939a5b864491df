"""The public function of the integer matrix product."""

from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.conv.algorithms import NAMES
from dnnkit.ops.quantized import matmul_reference, sampling
from dnnkit.ops.quantized.matmul_algorithms import ALGORITHMS
from dnnkit.ops.quantized.matmul_problem import QuantizedMatmulProblem


def quantized_matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    a_scale: Any = None,
    a_zero_point: Any = None,
    b_scale: Any = None,
    b_zero_point: Any = None,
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
    x_scale: Any = None,
    x_zero_point: Any = None,
    w_scale: Any = None,
    w_zero_point: Any = None,
) -> Any:
    """`a @ b` on codes, with the shapes of `numpy.matmul` and the arithmetic of `dk.quantized_conv`, in C order.

    a_scale, a_zero_point: one value each, and required.
    b_scale, b_zero_point: one value, or one for each column of `b`. Only the scale is required.
    bias: one value for each column; int32, in units of a_scale * b_scale, or float32.
    x_scale, x_zero_point, w_scale, w_zero_point: the same four under the names that `dk.quantized_conv` gives them.
    """
    operands = a_scale, a_zero_point, b_scale, b_zero_point, x_scale, x_zero_point, w_scale, w_zero_point
    return QUANTIZED_MATMUL.call(
        (a, b, bias, residual, out),
        (y_dtype, activation, accumulate, algorithm),
        (*operands, y_scale, y_zero_point, residual_scale, residual_zero_point),
    )


QUANTIZED_MATMUL = Primitive(
    function=quantized_matmul,
    arrays=("a", "b", "bias", "residual", "out"),
    options=("y_dtype", "activation", "accumulate", "algorithm"),
    parameters=tuple(
        f"{array}_{kind}" for array in ("a", "b", "x", "w", "y", "residual") for kind in ("scale", "zero_point")
    ),
    may_be_out=("residual",),
    parse=QuantizedMatmulProblem.parse,
    reference=matmul_reference.matmul,
    expect=sampling.matmul,
    algorithms=ALGORITHMS,
    algorithm_names=NAMES,
)
