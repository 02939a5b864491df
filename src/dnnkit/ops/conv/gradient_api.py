"""The public functions of convolution's gradients."""

from collections.abc import Sequence
from typing import Any

from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.conv import algorithms, gradient_reference, sampling
from dnnkit.ops.conv.api import Padding, PerAxis
from dnnkit.ops.conv.gradient_problems import BiasGradientProblem, DataGradientProblem, WeightGradientProblem


def conv_backward_data(
    dy: Any,
    w: Any,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
    out: Any = None,
    blend: Sequence[float] | None = None,
) -> Any:
    """The gradient of `dk.conv`'s x, from that of its result. The options are those of the forward call.

    The result is laid out like `dy`. A cell that no window reads gets 0. `blend=(1, 1)` adds to `out`.
    """
    options = x_shape, stride, padding, dilation, groups, padding_mode, blend, algorithm
    return CONV_BACKWARD_DATA.call((dy, w, None, None, out), options)


def conv_backward_weights(
    dy: Any,
    x: Any,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
    out: Any = None,
    blend: Sequence[float] | None = None,
) -> Any:
    """The gradient of `dk.conv`'s w, from that of its result. The options are those of the forward call.

    The result is contiguous. Beside 16-bit images, `out` may be float32. `blend=(1, 1)` adds to `out`.
    """
    options = w_shape, stride, padding, dilation, groups, padding_mode, blend, algorithm
    return CONV_BACKWARD_WEIGHTS.call((dy, x, out), options)


def conv_backward_bias(
    dy: Any, *, algorithm: str = "auto", out: Any = None, blend: Sequence[float] | None = None
) -> Any:
    """The gradient of a bias: `dy` summed over all but its channels. Beside a 16-bit `dy`, `out` may be float32."""
    return CONV_BACKWARD_BIAS.call((dy, out), (blend, algorithm))


_OPTIONS = ("stride", "padding", "dilation", "groups", "padding_mode", "blend", "algorithm")

CONV_BACKWARD_DATA = Primitive(
    function=conv_backward_data,
    arrays=("dy", "w", "bias", "residual", "out"),
    options=("x_shape", *_OPTIONS),
    may_be_out=(),
    parse=DataGradientProblem.parse,
    reference=gradient_reference.data_gradient,
    expect=sampling.data_gradient,
    algorithms=algorithms.DATA_GRADIENT,
    algorithm_names=algorithms.NAMES,
    other_names=algorithms.OTHER_NAMES,
)

CONV_BACKWARD_WEIGHTS = Primitive(
    function=conv_backward_weights,
    arrays=("dy", "x", "out"),
    options=("w_shape", *_OPTIONS),
    may_be_out=(),
    parse=WeightGradientProblem.parse,
    reference=gradient_reference.weight_gradient,
    expect=sampling.weight_gradient,
    algorithms=algorithms.WEIGHT_GRADIENT,
    algorithm_names=algorithms.NAMES,
    other_names=algorithms.OTHER_NAMES,
)

CONV_BACKWARD_BIAS = Primitive(
    function=conv_backward_bias,
    arrays=("dy", "out"),
    options=("blend", "algorithm"),
    may_be_out=(),
    parse=BiasGradientProblem.parse,
    reference=gradient_reference.bias_gradient,
    expect=sampling.bias_gradient,
    algorithms=algorithms.BIAS_GRADIENT,
    algorithm_names=("direct",),
)
