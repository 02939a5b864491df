"""The public functions that turn images into columns, and back."""

from collections.abc import Sequence
from typing import Any

from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.im2col import reference, sampling
from dnnkit.ops.im2col.algorithms import ALGORITHMS, NAMES
from dnnkit.ops.im2col.problem import Col2imProblem, Im2colProblem


def im2col(
    x: Any,
    window: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    pad_value: Any = 0,
    order: str = "gemm",
    algorithm: str = "auto",
    out: Any = None,
) -> Any:
    """Copy out every patch of `x` (N, C, *spatial) that a window covers, over 1 to 3 spatial axes.

    `x` is floating, int8 or uint8, and the geometry is that of `dk.conv`. An image stored group first may have
    dimensions N, G, C/G, *spatial; `window` then has one value for each axis.

    order: "gemm" gives [G, N * positions, taps * C/G], with the channel fastest, and is fastest from channels-last.
        "unfold" gives PyTorch's [N, C * taps, positions], with the channel slowest, and is fastest from contiguous.
    pad_value: what the padding holds. It may change from call to call at little cost.
    out: receives the result, and may have any strides. Without it the result is contiguous.
    """
    return IM2COL.call((x, out), (window, stride, padding, dilation, groups, order, algorithm), (pad_value,))


def col2im(
    columns: Any,
    x_shape: Sequence[int],
    window: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    order: str = "gemm",
    algorithm: str = "auto",
    out: Any = None,
) -> Any:
    """The adjoint of `dk.im2col`: each cell of an image of shape `x_shape` is the sum of the entries copied from it.

    Sums have a fixed order. 16-bit floats are summed in float32 and rounded once. int8 and uint8 are summed in int32
    and saturate once, unless `out` is int32, which receives the exact sums.

    out: receives the result, and may have any strides. Without it the result is channels-last for order="gemm"
        (group first if `x_shape` is N, G, C/G, *spatial), and contiguous for order="unfold".
    """
    return COL2IM.call((columns, out), (x_shape, window, stride, padding, dilation, groups, order, algorithm))


_OPTIONS = ("window", "stride", "padding", "dilation", "groups", "order", "algorithm")

IM2COL = Primitive(
    function=im2col,
    arrays=("x", "out"),
    options=_OPTIONS,
    parameters=("pad_value",),
    may_be_out=(),
    parse=Im2colProblem.parse,
    reference=reference.im2col,
    expect=sampling.im2col,
    algorithms=ALGORITHMS,
    algorithm_names=NAMES,
)
COL2IM = Primitive(
    function=col2im,
    arrays=("columns", "out"),
    options=("x_shape", *_OPTIONS),
    may_be_out=(),
    parse=Col2imProblem.parse,
    reference=reference.col2im,
    expect=sampling.col2im,
    algorithms=ALGORITHMS,
    algorithm_names=NAMES,
)
