"""The public functions that apply an activation, and give its gradient."""

import functools
from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.activation import reference
from dnnkit.ops.activation.problem import ActivationProblem


def activate(
    x: Any,
    activation: str | Activation,
    *,
    propagate_nan: bool = True,
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """Apply an activation, given by name or as a `dk.Activation`, to each element. `out` may be `x`.

    propagate_nan: if False, a NaN counts as 0.
    """
    return ACTIVATE.call((x, out), (activation, propagate_nan, blend, algorithm))


def activate_backward(
    dy: Any,
    x: Any,
    activation: str | Activation,
    *,
    from_output: bool = False,
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """`dy` times the activation's slope at `x`. At a kink the slope is PyTorch's. `out` may be `dy` or `x`.

    from_output: `x` holds the activation's result. That does not fix the slope of abs, gelu, gelu_tanh, silu,
        hardswish and mish, nor that of leaky_relu and elu with a negative alpha.
    """
    return ACTIVATE_BACKWARD.call((dy, x, out), (activation, from_output, blend, algorithm))


_primitive = functools.partial(
    Primitive,
    expect=reference.expect,
    algorithms=tuple(Algorithm("direct", device, f"dnnkit.ops.activation.{device}") for device in ("cpu", "gpu")),
    algorithm_names=("direct",),
)
ACTIVATE = _primitive(
    function=activate,
    arrays=("x", "out"),
    options=("activation", "propagate_nan", "blend", "algorithm"),
    may_be_out=("x",),
    parse=ActivationProblem.parse,
    reference=reference.activate,
)
ACTIVATE_BACKWARD = _primitive(
    function=activate_backward,
    arrays=("dy", "x", "out"),
    options=("activation", "from_output", "blend", "algorithm"),
    may_be_out=("dy", "x"),
    parse=ActivationProblem.parse_backward,
    reference=reference.activate_backward,
)
