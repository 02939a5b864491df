"""OpenVINO in int8. The model is made of its own operators: it crashes on some ONNX models with grouped layers."""

from dataclasses import replace
from typing import Any

import numpy as np

from dnnkit.core.activation import Activation
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.errors import Unsupported
from dnnkit.dispatch import data
from dnnkit.ops.quantized.problem import QuantizedProblem
from dnnkit.profiler.peers import INT8_PRODUCTS, openvino_requests
from dnnkit.profiler.peers.openvino_requests import TYPES, openvino
from dnnkit.profiler.primitives.codes import RequantizedProduct
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload
from dnnkit.profiler.primitives.quantized_matmul import QuantizedMatmulWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = openvino_requests.VERSION
ops = openvino.opset13

Asked = IntegerConvWorkload | QuantizedMatmulWorkload


def pinned(workload: Asked, arrays: Arrays) -> Contender:
    return _contender("pinned", workload, arrays)


def unpinned(workload: Asked, arrays: Arrays) -> Contender:
    return _contender("unpinned", workload, arrays)


CONFIGURATIONS = dict.fromkeys(INT8_PRODUCTS, (pinned, unpinned))


def _contender(variant: str, asked: Asked, arrays: Arrays) -> Contender:
    """An array enters and leaves as it lies in memory, through a Transpose that the plugin folds away."""
    workload = asked.requantized
    result = workload.problem.out
    if any(dtype and dtype.size > 1 and dtype != FLOAT32 for dtype in (result.dtype, workload.residual)):
        raise Unsupported("takes only codes and float32 for y and the residual")
    if isinstance(workload, QuantizedMatmulWorkload) and (len(workload.input) < 2 or len(workload.weight) != 2):
        raise Unsupported("is raced only on matrices a and one matrix b")

    writes_out, order = result == asked.problem.out, result.order
    out = arrays["out"] if writes_out else data.empty(result)
    given = {"x": arrays[workload.primitive.arrays[0]], "residual": arrays.get("residual")}
    tensors = {name: array.transpose(order) for name, array in given.items() if array is not None}
    inputs = {name: ops.parameter(array.shape, TYPES[array.dtype.name], name=name) for name, array in tensors.items()}
    y = _layer(workload, arrays, {name: ops.transpose(node, np.argsort(order)) for name, node in inputs.items()})
    y = ops.transpose(y, np.array(order))
    y.output(0).get_tensor().set_names({"y"})

    compiled = openvino_requests.compiled(openvino.Model([y], list(inputs.values())), pinning=variant == "pinned")
    _check_runs_in_int8(compiled)
    call = openvino_requests.bound(compiled, tensors | {"y": out.transpose(order)})
    return Contender(variant, call, writes_out=writes_out, read=lambda _: out, solves=workload, own_rounding=True)


def _layer(workload: RequantizedProduct, arrays: Arrays, inputs: dict[str, Any]) -> Any:
    problem, given, dtype = workload.problem, workload.parameters, workload.problem.out.dtype
    x = _real(inputs["x"], workload.x_dtype, given["x_scale"], workload.x_zero_point)
    if isinstance(problem, QuantizedProblem):
        y, spatial_rank = _convolved(problem, x, _real_weights(workload, arrays["w"])), len(problem.axes)
    else:
        y, spatial_rank = ops.matmul(x, _real_weights(workload, arrays["b"].T), False, True), 0
    if (bias := workload.real_bias(arrays)) is not None:
        y = ops.add(y, bias.reshape(1, -1, *(1,) * spatial_rank))
    if workload.residual:
        encoding = given["residual_scale"], given["residual_zero_point"]
        y = ops.add(y, _real(inputs["residual"], workload.residual, *encoding))
    y = _activated(y, workload.activation or Activation("identity"))
    if not dtype.is_integer:
        return y
    limits = *_limits(dtype, given["y_scale"], given["y_zero_point"]), *_limits(dtype)
    return ops.convert(ops.fake_quantize(y, *limits, 256), TYPES[dtype.name])


def _convolved(problem: QuantizedProblem, x: Any, w: Any) -> Any:
    axes = [replace(axis, after=axis.before) if axis.pads_evenly else axis for axis in problem.axes]
    if any(min(axis.before, axis.after) < 0 for axis in axes):
        raise Unsupported("has no negative padding")
    geometry = ([getattr(axis, name) for axis in axes] for name in ("stride", "before", "after", "dilation"))
    if problem.groups == 1:
        return ops.convolution(x, w, *geometry)
    by_group = np.array([problem.groups, problem.group_outputs, *problem.w.shape[1:]])
    return ops.group_convolution(x, ops.reshape(w, by_group, special_zero=False), *geometry)


def _real(codes: Any, dtype: DType, scale: float, zero_point: int) -> Any:
    """A FakeQuantize that changes no code. Without one, OpenVINO would not use its integer kernels."""
    if not dtype.is_integer:
        return codes
    return ops.fake_quantize(ops.convert(codes, "f32"), *_limits(dtype), *_limits(dtype, scale, zero_point), 256)


def _real_weights(workload: RequantizedProduct, codes: np.ndarray) -> Any:
    scales = workload.parameters["w_scale"].reshape(-1, *(1,) * (codes.ndim - 1))
    w = ops.convert(ops.constant(np.ascontiguousarray(codes)), "f32")
    if workload.w_zero_point:
        w = ops.subtract(w, ops.convert(ops.constant(np.full(scales.shape, workload.w_zero_point, codes.dtype)), "f32"))
    return ops.multiply(w, scales)


def _limits(dtype: DType, scale: float = 1, zero_point: int = 0) -> list[np.float32]:
    """What the lowest and the highest code stand for."""
    return [np.float32((code - zero_point) * scale) for code in dtype.limits]


def _activated(y: Any, activation: Activation) -> Any:
    name = activation.name
    if name in ("clip", "clipped_relu"):
        return ops.clamp(y, *(activation.parameters if name == "clip" else (0, activation.alpha)))
    plain = {"relu": ops.relu, "sigmoid": ops.sigmoid, "hardswish": ops.hswish, "silu": ops.swish}
    if name in plain:
        return plain[name](y)
    if name != "identity":
        raise Unsupported(f"is not raced in int8 with {activation}")
    return y


def _check_runs_in_int8(compiled: Any) -> None:
    """Where it finds no integer kernel, it silently computes in floating point."""
    facts = (node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops())
    products = ("Convolution", "FullyConnected", "MatMul")
    types = {each["runtimePrecision"].astype(str) for each in facts if each["layerType"].astype(str) in products}
    if not types or not types <= {"u8", "i8"}:
        raise Unsupported("would not compute this layer in int8")
