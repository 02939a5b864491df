"""Max and average pooling, with sliding or adaptive windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.core.dtypes import as_dtype
from dnnkit.ops.pool.adaptive_api import OutputSize
from dnnkit.ops.pool.api import Padding, PerAxis
from dnnkit.ops.pool.primitives import Maxima
from dnnkit.ops.pool.problem import INDEX_TYPES
from dnnkit.torch.functional import autocast, shapes
from dnnkit.torch.functional.gradients import LAYOUT, Gradient
from dnnkit.torch.functional.layouts import layout_of, result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import (
    DTYPE,
    FLAG,
    NAME,
    PER_AXIS,
    SIZES,
    WINDOW_PLACES,
    Options,
    is_sequence,
    optional,
    without,
)


def max_pool(
    x: Tensor,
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
) -> Tensor | Maxima:
    """`dk.max_pool`, with a gradient. It saves only indices, as int32 unless the caller asks for them."""
    geometry = {"window": window, "stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return _maxima(_MAX, x, geometry, propagate_nan, return_indices, index_dtype, algorithm)


def adaptive_max_pool(
    x: Tensor,
    output_size: OutputSize = 1,
    *,
    propagate_nan: bool = True,
    return_indices: bool = False,
    index_dtype: Any = "int64",
    algorithm: str = "auto",
) -> Tensor | Maxima:
    """`dk.adaptive_max_pool`, with a gradient."""
    geometry = {"output_size": _output_sizes(x, output_size)}
    return _maxima(_ADAPTIVE_MAX, x, geometry, propagate_nan, return_indices, index_dtype, algorithm)


def avg_pool(
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
    algorithm: str = "auto",
) -> Tensor:
    """`dk.avg_pool`, with a gradient. It saves nothing."""
    places = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return _AVERAGE(x, window=window, **places, count_padding=count_padding, algorithm=algorithm)


def adaptive_avg_pool(x: Tensor, output_size: OutputSize = 1, *, algorithm: str = "auto") -> Tensor:
    """`dk.adaptive_avg_pool`, with a gradient. It saves nothing."""
    return _ADAPTIVE_AVERAGE(x, output_size=_output_sizes(x, output_size), algorithm=algorithm)


def narrowest_index_type(x: Tensor) -> str:
    return "int32" if math.prod(x.shape[2:]) < 2**31 else "int64"


def _maxima(
    operator: Operator, x: Tensor, geometry: Options, propagate_nan: bool, wanted: bool, dtype: Any, algorithm: str
) -> Tensor | Maxima:
    y, indices = operator(
        x, **geometry, propagate_nan=propagate_nan, return_indices=wanted, index_dtype=dtype, algorithm=algorithm
    )
    return Maxima(y, indices) if wanted else y


def _output_sizes(x: Tensor, wanted: Any) -> Any:
    """One for each axis. What is wrong is left for the primitive to name."""
    if not isinstance(x, Tensor):
        return wanted
    if not is_sequence(wanted):
        return (wanted,) * (x.dim() - 2)
    if len(wanted) != x.dim() - 2:
        return wanted
    return tuple(x.shape[2 + axis] if each is None else each for axis, each in enumerate(wanted))


class _Pool(Operator):
    tensors = ("Tensor x",)

    def __init__(self, kernel: Callable[..., Any], geometry: Options, own: Options, gradient: "_Backward") -> None:
        self.name, self.options = kernel.__name__, geometry | own | {"algorithm": NAME}
        self._kernel, self._gradient = kernel, gradient
        super().__init__()

    def run(self, x: Tensor, **options: Any) -> Any:
        return self._kernel(x, **options)

    def predict(self, x: Tensor, **options: Any) -> Any:
        shapes.check(self._kernel, x=x, **options)
        sizes = options.get("output_size") or shapes.window_counts(
            x.shape[2:], options["window"], options, ceil_mode=options["ceil_mode"]
        )
        return result_like(x, (*x.shape[:2], *sizes))

    def cast(self, device: str, tensors: Sequence[Any], options: Options) -> Sequence[Any]:
        is_cpu_volume = device == "cpu" and tensors[0].dim() == 5
        return [autocast.cast(tensors[0], torch.float32)] if is_cpu_volume else tensors

    def keep(self, ctx: Any, results: Any, x: Tensor) -> None:
        ctx.layout = layout_of(x)

    def backward(self, ctx: Any, dy: Tensor) -> Sequence[Any]:
        layout, gradient = ctx.layout, self._gradient
        geometry = {name: ctx.options[name] for name in gradient.options if name not in LAYOUT}
        return [gradient(dy, *ctx.saved_tensors, shape=layout.shape, strides=layout.strides, **geometry)]


class _MaxPool(_Pool):
    results = "(Tensor, Tensor)"

    def run(self, x: Tensor, **options: Any) -> Any:
        results = self._kernel(x, **options)
        return tuple(results) if options["return_indices"] else (results, None)

    def predict(self, x: Tensor, **options: Any) -> Any:
        y, dtype = super().predict(x, **options), as_dtype("index_dtype", options["index_dtype"], INDEX_TYPES)
        return y, result_like(x, y.shape, dtype=dtype.torch) if options["return_indices"] else None

    def recorded_as(self, tensors: Sequence[Any], options: Options) -> Any:
        if options["return_indices"] is not False:
            return None
        dtype = narrowest_index_type(tensors[0])
        return self(*tensors, **options | {"return_indices": True, "index_dtype": dtype})[0], None

    def keep(self, ctx: Any, results: Any, x: Tensor) -> None:
        super().keep(ctx, results, x)
        ctx.save_for_backward(results[1])


class _Backward(Gradient):
    tensors: tuple[str, ...] = ("Tensor dy", "Tensor indices")

    def __init__(self, kernel: Callable[..., Any], geometry: Options) -> None:
        self.name, self.options, self._kernel = kernel.__name__, LAYOUT | geometry, kernel
        super().__init__()

    def write(self, out: Tensor, *tensors: Tensor, **geometry: Any) -> Tensor:
        return self._kernel(*tensors, out.shape, out=out, **geometry)


class _AverageBackward(_Backward):
    tensors = ("Tensor dy",)

    def keep(self, ctx: Any, dx: Tensor, dy: Tensor) -> None:
        ctx.sizes = dy.shape[2:]

    def backward(self, ctx: Any, ddx: Tensor) -> Sequence[Any]:
        geometry = without(ctx.options, *LAYOUT)
        return [avg_pool(ddx, **geometry) if geometry else adaptive_avg_pool(ddx, ctx.sizes)]


_SLIDING = {"window": PER_AXIS} | WINDOW_PLACES | {"stride": optional(PER_AXIS), "ceil_mode": FLAG}
_ADAPTIVE = {"output_size": SIZES}
_OF_MAXIMA = {"propagate_nan": FLAG, "return_indices": FLAG, "index_dtype": DTYPE}
_COUNTED = _SLIDING | {"count_padding": FLAG}

_MAX = _MaxPool(dk.max_pool, _SLIDING, _OF_MAXIMA, _Backward(dk.max_pool_backward, _SLIDING))
_ADAPTIVE_MAX = _MaxPool(dk.adaptive_max_pool, _ADAPTIVE, _OF_MAXIMA, _Backward(dk.adaptive_max_pool_backward, {}))
_AVERAGE = _Pool(dk.avg_pool, _COUNTED, {}, _AverageBackward(dk.avg_pool_backward, _COUNTED))
_ADAPTIVE_AVERAGE = _Pool(dk.adaptive_avg_pool, _ADAPTIVE, {}, _AverageBackward(dk.adaptive_avg_pool_backward, {}))
