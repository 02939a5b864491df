"""Constants, and the arithmetic that exporters do on shapes. It runs in NumPy, once for each shape of the inputs."""

import functools
import math
from typing import Any

import numpy as np

from dnnkit.core.errors import Unsupported
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.operators.registry import OPERATORS, operator

_ELEMENTWISE: dict[str, Any] = {
    **{"Equal": np.equal, "Less": np.less, "Greater": np.greater, "Where": np.where},
    **{"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or, "Floor": np.floor, "Ceil": np.ceil},
}
SHAPE_ARITHMETIC = frozenset({*_ELEMENTWISE, "Mod", "Range", "ReduceProd"})  # which no kernel does on other values


@operator("Constant")
def constant(b: Builder, **attributes: Any) -> Value:
    ((kind, value),) = attributes.items()
    if "string" in kind:
        raise Unsupported("no kernel takes strings")
    return np.asarray(value, np.float32 if "float" in kind else np.int64 if "int" in kind else None)


@operator("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Value, *, value: Any = None) -> Value:
    return values.broadcast(b, np.zeros((), np.float32) if value is None else value.reshape(()), b.integers(shape))


@operator("Shape")
def shape(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size(b: Builder, x: Value) -> Value:
    return np.array(math.prod(x.shape), np.int64)


@operator("Range")
def counted(b: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (b.known(each).item() for each in (start, limit, delta))
    b.allow_constant([count := max(math.ceil((last - first) / step), 0)], np.float64)
    return (first + np.arange(count) * step).astype(start.dtype)


@operator("Mod")
def remainder(b: Builder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return _elementwise(np.fmod if fmod else np.mod, b, x, y)


@operator("ReduceProd")
def product(b: Builder, x: Value, axes: Value = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    reduced = tuple(values.reduced_axes(b, axes, x.ndim, noop_with_empty_axes))
    return np.prod(b.known(x), reduced, x.dtype, keepdims=bool(keepdims))


def _elementwise(function: Any, b: Builder, *inputs: Value) -> Value:
    b.allow_constant(np.broadcast_shapes(*(each.shape for each in inputs)), inputs[-1].dtype)
    return function(*map(b.known, inputs))


OPERATORS.update({name: functools.partial(_elementwise, function) for name, function in _ELEMENTWISE.items()})
