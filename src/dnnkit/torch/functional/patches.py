"""im2col and col2im, each of which is the other's gradient."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

import dnnkit as dk
from dnnkit.core.geometry import Axis
from dnnkit.ops.conv.api import Padding, PerAxis
from dnnkit.ops.im2col.problem import Patches
from dnnkit.torch.functional import shapes
from dnnkit.torch.functional.gradients import LAYOUT, Gradient
from dnnkit.torch.functional.layouts import arranged, layout_of, result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import GEOMETRY, NAME, PER_AXIS, REAL, SIZES, Options, is_sequence

_PATCHES = {"window": PER_AXIS} | GEOMETRY | {"order": NAME}


def im2col(
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    pad_value: float = 0,
    order: str = "gemm",
    algorithm: str = "auto",
) -> Tensor:
    """`dk.im2col`, with a gradient."""
    places = {"window": window, "stride": stride, "padding": padding, "dilation": dilation}
    return _IM2COL(x, **places, groups=groups, order=order, pad_value=pad_value, algorithm=algorithm)


def col2im(
    columns: Tensor,
    x_shape: Sequence[int],
    window: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    order: str = "gemm",
    algorithm: str = "auto",
) -> Tensor:
    """`dk.col2im`, with a gradient."""
    places = {"window": window, "stride": stride, "padding": padding, "dilation": dilation}
    return _COL2IM(columns, x_shape=x_shape, **places, groups=groups, order=order, algorithm=algorithm)


def _patches(options: Options) -> Options:
    return {name: options[name] for name in _PATCHES}


def _spatial_rank(dimensions: int, options: Options) -> int:
    return len(options["window"]) if is_sequence(options["window"]) else dimensions - 2


class _Im2col(Operator):
    name, tensors = "im2col", ("Tensor x",)
    options = _PATCHES | {"pad_value": REAL, "algorithm": NAME}

    def spatial_rank(self, tensors: Sequence[Any], options: Options) -> int:
        return _spatial_rank(tensors[0].dim(), options)

    def run(self, x: Tensor, **options: Any) -> Tensor:
        return dk.im2col(x, **options)

    def predict(self, x: Tensor, **options: Any) -> Tensor:
        shapes.check(dk.im2col, x=x, **options)
        window, rank = options["window"], len(options["window"])
        positions = math.prod(shapes.window_counts(x.shape[-rank:], window, options))
        values = math.prod(x.shape[1:-rank]) * math.prod(window)
        if options["order"] == "unfold":
            return x.new_empty(x.shape[0], values, positions)
        groups = x.shape[1] if x.dim() == rank + 3 else options["groups"]
        return x.new_empty(groups, x.shape[0] * positions, values // groups)

    def keep(self, ctx: Any, columns: Tensor, x: Tensor) -> None:
        ctx.layout = layout_of(x)

    def backward(self, ctx: Any, dy: Tensor) -> Sequence[Any]:
        return [_IM2COL_BACKWARD(dy, shape=ctx.layout.shape, strides=ctx.layout.strides, **_patches(ctx.options))]


class _Summing(Operator):
    """What the two operators that add columns up share."""

    tensors = ("Tensor columns",)

    def spatial_rank(self, tensors: Sequence[Any], options: Options) -> int:
        shape = options["x_shape" if "x_shape" in options else "shape"]
        return _spatial_rank(len(shape) if is_sequence(shape) else 0, options)

    def keep(self, ctx: Any, x: Tensor, columns: Tensor) -> None:
        ctx.layout = layout_of(columns)

    def backward(self, ctx: Any, dx: Tensor) -> Sequence[Any]:
        return [arranged(im2col(dx, **_patches(ctx.options)), ctx.layout)]


class _Col2im(_Summing):
    name = "col2im"
    options = {"x_shape": SIZES} | _PATCHES | {"algorithm": NAME}

    def run(self, columns: Tensor, **options: Any) -> Tensor:
        return dk.col2im(columns, **options)

    def predict(self, columns: Tensor, **options: Any) -> Tensor:
        shapes.check(dk.col2im, columns=columns, **options)
        patches = Patches(options["x_shape"], (Axis(),) * len(options["window"]), options["groups"], options["order"])
        return result_like(columns, options["x_shape"], order=patches.image_order)


class _Im2colBackward(_Summing, Gradient):
    name = "im2col_backward"
    options = LAYOUT | _PATCHES

    def write(self, out: Tensor, columns: Tensor, **patches: Any) -> Tensor:
        return dk.col2im(columns, out.shape, out=out, **patches)


_IM2COL, _COL2IM, _IM2COL_BACKWARD = _Im2col(), _Col2im(), _Im2colBackward()
