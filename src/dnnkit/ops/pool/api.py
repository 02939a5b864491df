"""The public functions of pooling with a sliding window."""

from collections.abc import Sequence
from typing import Any

from dnnkit.ops.pool import primitives

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[PerAxis]


def max_pool(
    x: Any,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    propagate_nan: bool = True,
    return_indices: bool = False,
    index_dtype: Any = "int64",
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """The largest value in each window of `x` (N, C, *spatial), over 1 to 3 axes. `x` is floating, int8 or uint8.

    The geometry is that of `dk.conv`. Padding never wins: a window with no cell of `x` gives the type's lowest finite
    value, and index -1.

    stride: by default, the window.
    ceil_mode: a last window may hang over the end, but none starts in the padding after the image.
    propagate_nan: a window with a NaN gives NaN. If False, NaN counts as -inf.
    return_indices: gives (y, indices). An index is flat within one N, C plane, and the first of equal values wins.
    index_dtype: int64 or int32.
    """
    options = window, stride, padding, dilation, ceil_mode, propagate_nan, return_indices, index_dtype, blend, algorithm
    return primitives.assemble(MAX_POOL.call((x, out), options))


def max_pool_backward(
    dy: Any,
    indices: Any,
    x_shape: Sequence[int],
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """Each cell of an image of shape `x_shape` sums, in a fixed order, the `dy` of the windows that chose it.

    indices: from `dk.max_pool`, as int64 or int32. One that is not a cell of its window is ignored.
    """
    options = x_shape, window, stride, padding, dilation, ceil_mode, blend, algorithm
    return MAX_POOL_BACKWARD.call((dy, indices, out), options)


def avg_pool(
    x: Any,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """The mean of each window, placed as in `dk.max_pool`. A window with no cell of `x` gives 0.

    count_padding: whether the padding counts, as zeros. What `ceil_mode` adds beyond the padding never does.
    """
    return AVG_POOL.call((x, out), (window, stride, padding, dilation, ceil_mode, count_padding, blend, algorithm))


def avg_pool_backward(
    dy: Any,
    x_shape: Sequence[int],
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """The gradient of `dk.avg_pool` for an image of shape `x_shape`, summed in a fixed order."""
    options = x_shape, window, stride, padding, dilation, ceil_mode, count_padding, blend, algorithm
    return AVG_POOL_BACKWARD.call((dy, out), options)


_GEOMETRY = "window", "stride", "padding", "dilation", "ceil_mode"

MAX_POOL = primitives.maximum(max_pool, *_GEOMETRY)
MAX_POOL_BACKWARD = primitives.maximum_backward(max_pool_backward, *_GEOMETRY)
AVG_POOL = primitives.average(avg_pool, *_GEOMETRY, "count_padding")
AVG_POOL_BACKWARD = primitives.average_backward(avg_pool_backward, *_GEOMETRY, "count_padding")
