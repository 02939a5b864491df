"""Operators on codes: ONNX's, and those of `com.microsoft` that ONNX Runtime's quantizer writes.

A DequantizeLinear, an operator and a QuantizeLinear are fused into these too. Only then is there an `activation`, or a
float32 bias.
"""

import functools
from typing import Any

import numpy as np

import dnnkit as dk
from dnnkit.core.errors import Unsupported
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.operators import products, quantization
from dnnkit.onnx.operators.convolution import convolve
from dnnkit.onnx.operators.quantization import numbers
from dnnkit.onnx.operators.registry import MICROSOFT, OPERATORS, operator
from dnnkit.onnx.operators.windows import geometry
from dnnkit.ops.arithmetic.quantized import quantized_add


def _scaling(b: Builder, name: str, scale: Value, zero_point: Value) -> dict[str, Any]:
    return {f"{name}_scale": numbers(b, scale), f"{name}_zero_point": numbers(b, zero_point)}


def _result(b: Builder, x: Value, scale: Value, zero_point: Value) -> dict[str, Any]:
    """Without a scale it is float32."""
    if scale is None:
        return {"y_dtype": "float32"}
    return _scaling(b, "y", scale, zero_point) | {"y_dtype": (x if zero_point is None else zero_point).dtype.name}


@operator("ConvInteger")
def conv_integer(
    b: Builder, x: Value, w: Value, x_zero: Value = None, w_zero: Value = None, *, group: int = 1, **window: Any
) -> Value:
    zeros = {"x_zero_point": numbers(b, x_zero), "w_zero_point": numbers(b, w_zero)}
    return convolve(b, dk.integer_conv, x, w, groups=group, **geometry(x.shape[2:], w.shape[2:], **window), **zeros)


@operator("QLinearConv")
def conv(b: Builder, *inputs: Value, group: int = 1, activation: dk.Activation | None = None, **window: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = _padded(inputs, 9)
    options = _scaling(b, "x", x_scale, x_zero) | _scaling(b, "w", w_scale, w_zero) | _result(b, x, y_scale, y_zero)
    options |= geometry(x.shape[2:], w.shape[2:], **window)
    return convolve(b, dk.quantized_conv, x, w, bias, groups=group, activation=activation, **options)


@operator("QLinearMatMul")
def matmul(b: Builder, *inputs: Value, bias: Value = None, activation: dk.Activation | None = None) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = _padded(inputs, 8)
    options = _scaling(b, "a", x_scale, x_zero) | _scaling(b, "b", w_scale, w_zero) | _result(b, x, y_scale, y_zero)
    return b.call(dk.quantized_matmul, x, w, bias, activation=activation, order=(), **options)


@operator(f"{MICROSOFT}QGemm")
def gemm(
    b: Builder,
    *inputs: Value,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: dk.Activation | None = None,
) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, c, *result = _padded(inputs, 9)
    x, w = products.factors(x, w, transA, transB)
    if (bias := products.as_bias(b, c, w.shape[1])) is None and c is not None:
        raise Unsupported(f"its C must be the same for every row, got shape {c.shape}")
    x_scale = b.known(x_scale) * np.float32(alpha)
    return matmul(b, x, x_scale, x_zero, w, w_scale, w_zero, *result, bias=bias, activation=activation)


@operator(f"{MICROSOFT}QLinearAdd")
def add(b: Builder, *inputs: Value, activation: dk.Activation | None = None) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, *result = _padded(inputs, 8)
    options = _scaling(b, "a", x_scale, x_zero) | _scaling(b, "b", y_scale, y_zero) | _result(b, x, *result)
    return b.call(quantized_add, x, y, activation=activation, may_overwrite=(x, y), **options)


def _through_floats(name: str, b: Builder, *inputs: Value, channels_last: int = 0, **attributes: Any) -> Value:
    """The last two inputs are the result's scale and zero point, and each three before them an operand with its own."""
    *operands, scale, zero_point = inputs if len(inputs) % 3 == 2 else (*inputs, None)
    reals = [quantization.dequantize(b, *operands[start : start + 3]) for start in range(0, len(operands), 3)]
    y = OPERATORS[name](b, *(values.moved(each, -1, 1) if channels_last else each for each in reals), **attributes)
    zero_point = np.zeros((), inputs[0].dtype) if zero_point is None else zero_point
    return quantization.quantize(b, values.moved(y, 1, -1) if channels_last else y, scale, zero_point)


OPERATORS.update(
    (f"{MICROSOFT}QLinear{name}", functools.partial(_through_floats, name))
    for name in ("GlobalAveragePool", "AveragePool", "Mul", "Sigmoid", "LeakyRelu")
)


@operator(f"{MICROSOFT}QLinearConcat")
def concat(b: Builder, scale: Value, zero_point: Value, *inputs: Value, axis: int) -> Value:
    return _through_floats("Concat", b, *inputs, scale, zero_point, axis=axis)


@operator(f"{MICROSOFT}QLinearSoftmax")
def softmax(b: Builder, *inputs: Value, axis: int = -1, opset: int = 13) -> Value:
    b.node.opset = opset
    return _through_floats("Softmax", b, *inputs, axis=axis)


def _padded(inputs: tuple[Value, ...], count: int) -> tuple[Value, ...]:
    return *inputs, *[None] * (count - len(inputs))
