"""Convolution, its transpose and Col2Im. `residual`, `zeros_around` and `activation` come from fusing."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import dnnkit as dk
from dnnkit.core.geometry import parse_axes
from dnnkit.core.spec import channels_last_order
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.operators.movement import pad
from dnnkit.onnx.operators.registry import operator
from dnnkit.onnx.operators.windows import Sizes, geometry


def convolve(b: Builder, function: Callable[..., Any], x: Value, w: Value, *others: Value, **options: Any) -> Value:
    return b.call(function, b.channels_last(x), w, *others, order=channels_last_order(x.ndim), **options)


@operator("Conv")
def conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value = None,
    residual: Value = None,
    zeros_around: Value = None,
    *,
    group: int = 1,
    activation: dk.Activation | None = None,
    **window: Any,
) -> Value:
    if zeros_around is not None:
        pairs = np.reshape(b.integers(zeros_around), (2, x.ndim))
        if pairs[:, :2].any() or pairs.min() < 0 or window.get("auto_pad", "").startswith("SAME"):
            x = pad(b, x, zeros_around)
        else:
            own = window.get("pads") if window.pop("auto_pad", "") != "VALID" else None
            window["pads"] = (pairs[:, 2:].ravel() + (own or 0)).tolist()
    places = geometry(x.shape[2:], w.shape[2:], **window)
    shape = (x.shape[0], w.shape[0], *(axis.output for axis in parse_axes(x.shape[2:], w.shape[2:], **places)))
    if residual is not None and residual.shape != shape:
        return values.combine(b, "add", convolve(b, dk.conv, x, w, bias, groups=group, **places), residual, activation)
    epilogue = {"residual": residual, "activation": activation, "may_overwrite": [residual]}
    return convolve(b, dk.conv, x, w, bias, groups=group, **places, **epilogue)


@operator("ConvTranspose")
def conv_transpose(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value = None,
    *,
    group: int = 1,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    auto_pad: str = "NOTSET",
    activation: dk.Activation | None = None,
    **window: Any,
) -> Value:
    image, is_same = x.shape[2:], auto_pad.startswith("SAME")
    places, padding = geometry(image, w.shape[2:], auto_pad=auto_pad * (not is_same), **window), []
    for axis, (size, stride, (before, after)) in enumerate(zip(image, places["stride"], places["padding"])):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or is_same:
            wanted = output_shape[axis - len(image)] if output_shape else size * stride
            total = (size - 1) * stride + (w.shape[2 + axis] - 1) * places["dilation"][axis] + 1 + extra - wanted
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        padding.append((before, after - extra))  # A negative one adds cells.
    places["padding"] = tuple(padding)
    return convolve(b, dk.conv_transpose, x, w, bias, groups=group, activation=activation, **places)


@operator("Col2Im")
def col2im(b: Builder, columns: Value, image_shape: Value, block_shape: Value, **window: Any) -> Value:
    image, block = b.integers(image_shape), tuple(b.integers(block_shape))
    shape = (columns.shape[0], columns.shape[1] // math.prod(block), *image)
    places = geometry(image, block, **window) | {"order": "unfold"}
    if len(image) <= 3:
        return b.call(dk.col2im, columns, shape, block, order=tuple(range(len(shape))), options=places)
    # One axis at a time, from the last: its taps and positions become cells, and all else counts as the batch.
    counts = [axis.output for axis in parse_axes(tuple(image), block, **geometry(image, block, **window))]
    x = values.reshape(b, columns, (*shape[:2], *block, *counts))
    for axis in reversed(range(len(image))):
        x = values.moved(values.moved(x, 2 + axis, -1), 2 + 2 * axis, -1)
        rest, one = (
            x.shape[:-2],
            {name: each if name == "order" else each[axis : axis + 1] for name, each in places.items()},
        )
        rows = values.reshape(b, x, (math.prod(rest), *x.shape[-2:]))
        cells = b.call(dk.col2im, rows, (rows.shape[0], 1, image[axis]), block[axis], options=one)
        x = values.moved(values.reshape(b, cells, (*rest, image[axis])), -1, 2 + 2 * axis)
    return x
