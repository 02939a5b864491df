"""oneDNN in int8: through PyTorch's quantized engine, and as torch.compile calls it."""

import torch

from dnnkit.core.dtypes import INT8
from dnnkit.core.errors import Unsupported
from dnnkit.profiler.peers import quantized_engines
from dnnkit.profiler.peers.onednn import post_op
from dnnkit.profiler.peers.pytorch import geometry, padded
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = f"of torch {torch.__version__}"


def engine(workload: IntegerConvWorkload, arrays: Arrays) -> Contender:
    _check_weights(workload)
    return quantized_engines.conv("onednn", workload, arrays)


def pointwise(asked: IntegerConvWorkload, arrays: Arrays) -> Contender:
    """Plain tensors, prepacked weights and fused post-ops."""
    _check_weights(asked)
    workload = asked.requantized
    (problem, tensors), given = quantized_engines.as_images(workload, arrays), workload.parameters
    activation = problem.epilogue.activation
    fused = ("none", [], "") if activation.name == "identity" else post_op(activation)
    if fused is None:
        raise Unsupported(f"has no post-op for {activation}")

    x, w_scale, x_encoding = tensors["x"], torch.tensor(given["w_scale"]), (given["x_scale"], given["x_zero_point"])
    shape = padded(problem, torch.Tensor.size, x)()
    w = torch.ops.onednn.qconv_prepack(tensors["w"].contiguous(), w_scale, *x_encoding, *geometry(problem), shape)
    factors = *x_encoding, w, w_scale, torch.zeros(w_scale.shape, dtype=torch.int32)
    rest = tensors["bias"], *geometry(problem), given["y_scale"] or 1.0, given["y_zero_point"], problem.out.dtype.torch
    if workload.residual:
        raise Unsupported("adds a residual only by overwriting it")
    operator = quantized_engines.native(torch.ops.onednn.qconv_pointwise.default)
    call = padded(problem, operator, x, *factors, *rest, *fused, value=given["x_zero_point"])
    return quantized_engines.contender("pointwise", call, asked)


CONFIGURATIONS = {"quantized_conv": (engine, pointwise), "integer_conv": (engine, pointwise)}


def _check_weights(workload: IntegerConvWorkload) -> None:
    if workload.w_dtype != INT8 or workload.w_zero_point:
        raise Unsupported("takes only int8 w with a zero point of 0")
