"""The integer primitives, which have no gradients.

A scale or a zero point that is a number, or a list of them, is a constant of the operator. One that is an array goes
in its list of tensors, and is read on the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.core.dtypes import ALL_DTYPES, as_dtype
from dnnkit.dispatch.primitive import PRIMITIVES
from dnnkit.ops.conv.api import Padding, PerAxis
from dnnkit.torch.functional import shapes
from dnnkit.torch.functional.layouts import result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import (
    ACTIVATION,
    DTYPE,
    GEOMETRY,
    INTEGER,
    NAME,
    SCALES,
    ZERO_POINTS,
    Options,
    host_tensor,
    optional,
)
from dnnkit.torch.functional.products import product_shape


def quantize(
    x: Tensor, scale: Any, zero_point: Any, dtype: Any, *, axis: int | None = None, algorithm: str = "auto"
) -> Tensor:
    """`dk.quantize`, as an operator that can be traced. Its result never needs a gradient."""
    return _QUANTIZE.call([x], [scale, zero_point], dtype=dtype, axis=axis, algorithm=algorithm)


def dequantize(q: Tensor, scale: Any, zero_point: Any, *, axis: int | None = None, algorithm: str = "auto") -> Tensor:
    """`dk.dequantize`, as an operator that can be traced. Its result never needs a gradient."""
    return _DEQUANTIZE.call([q], [scale, zero_point], axis=axis, algorithm=algorithm)


def integer_conv(
    x: Tensor,
    w: Tensor | dk.Packed,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    x_zero_point: Any = 0,
    w_zero_point: Any = 0,
    accumulate: str = "int32",
    algorithm: str = "auto",
) -> Tensor:
    """`dk.integer_conv`, as an operator that can be traced. Its result never needs a gradient."""
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "accumulate": accumulate}
    return _INTEGER_CONV.call([x, w], [x_zero_point, w_zero_point], **options, algorithm=algorithm)


def quantized_conv(
    x: Tensor,
    w: Tensor | dk.Packed,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    x_scale: Any,
    x_zero_point: Any,
    w_scale: Any,
    w_zero_point: Any = 0,
    y_scale: Any = None,
    y_zero_point: Any = 0,
    y_dtype: Any = None,
    residual: Tensor | None = None,
    residual_scale: Any = None,
    residual_zero_point: Any = 0,
    activation: str | dk.Activation | None = None,
    accumulate: str = "int32",
    algorithm: str = "auto",
) -> Tensor:
    """`dk.quantized_conv`, as an operator that can be traced. Its result never needs a gradient."""
    return _QUANTIZED_CONV.call(
        [x, w, bias, residual],
        [x_scale, x_zero_point, w_scale, w_zero_point, y_scale, y_zero_point, residual_scale, residual_zero_point],
        **{"stride": stride, "padding": padding, "dilation": dilation, "groups": groups},
        **{"y_dtype": y_dtype, "activation": activation, "accumulate": accumulate, "algorithm": algorithm},
    )


def quantized_matmul(
    a: Tensor,
    b: Tensor | dk.Packed,
    bias: Tensor | None = None,
    *,
    a_scale: Any = None,
    a_zero_point: Any = None,
    b_scale: Any = None,
    b_zero_point: Any = None,
    y_scale: Any = None,
    y_zero_point: Any = 0,
    y_dtype: Any = None,
    residual: Tensor | None = None,
    residual_scale: Any = None,
    residual_zero_point: Any = 0,
    activation: str | dk.Activation | None = None,
    accumulate: str = "int32",
    algorithm: str = "auto",
    x_scale: Any = None,
    x_zero_point: Any = None,
    w_scale: Any = None,
    w_zero_point: Any = None,
) -> Tensor:
    """`dk.quantized_matmul`, as an operator that can be traced. Its result never needs a gradient."""
    of_operands = [a_scale, a_zero_point, b_scale, b_zero_point, x_scale, x_zero_point, w_scale, w_zero_point]
    return _QUANTIZED_MATMUL.call(
        [a, b, bias, residual],
        [*of_operands, y_scale, y_zero_point, residual_scale, residual_zero_point],
        **{"y_dtype": y_dtype, "activation": activation, "accumulate": accumulate, "algorithm": algorithm},
    )


class _Integer(Operator):
    differentiable = 0

    def __init__(self, kernel: Callable[..., Any], tensors: Sequence[str], options: Options, result: Any) -> None:
        """`result` takes the tensors and the options, and gives an uninitialised result."""
        self.name, self.tensors = kernel.__name__, (*tensors, "Tensor?[] parameters")
        self._kernel, self._result, self._parameters = kernel, result, PRIMITIVES[kernel].parameters
        constants = {name: optional(SCALES if name.endswith("scale") else ZERO_POINTS) for name in self._parameters}
        self.options, self.read_on_host = constants | options | {"algorithm": NAME}, slice(len(tensors), None)
        super().__init__()

    def call(self, tensors: Sequence[Any], parameters: Sequence[Any], **options: Any) -> Tensor:
        """`parameters` are in the primitive's order."""
        arrays = []
        for name, value in zip(self._parameters, parameters):
            array = host_tensor(name, value, "numbers") if isinstance(value, np.ndarray) else value
            arrays.append(array if isinstance(array, Tensor) else None)
            options[name] = None if isinstance(array, Tensor) else value
        return self(*tensors, *arrays, **options)

    def _by_name(self, tensors: Sequence[Any], options: Options) -> dict[str, Any]:
        named = zip((*self.tensor_names[:-1], *self._parameters), tensors)
        return options | {name: tensor for name, tensor in named if tensor is not None or name not in options}

    def run(self, *tensors: Any, **options: Any) -> Tensor:
        with torch.no_grad():
            return self._kernel(**self._by_name(tensors, options))

    def predict(self, *tensors: Any, **options: Any) -> Tensor:
        shapes.check(self._kernel, **self._by_name(tensors, options))
        return self._result(tensors, options)


