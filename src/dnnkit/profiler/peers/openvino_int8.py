"""OpenVINO in int8. The model is made of its own operators: it crashes on some ONNX models with grouped layers."""

from typing import Any

import numpy as np

from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.errors import Unsupported
from dnnkit.profiler import data
from dnnkit.profiler.peers import openvino_requests
from dnnkit.profiler.peers.openvino_requests import TYPES, openvino
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload, QuantizedConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = openvino_requests.VERSION
ops = openvino.opset13


def pinned(workload: IntegerConvWorkload, arrays: Arrays) -> Contender:
    return _contender("pinned", workload, arrays)


def unpinned(workload: IntegerConvWorkload, arrays: Arrays) -> Contender:
    return _contender("unpinned", workload, arrays)


CONFIGURATIONS = {"quantized_conv": (pinned, unpinned), "integer_conv": (pinned, unpinned)}


def _contender(variant: str, asked: IntegerConvWorkload, arrays: Arrays) -> Contender:
    workload = asked.requantized
    problem = workload.problem
    if any(spec.dtype.size > 1 and spec.dtype != FLOAT32 for spec in (problem.out, problem.residual) if spec):
        raise Unsupported("takes only codes and float32 for y and the residual")
    same_result = problem.out == asked.problem.out
    out, order = arrays["out"] if same_result else data.empty(problem.out), problem.out.order
    tensors = {name: arrays[name].transpose(order) for name in ("x", "residual") if name in arrays}
    inputs = {name: ops.parameter(array.shape, TYPES[array.dtype.name], name=name) for name, array in tensors.items()}
    y = _layer(workload, arrays, {name: ops.transpose(node, np.argsort(order)) for name, node in inputs.items()})
    y = ops.transpose(y, np.array(order))
    y.output(0).get_tensor().set_names({"y"})

    compiled = openvino_requests.compiled(openvino.Model([y], list(inputs.values())), pinning=variant == "pinned")
    _check_runs_in_int8(compiled)
    return Contender(
        variant if workload == asked else f"{variant}, requantized",
        openvino_requests.bound(compiled, tensors | {"y": out.transpose(order)}),
        writes_out=same_result,
        read=lambda _: out,
        solves=workload,
        own_rounding=True,
    )


def _layer(workload: QuantizedConvWorkload, arrays: Arrays, inputs: dict[str, Any]) -> Any:
    problem, given = workload.problem, workload.parameters
    axes, groups, ones = problem.axes, problem.groups, (1,) * len(problem.axes)
    if min(min(axis.before, axis.after) for axis in axes) < 0:
        raise Unsupported("has no negative padding")
    x = _real(inputs["x"], problem.x.dtype, given["x_scale"], given["x_zero_point"])
    w = ops.convert(ops.constant(np.ascontiguousarray(arrays["w"])), "f32")
    if given["w_zero_point"]:
        zero_points = np.full((problem.out_channels, 1, *ones), given["w_zero_point"], arrays["w"].dtype)
        w = ops.subtract(w, ops.convert(ops.constant(zero_points), "f32"))
    w = ops.multiply(w, given["w_scale"].reshape(-1, 1, *ones))
    if groups > 1:
        w = ops.reshape(w, np.array([groups, problem.group_outputs, *problem.w.shape[1:]]), special_zero=False)
    geometry = ([getattr(axis, name) for axis in axes] for name in ("stride", "before", "after", "dilation"))
    y = (ops.group_convolution if groups > 1 else ops.convolution)(x, w, *geometry)

    if (bias := workload.real_bias(arrays)) is not None:
        y = ops.add(y, bias.reshape(1, -1, *ones))
    if workload.residual:
        encoding = given["residual_scale"], given["residual_zero_point"]
        y = ops.add(y, _real(inputs["residual"], workload.residual, *encoding))
    y = _activated(y, problem.epilogue.activation)
    dtype = problem.out.dtype
    if not dtype.is_integer:
        return y
    reals = _real_limits(dtype, given["y_scale"], given["y_zero_point"])
    return ops.convert(ops.fake_quantize(y, *reals, *np.float32(dtype.limits), 256), TYPES[dtype.name])


def _real(codes: Any, dtype: DType, scale: float, zero_point: int) -> Any:
    """A FakeQuantize that changes no code. Without one, OpenVINO would not use its integer kernels."""
    if not dtype.is_integer:
        return codes
    limits = *np.float32(dtype.limits), *_real_limits(dtype, scale, zero_point)
    return ops.fake_quantize(ops.convert(codes, "f32"), *limits, 256)


def _real_limits(dtype: DType, scale: float, zero_point: int) -> list[np.float32]:
    return [np.float32((code - zero_point) * scale) for code in dtype.limits]


def _activated(y: Any, activation: Any) -> Any:
    name = activation.name
    if name in ("clip", "clipped_relu"):
        return ops.clamp(y, *(activation.parameters if name == "clip" else (0, activation.alpha)))
    plain = {
        "identity": lambda y: y,
        "relu": ops.relu,
        "sigmoid": ops.sigmoid,
        "hardswish": ops.hswish,
        "silu": ops.swish,
    }
    if name not in plain:
        raise Unsupported(f"is not raced in int8 with {activation}")
    return plain[name](y)


def _check_runs_in_int8(compiled: Any) -> None:
    """Where it finds no integer kernel, it silently computes in floating point."""
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = node.get_rt_info()
        kind, precision = (facts[key].astype(str) for key in ("layerType", "runtimePrecision"))
        if kind in ("Convolution", "FullyConnected", "MatMul") and precision not in ("u8", "i8"):
            raise Unsupported(f"would compute this layer in {precision}")
