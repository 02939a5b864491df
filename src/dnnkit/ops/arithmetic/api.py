"""The function that combines two arrays element by element."""

from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.arithmetic import reference, sampling
from dnnkit.ops.arithmetic.problem import ArithmeticProblem


def arithmetic(
    a: Any,
    b: Any,
    operation: str,
    *,
    activation: str | Activation | None = None,
    algorithm: str = "auto",
    out: Any = None,
) -> Any:
    """`activation(operation(a, b))`, with NumPy's broadcasting, on arrays of one type. `out` may be `a` or `b`.

    operation: "add", "subtract", "multiply", "divide", "maximum" or "minimum"; for floats also "power" or "prelu".
        Integers wrap. Their division truncates, and gives 0 for a divisor of 0.
    activation: for floats.
    """
    return ARITHMETIC.call((a, b, out), (operation, activation, algorithm))


ARITHMETIC = Primitive(
    function=arithmetic,
    arrays=("a", "b", "out"),
    options=("operation", "activation", "algorithm"),
    may_be_out=("a", "b"),
    parse=ArithmeticProblem.parse,
    reference=reference.arithmetic,
    expect=sampling.expect,
    draws={"a": sampling.draw_a, "b": sampling.draw_b},
    algorithms=tuple(Algorithm("direct", each, f"dnnkit.ops.arithmetic.{each}.direct") for each in ("cpu", "gpu")),
    algorithm_names=("direct",),
)