def _type(spelling: Any, default: torch.dtype) -> torch.dtype:
    return default if spelling is None else as_dtype("the type", spelling, ALL_DTYPES.values()).torch


def _converted(tensors: Sequence[Any], options: Options) -> Tensor:
    return result_like(tensors[0], dtype=_type(options.get("dtype"), torch.float32))


def _convolved(tensors: Sequence[Any], options: Options) -> Tensor:
    x, w = tensors[:2]
    return result_like(x, shapes.conv_shape(x, w, options), dtype=_type(options.get("y_dtype", "int32"), x.dtype))


def _multiplied(tensors: Sequence[Any], options: Options) -> Tensor:
    a, b = tensors[:2]
    return a.new_empty(product_shape(a, b), dtype=_type(options["y_dtype"], a.dtype))


_ADDED = "Tensor? bias", "Tensor? residual"
_REQUANTIZING = {"y_dtype": optional(DTYPE), "activation": ACTIVATION, "accumulate": NAME}

_QUANTIZE = _Integer(dk.quantize, ["Tensor x"], {"dtype": DTYPE, "axis": optional(INTEGER)}, _converted)
_DEQUANTIZE = _Integer(dk.dequantize, ["Tensor q"], {"axis": optional(INTEGER)}, _converted)
_INTEGER_CONV = _Integer(dk.integer_conv, ["Tensor x", "Tensor w"], GEOMETRY | {"accumulate": NAME}, _convolved)
_QUANTIZED_CONV = _Integer(dk.quantized_conv, ["Tensor x", "Tensor w", *_ADDED], GEOMETRY | _REQUANTIZING, _convolved)
_QUANTIZED_MATMUL = _Integer(dk.quantized_matmul, ["Tensor a", "Tensor b", *_ADDED], _REQUANTIZING, _multiplied)
