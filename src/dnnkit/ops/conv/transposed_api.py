"""The public functions of transposed convolution."""

from collections.abc import Sequence
from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.conv import algorithms, gradient_reference, reference, sampling
from dnnkit.ops.conv.api import Padding, PerAxis
from dnnkit.ops.conv.transposed_problems import (
    TransposedDataGradientProblem,
    TransposedProblem,
    TransposedWeightGradientProblem,
)


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    activation: str | Activation | None = None,
    algorithm: str = "auto",
    out: Any = None,
    blend: Sequence[float] | None = None,
) -> Any:
    """Spread each cell of `x` (N, C, *spatial) over a window of `w` (C, K/groups, *window), `stride` cells apart.

    padding: the cells taken off each end of the result. "same" gives `stride` times the size of `x`.
    output_padding: the cells added at the far end; less than the stride or the dilation.
    """
    options = stride, padding, dilation, groups, output_padding, activation, blend, algorithm
    return CONV_TRANSPOSE.call((x, w, bias, None, out), options)


def conv_transpose_backward_data(
    dy: Any,
    w: Any,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    algorithm: str = "auto",
    out: Any = None,
    blend: Sequence[float] | None = None,
) -> Any:
    """The gradient of `dk.conv_transpose`'s x, from that of its result. The options are those of the forward call."""
    options = stride, padding, dilation, groups, output_padding, blend, algorithm
    return CONV_TRANSPOSE_BACKWARD_DATA.call((dy, w, None, None, out), options)


def conv_transpose_backward_weights(
    dy: Any,
    x: Any,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    algorithm: str = "auto",
    out: Any = None,
    blend: Sequence[float] | None = None,
) -> Any:
    """The gradient of `dk.conv_transpose`'s w. It is contiguous, and beside 16-bit images `out` may be float32."""
    options = w_shape, stride, padding, dilation, groups, output_padding, blend, algorithm
    return CONV_TRANSPOSE_BACKWARD_WEIGHTS.call((dy, x, out), options)


_GEOMETRY = ("stride", "padding", "dilation", "groups", "output_padding")
_SHARED: dict[str, Any] = {"may_be_out": (), "algorithm_names": algorithms.NAMES, "other_names": algorithms.OTHER_NAMES}

CONV_TRANSPOSE = Primitive(
    function=conv_transpose,
    arrays=("x", "w", "bias", "residual", "out"),
    options=(*_GEOMETRY, "activation", "blend", "algorithm"),
    parse=TransposedProblem.parse,
    reference=gradient_reference.data_gradient,
    expect=sampling.data_gradient,
    algorithms=algorithms.DATA_GRADIENT,
    **_SHARED,
)

CONV_TRANSPOSE_BACKWARD_DATA = Primitive(
    function=conv_transpose_backward_data,
    arrays=("dy", "w", "bias", "residual", "out"),
    options=(*_GEOMETRY, "blend", "algorithm"),
    parse=TransposedDataGradientProblem.parse,
    reference=reference.conv,
    expect=sampling.conv,
    algorithms=algorithms.ALGORITHMS,
    **_SHARED,
)

CONV_TRANSPOSE_BACKWARD_WEIGHTS = Primitive(
    function=conv_transpose_backward_weights,
    arrays=("dy", "x", "out"),
    options=("w_shape", *_GEOMETRY, "blend", "algorithm"),
    parse=TransposedWeightGradientProblem.parse,
    reference=lambda problem, dy, x, out: gradient_reference.weight_gradient(problem, x, dy, out),
    expect=sampling.transposed_weight_gradient,
    algorithms=algorithms.TRANSPOSED_WEIGHT_GRADIENT,
    **_SHARED,
)
