"""Arithmetic with broadcasting. The attribute `activation` comes from fusing."""

import functools

import numpy as np

import dnnkit as dk
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.elements import is_floating
from dnnkit.onnx.operators.registry import OPERATORS, operator
from dnnkit.onnx.tensors import Tensor
from dnnkit.onnx.values import activate, cast, combine

OPERATIONS = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"},
    **{"Sum": "add", "Max": "maximum", "Min": "minimum"},
}


def _folded_left(operation: str, b: Builder, *inputs: Value, activation: dk.Activation | None = None) -> Value:
    *others, last = inputs
    if not others:
        return activate(b, last, activation)
    return combine(b, operation, functools.reduce(functools.partial(combine, b, operation), others), last, activation)


OPERATORS.update({name: functools.partial(_folded_left, operation) for name, operation in OPERATIONS.items()})


@operator("Mean")
def mean(b: Builder, *inputs: Value) -> Value:
    return combine(b, "divide", _folded_left("add", b, *inputs), len(inputs))


@operator("PRelu")
def prelu(b: Builder, x: Value, slope: Value) -> Value:
    return combine(b, "prelu", x, slope)


@operator("Neg")
def negative(b: Builder, x: Value) -> Value:
    return combine(b, "multiply", x, -1)


@operator("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return combine(b, "divide", np.ones((), x.dtype), x)


@operator("Sqrt")
def square_root(b: Builder, x: Value) -> Value:
    return combine(b, "power", combine(b, "maximum", x, -1), 0.5)  # The power of -inf is inf, and its root NaN.


@operator("Pow")
def power(b: Builder, x: Value, exponent: Value) -> Value:
    if not isinstance(exponent, Tensor) and exponent.size == 1 and exponent.ndim <= x.ndim and exponent.item() == 2:
        return combine(b, "multiply", x, x)
    if is_floating(x.dtype):
        return combine(b, "power", x, cast(b, exponent, x.dtype))
    real = combine(b, "power", cast(b, x, np.float64), cast(b, exponent, np.float64))
    return cast(b, combine(b, "multiply", real, 1 + 2.0**-38), x.dtype)  # or 8.999... would be cut to 8
