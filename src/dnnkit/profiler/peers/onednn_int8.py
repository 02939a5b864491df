"""oneDNN in int8: through PyTorch's quantized engine, and as torch.compile calls it."""

import functools
from typing import Any

import torch

from dnnkit.core.dtypes import INT8
from dnnkit.core.errors import Unsupported
from dnnkit.profiler.benches import Call
from dnnkit.profiler.peers import INT8_PRODUCTS, quantized_engines
from dnnkit.profiler.peers.onednn import post_op
from dnnkit.profiler.peers.pytorch import geometry, padded
from dnnkit.profiler.peers.quantized_engines import Asked, native
from dnnkit.profiler.primitives.codes import RequantizedProduct
from dnnkit.profiler.primitives.quantized import QuantizedConvWorkload
from dnnkit.profiler.primitives.quantized_matmul import QuantizedMatmulWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = quantized_engines.VERSION


def engine(workload: Asked, arrays: Arrays) -> Contender:
    _check_weights(workload)
    return quantized_engines.on_engine("onednn", workload, arrays)


def pointwise(asked: Asked, arrays: Arrays) -> Contender:
    """Plain tensors, prepacked weights and fused post-ops."""
    _check_weights(asked)
    workload = asked.requantized
    if workload.residual:
        raise Unsupported("is not raced with a residual, which it overwrites")
    call = _linear(workload, arrays) if isinstance(workload, QuantizedMatmulWorkload) else _conv(workload, arrays)
    return quantized_engines.contender("pointwise", call, asked)


CONFIGURATIONS = dict.fromkeys(INT8_PRODUCTS, (engine, pointwise))


def _conv(workload: QuantizedConvWorkload, arrays: Arrays) -> Call:
    problem, x, w, bias = quantized_engines.conv_operands(workload, arrays)
    (x_encoding, w_encoding), shape = _encodings(workload), padded(problem, torch.Tensor.size, x)()
    w = torch.ops.onednn.qconv_prepack(w, w_encoding[0], *x_encoding, *geometry(problem), shape)
    rest = *x_encoding, w, *w_encoding, bias, *geometry(problem), *_output(workload)
    return padded(problem, native(torch.ops.onednn.qconv_pointwise.default), x, *rest, value=workload.x_zero_point)


def _linear(workload: QuantizedMatmulWorkload, arrays: Arrays) -> Call:
    (x, w, bias), (x_encoding, w_encoding) = quantized_engines.linear_operands(workload, arrays), _encodings(workload)
    rest = *x_encoding, torch.ops.onednn.qlinear_prepack(w, x.shape), *w_encoding, bias, *_output(workload)
    return functools.partial(native(torch.ops.onednn.qlinear_pointwise.default), x, *rest)


def _encodings(workload: RequantizedProduct) -> tuple[tuple[float, int], tuple[Any, Any]]:
    """The scale and the zero point of x, and those of w."""
    w_scale = torch.tensor(workload.parameters["w_scale"])
    return (workload.parameters["x_scale"], workload.x_zero_point), (w_scale, torch.zeros(len(w_scale)).int())


def _output(workload: RequantizedProduct) -> tuple[Any, ...]:
    """Its scale, zero point and type, and then the post-op."""
    activation, given = workload.activation, workload.parameters
    fusion = post_op(activation) if activation and activation.name != "identity" else ("none", [], "")
    if fusion is None:
        raise Unsupported(f"has no post-op for {activation}")
    return given["y_scale"] or 1.0, given["y_zero_point"], workload.problem.out.dtype.torch, *fusion


def _check_weights(workload: Asked) -> None:
    if workload.w_dtype != INT8 or workload.w_zero_point:
        raise Unsupported("takes only int8 w with a zero point of 0")
