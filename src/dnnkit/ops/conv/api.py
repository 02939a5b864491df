"""The public functions of convolution."""

from collections.abc import Sequence
from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.conv import algorithms, reference, sampling
from dnnkit.ops.conv.problem import ConvProblem

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    residual: Any = None,
    activation: str | Activation | None = None,
    algorithm: str = "auto",
    out: Any = None,
    blend: Sequence[float] | None = None,
) -> Any:
    """Cross-correlate `x` (N, C, *spatial) with `w` (K, C/groups, *window) over 1 to 3 spatial axes.

    One kernel computes `alpha * activation(conv + bias + residual) + beta * out`, where `blend` is (alpha, beta).
    The result has the kind, type, device and layout of `x`. Channels-last is the fast layout, and weights from
    `dk.pack` are rearranged once instead of on every call.

    padding: an int, one for each axis, a (before, after) pair for each axis (negative crops), "valid" or "same".
    padding_mode: "zeros", "reflect", "replicate" or "circular".
    algorithm: "auto", "direct", "implicit_gemm", "gemm", "winograd", "fft" or "reference". A named one runs or
        raises Unsupported.
    out: receives the result. It may be a view, and may be exactly `residual`; any other overlap is refused.
    """
    return CONV.call(
        (x, w, bias, residual, out), (stride, padding, dilation, groups, padding_mode, activation, blend, algorithm)
    )


CONV = Primitive(
    function=conv,
    arrays=("x", "w", "bias", "residual", "out"),
    options=("stride", "padding", "dilation", "groups", "padding_mode", "activation", "blend", "algorithm"),
    may_be_out=("residual",),
    parse=ConvProblem.parse,
    reference=reference.conv,
    expect=sampling.conv,
    algorithms=algorithms.ALGORITHMS,
    algorithm_names=algorithms.NAMES,
    other_names=algorithms.OTHER_NAMES,
)
