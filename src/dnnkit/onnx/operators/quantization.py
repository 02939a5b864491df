"""QuantizeLinear and DequantizeLinear."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import dnnkit as dk
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.integers import ceil_div
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.elements import check_runs, dtype_of, is_floating
from dnnkit.onnx.operators.registry import operator


def numbers(b: Builder, value: Value) -> Any:
    """A scale or a zero point, as a primitive takes it: one number, or a tuple of them. An absent one is 0."""
    if value is None:
        return 0
    check_runs((known := b.known(value)).dtype)
    found = known.astype(np.float64 if is_floating(known.dtype) else np.int64).ravel().tolist()
    return found[0] if len(found) == 1 else tuple(found)


def code_type(zero_point: Value, output_dtype: int = 0) -> np.dtype[Any]:
    return np.dtype(dtype_of(output_dtype) if output_dtype else np.uint8 if zero_point is None else zero_point.dtype)


@operator("QuantizeLinear")
def quantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    """It divides in float32 at least, whatever `precision` allows. `saturate` concerns 8-bit floats."""
    check_runs(dtype := code_type(zero_point, output_dtype))
    if precision and dtype_of(precision) == np.float64:
        x = values.cast(b, x, np.float64)
    x = x if is_floating(x.dtype) else values.cast(b, x, np.float32)
    return _convert(b, dk.quantize, x, scale, zero_point, axis, block_size, dtype=dtype.name)


@operator("DequantizeLinear")
def dequantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero_point: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    check_runs(x.dtype)
    y = _convert(b, dk.dequantize, x, scale, zero_point, axis, block_size)
    return values.cast(b, y, dtype_of(output_dtype) if output_dtype else scale.dtype)


def _convert(
    b: Builder, function: Callable[..., Any], x: Value, scale: Value, zero: Value, axis: int, block: int, **options: Any
) -> Value:
    if scale.size == 1:
        return b.call(function, x, numbers(b, scale), numbers(b, zero), **options)
    axis = values.axis_of(axis, x.ndim)
    if not block:
        return b.call(function, x, numbers(b, scale), numbers(b, zero), axis=axis, **options)

    # Each block becomes a row with a scale of its own. The last is filled up with its last element.
    size, blocks = x.shape[axis], ceil_div(x.shape[axis], block)
    if block < 0 or scale.shape != (*x.shape[:axis], blocks, *x.shape[axis + 1 :]):
        raise InvalidArgument(f"scales of shape {scale.shape} are not for blocks of {block} in shape {x.shape}")
    x, block = values.moved(x, axis, -1), min(block, size)
    filled = values.take(b, x, np.minimum(np.arange(blocks * block), size - 1), x.ndim - 1) if size % block else x
    parameters = (numbers(b, each if each is None else values.moved(each, axis, -1)) for each in (scale, zero))
    rows = b.call(function, values.reshape(b, filled, (math.prod(scale.shape), block)), *parameters, axis=0, **options)
    return values.moved(values.cut(values.reshape(b, rows, filled.shape), x.ndim - 1, 0, size), -1, axis)
