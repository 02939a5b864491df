"""The public functions of adaptive pooling, which by default is global."""

from collections.abc import Sequence
from typing import Any

from dnnkit.ops.pool import primitives

OutputSize = int | Sequence[int | None]


def adaptive_max_pool(
    x: Any,
    output_size: OutputSize = 1,
    *,
    propagate_nan: bool = True,
    return_indices: bool = False,
    index_dtype: Any = "int64",
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """`dk.max_pool` with the windows of `dk.adaptive_avg_pool`."""
    options = output_size, propagate_nan, return_indices, index_dtype, blend, algorithm
    return primitives.assemble(ADAPTIVE_MAX_POOL.call((x, out), options))


def adaptive_max_pool_backward(
    dy: Any,
    indices: Any,
    x_shape: Sequence[int],
    *,
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """The gradient of `dk.adaptive_max_pool` for an image of shape `x_shape`. The output's size is that of `dy`."""
    return ADAPTIVE_MAX_POOL_BACKWARD.call((dy, indices, out), (x_shape, blend, algorithm))


def adaptive_avg_pool(
    x: Any,
    output_size: OutputSize = 1,
    *,
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """The means of windows that give `output_size` cells on each spatial axis. The default is global pooling.

    As in PyTorch, window p of an axis runs from floor(p * size / output) to below ceil((p + 1) * size / output).

    output_size: an integer, or one for each axis, where None keeps that axis as it is.
    """
    return ADAPTIVE_AVG_POOL.call((x, out), (output_size, blend, algorithm))


def adaptive_avg_pool_backward(
    dy: Any,
    x_shape: Sequence[int],
    *,
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """The gradient of `dk.adaptive_avg_pool` for an image of shape `x_shape`. The output's size is that of `dy`."""
    return ADAPTIVE_AVG_POOL_BACKWARD.call((dy, out), (x_shape, blend, algorithm))


ADAPTIVE_MAX_POOL = primitives.maximum(adaptive_max_pool, "output_size")
ADAPTIVE_MAX_POOL_BACKWARD = primitives.maximum_backward(adaptive_max_pool_backward)
ADAPTIVE_AVG_POOL = primitives.average(adaptive_avg_pool, "output_size")
ADAPTIVE_AVG_POOL_BACKWARD = primitives.average_backward(adaptive_avg_pool_backward)
