"""Convolution and its transpose. Each is linear in x and in w, so its three directions are each other's gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.core.geometry import is_same
from dnnkit.ops.conv.api import Padding, PerAxis
from dnnkit.torch.functional import shapes
from dnnkit.torch.functional.activations import Layer
from dnnkit.torch.functional.gradients import LAYOUT, Gradient
from dnnkit.torch.functional.layouts import Layout, arranged, layout_of, result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import ACTIVATION, FLAG, GEOMETRY, NAME, PER_AXIS, Kind, Options, without
from dnnkit.torch.functional.recording import save, saved


def conv(
    x: Tensor,
    w: Tensor | dk.Packed,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | dk.Activation | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`dk.conv`, with gradients for `x`, `w`, `bias` and `residual`."""
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return CONV(x, w, bias, residual, **geometry, padding_mode=padding_mode, activation=activation, algorithm=algorithm)


def conv_transpose(
    x: Tensor,
    w: Tensor | dk.Packed,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    activation: str | dk.Activation | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`dk.conv_transpose`, with gradients for `x`, `w` and `bias`."""
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return TRANSPOSE(x, w, bias, **geometry, output_padding=output_padding, activation=activation, algorithm=algorithm)


class _Forward(Layer):
    def __init__(self, name: str, geometry: Options, data: Callable[..., Any], weights: Callable[..., Any]) -> None:
        self.name, self.options = name, geometry | {"activation": ACTIVATION, "algorithm": NAME}
        self.data = _Backward(self, "data", "w", geometry, data)
        self.weights = _Backward(self, "weights", "x", geometry, weights)
        super().__init__()

    def keep(self, ctx: Any, y: Tensor, x: Tensor, w: Any, bias: Any, residual: Any = None) -> None:
        needs = ctx.needs_input_grad
        save(ctx, x if needs[1] else None, w if needs[0] else None, self.needed_for_slope(ctx, y))
        ctx.layouts = needs[0] and layout_of(x), needs[1] and layout_of(w), needs[3] and layout_of(residual)
        ctx.wide_bias = needs[2] and bias.dtype is not y.dtype

    def backward(self, ctx: Any, dy: Tensor) -> Sequence[Any]:
        (x, w, y), (of_x, of_w, of_residual) = saved(ctx), ctx.layouts
        dy, geometry = self.before_activation(ctx, dy, y), without(ctx.options, "activation", "algorithm")
        return (
            self.data.like(of_x, dy, w, geometry),
            self.weights.like(of_w, dy, x, geometry),
            BIAS_GRADIENT(dy, wide=ctx.wide_bias) if ctx.needs_input_grad[2] else None,
            arranged(dy, of_residual) if of_residual else None,
        )[: len(self.tensors)]

    def plain(self, x: Tensor, w: Any, geometry: Options) -> Tensor:
        return self(x, w, *[None] * (len(self.tensors) - 2), **geometry, activation=None, algorithm="auto")


class _Backward(Gradient):
    """The gradient of one factor, from dy and the other factor."""

    def __init__(self, forward: _Forward, of: str, other: str, geometry: Options, kernel: Callable[..., Any]) -> None:
        self.name, self.tensors = f"{forward.name}_backward_{of}", ("Tensor dy", f"Tensor {other}")
        self.options, self._forward, self._kernel = LAYOUT | geometry, forward, kernel
        super().__init__()

    def like(self, layout: Layout | None, dy: Tensor, other: Any, geometry: Options) -> Tensor | None:
        return self(dy, other, shape=layout.shape, strides=layout.strides, **geometry) if layout else None

    def write(self, out: Tensor, dy: Tensor, other: Any, **geometry: Any) -> Tensor:
        return self._kernel(dy, other, out.shape, out=out, **geometry)

    def keep(self, ctx: Any, gradient: Tensor, dy: Tensor, other: Any) -> None:
        needs = ctx.needs_input_grad
        save(ctx, dy if needs[1] else None, other if needs[0] else None)
        ctx.layout = needs[1] and layout_of(other)

    def backward(self, ctx: Any, gradient: Tensor) -> Sequence[Any]:
        (dy, other), forward, geometry = saved(ctx), self._forward, without(ctx.options, *LAYOUT)
        x, w, opposite = (gradient, other, forward.weights) if self is forward.data else (other, gradient, forward.data)
        ddy = forward.plain(x, w, geometry) if ctx.needs_input_grad[0] else None
        return ddy, opposite.like(ctx.layout, dy, gradient, geometry)


class _Conv(_Forward):
    tensors = "Tensor x", "Tensor w", "Tensor? bias", "Tensor? residual"

    def run(self, x: Tensor, w: Any, bias: Tensor | None, residual: Tensor | None, **options: Any) -> Tensor:
        return dk.conv(x, w, bias, residual=residual, **options)

    def predict(self, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, **options: Any) -> Tensor:
        shapes.check(dk.conv, x=x, w=w, bias=bias, residual=residual, **options)
        return result_like(x, shapes.conv_shape(x, w, options))


class _Transpose(_Forward):
    tensors = "Tensor x", "Tensor w", "Tensor? bias"

    def run(self, x: Tensor, w: Any, bias: Tensor | None, **options: Any) -> Tensor:
        return dk.conv_transpose(x, w, bias, **options)

    def predict(self, x: Tensor, w: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        shapes.check(dk.conv_transpose, x=x, w=w, bias=bias, **options)
        if is_same(options["padding"]):
            sizes = [size * stride for size, stride in zip(x.shape[2:], options["stride"])]
        else:
            geometry = [options[name] for name in ("stride", "padding", "dilation", "output_padding")]
            sizes = [
                (size - 1) * stride + (window - 1) * dilation + 1 - sum(padding) + extra
                for size, window, stride, padding, dilation, extra in zip(x.shape[2:], w.shape[2:], *geometry)
            ]
        return result_like(x, (x.shape[0], w.shape[1] * options["groups"], *sizes))


class _BiasGradient(Operator):
    """`wide` is for a float32 bias beside 16-bit images."""

    name, tensors = "conv_backward_bias", ("Tensor dy",)
    options: Mapping[str, Kind] = {"wide": FLAG}

    def run(self, dy: Tensor, *, wide: bool) -> Tensor:
        return dk.conv_backward_bias(dy, out=self.predict(dy, wide=wide))

    def predict(self, dy: Tensor, *, wide: bool) -> Tensor:
        return dy.new_empty(dy.shape[1], dtype=torch.float32 if wide else dy.dtype)

    def keep(self, ctx: Any, dbias: Tensor, dy: Tensor) -> None:
        ctx.shape = dy.shape

    def backward(self, ctx: Any, gradient: Tensor) -> Sequence[Any]:
        return [gradient.view(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape)]


def _transposed_data_gradient(dy: Tensor, w: Any, x_shape: Sequence[int], **options: Any) -> Tensor:
    return dk.conv_transpose_backward_data(dy, w, **options)


BIAS_GRADIENT = _BiasGradient()
CONV = _Conv("conv", GEOMETRY | {"padding_mode": NAME}, dk.conv_backward_data, dk.conv_backward_weights)
TRANSPOSE = _Transpose(
    "conv_transpose",
    GEOMETRY | {"output_padding": PER_AXIS},
    _transposed_data_gradient,
    dk.conv_transpose_backward_weights,
)
