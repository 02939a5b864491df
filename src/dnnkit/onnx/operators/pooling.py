"""Pooling, and the means that are poolings of a view."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import dnnkit as dk
from dnnkit.core.geometry import parse_axes, unfitted_axes
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.elements import is_floating, wide
from dnnkit.onnx.operators.registry import operator
from dnnkit.onnx.operators.windows import Sizes, geometry


def _sliding(x: Value, kernel_shape: Sizes, ceil_mode: int, window: dict[str, Any]) -> dict[str, Any]:
    rounds_up = bool(ceil_mode) and window.get("auto_pad", "NOTSET") == "NOTSET"
    options = geometry(x.shape[2:], kernel_shape, **window)
    taps, strides = list(kernel_shape), list(options["stride"])
    for index, axis in enumerate(unfitted_axes(tuple(taps), **options)):
        padded = x.shape[2 + index] + axis.before + axis.after
        if rounds_up and 0 < axis.extent - padded < axis.stride:  # The one window hangs over, and ours must fit.
            taps[index], strides[index] = (padded - 1) // axis.dilation + 1, padded
    return options | {"window": tuple(taps), "stride": tuple(strides), "ceil_mode": rounds_up}


@operator("AveragePool")
def average_pool(
    b: Builder, x: Value, *, kernel_shape: Sizes, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Value:
    options = _sliding(x, kernel_shape, ceil_mode, window)
    # Under ceil_mode, ONNX's reference counts what hangs past the padding, and PyTorch does not. An average that
    # PyTorch could have exported has no dilation, so that decides.
    if count_include_pad and options["ceil_mode"] and max(options["dilation"]) > 1:
        padding = []
        for axis in parse_axes(x.shape[2:], *(options[name] for name in ("window", "stride", "padding", "dilation"))):
            overhang = -(axis.size + axis.before + axis.after - axis.extent) % axis.stride
            starts_inside = axis.output * axis.stride < axis.size + axis.before
            padding.append((axis.before, axis.after + overhang * starts_inside))
        options["padding"] = tuple(padding)
    return b.call(dk.avg_pool, x, **options, count_padding=bool(count_include_pad))


@operator("MaxPool")
def max_pool(
    b: Builder, x: Value, *, kernel_shape: Sizes, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> list[Value]:
    options = _sliding(x, kernel_shape, ceil_mode, window)
    if not b.wants(1):
        return [b.call(dk.max_pool, x, **options)]
    y, indices = b.call_for_several(dk.max_pool, x, **options, return_indices=True, others={1: (None, np.int64)})
    image = x.shape[2:]
    if storage_order:
        b.allow_constant(image, np.int64)
        indices = values.take(b, np.arange(math.prod(image)).reshape(image[::-1]).T.ravel(), indices, 0)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(image))  # Ours count within one.
    return [y, values.combine(b, "add", indices, planes * math.prod(image))]


def reduce(b: Builder, pool: Callable[..., Any], x: Value, axes: Sequence[int]) -> Value:
    """The axes stay, with size 1. They become those of an image, and the others its batch and its channels."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    outer, image = [x.shape[axis] for axis in kept] or [1], [x.shape[axis] for axis in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if 0 in image:
        return values.broadcast(b, np.array(np.nan).astype(x.dtype), shape)
    as_image = (math.prod(outer[:-1]), outer[-1], *(image if 0 < len(image) <= 3 else [math.prod(image)]))
    return values.reshape(b, b.call(pool, values.reshape(b, x.transpose([*kept, *axes]), as_image)), shape)


@operator("GlobalAveragePool")
def global_average(b: Builder, x: Value) -> Value:
    return reduce(b, dk.adaptive_avg_pool, x, range(2, x.ndim))


@operator("GlobalMaxPool")
def global_maximum(b: Builder, x: Value) -> Value:
    return reduce(b, dk.adaptive_max_pool, x, range(2, x.ndim))


@operator("GlobalLpPool")
def global_norm(b: Builder, x: Value, *, p: float = 2) -> Value:
    magnitudes = values.activate(b, values.cast(b, x, wide(x.dtype)), dk.Activation("abs"))
    mean = global_average(b, values.combine(b, "power", magnitudes, p))
    total = values.combine(b, "multiply", mean, math.prod(x.shape[2:]))
    return values.cast(b, values.combine(b, "power", total, 1 / p), x.dtype)


@operator("ReduceMean")
def reduce_mean(b: Builder, x: Value, axes: Value = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    if not (axes := values.reduced_axes(b, axes, x.ndim, noop_with_empty_axes)):
        return x
    mean = reduce(b, dk.adaptive_avg_pool, x if is_floating(x.dtype) else values.cast(b, x, np.float64), axes)
    mean = values.cast(b, mean, x.dtype)
    return mean if keepdims else values.reshape(b, mean, [n for axis, n in enumerate(x.shape) if axis not in axes])
