"""PyTorch on the CPU: oneDNN as torch.compile calls it for a frozen model, and the eager operators."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from dnnkit.core.activation import Activation
from dnnkit.core.errors import Unsupported
from dnnkit.core.geometry import Axis
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.profiler.benches import Call
from dnnkit.profiler.peers.pytorch import CONVOLUTIONS, geometry, padded, prepare, shared, unambiguous
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = str(torch.__version__)
USUAL_TAPS = 7 * 7


def fused(workload: ConvWorkload, arrays: Arrays) -> Contender:
    problem, (x, w, bias, residual) = _prepared(workload, arrays)
    activation, is_signal = problem.epilogue.activation, len(problem.axes) == 1
    if is_signal:  # these operators take only images and volumes
        problem = replace(problem, axes=(Axis(), *problem.axes))
        x, w, residual = (None if tensor is None else tensor.unsqueeze(2) for tensor in (x, w, residual))
    stride, padding, dilation, groups = geometry(problem)
    if workload.pack:
        shape = padded(problem, torch.Tensor.size, x)()
        w = torch.ops.mkldnn._reorder_convolution_weight(w, padding, stride, dilation, groups, shape)

    operator, common = torch.ops.mkldnn._convolution_pointwise, (w, bias, padding, stride, dilation, groups)
    if residual is None:
        fusion = post_op(activation)
        call = padded(problem, operator.default, x, *common, *(fusion or ("none", [], "")))
    else:
        fusion = post_op(activation) if activation.name == "relu" else None  # no other may follow a sum
        call = padded(problem, operator.binary, x, residual, *common, "add", None, *(fusion or (None, [], None)))
    if fusion is None:
        call = _activated(call, activation)
    if workload.layout == "contiguous":  # the operator's own result may be channels-last
        call = _then(call, torch.Tensor.contiguous)
    return Contender("fused", _then(call, lambda y: y.squeeze(2)) if is_signal else call)


def eager(workload: ConvWorkload, arrays: Arrays) -> Contender:
    """It covers what oneDNN lacks, and PyTorch's other CPU kernels win on some small layers."""
    problem, (x, w, bias, residual) = _prepared(workload, arrays)
    call = padded(problem, CONVOLUTIONS[len(problem.axes)], x, w, bias, *geometry(problem))
    if residual is not None:
        call = _then(call, lambda y: y.add_(residual))
    return Contender("eager", _activated(call, problem.epilogue.activation))


def contiguous(workload: ConvWorkload, arrays: Arrays) -> Contender | None:
    """Its kernels for long windows and for volumes can be faster in PyTorch's usual layout."""
    if workload.layout == "contiguous" or (len(workload.input) == 4 and workload.problem.taps <= USUAL_TAPS):
        return None
    copies = {name: shared(array).contiguous() for name, array in arrays.items() if name != "out"}
    return replace(eager(replace(workload, layout="contiguous"), copies), variant="eager contiguous")


CONFIGURATIONS = {"conv": (fused, eager, contiguous)}


def _prepared(workload: ConvWorkload, arrays: Arrays) -> tuple[ConvProblem, list[Any]]:
    if (workload.problem.epilogue.alpha, workload.problem.epilogue.beta) != (1, 0):
        raise Unsupported("has no blend")
    prepare(workload.device)
    return workload.problem, [
        unambiguous(shared(arrays.get(name)), workload.layout) for name in ("x", "w", "bias", "residual")
    ]


def _then(call: Call, step: Callable[[Any], Any]) -> Call:
    return lambda: step(call())


def post_op(activation: Activation) -> tuple[str, list[float], str] | None:
    """Its name, scalars and algorithm, if the fused operators take it."""
    name, parameters = activation.name, list(activation.parameters)
    if name in ("relu", "sigmoid", "hardswish", "leaky_relu"):
        return name, parameters, ""
    if name in ("tanh", "hardsigmoid") and activation == Activation(name):
        return name, [], ""
    renamed: dict[str, tuple[str, list[float], str]] = {
        "silu": ("swish", [], ""),
        "gelu": ("gelu", [], "none"),
        "gelu_tanh": ("gelu", [], "tanh"),
        "clipped_relu": ("hardtanh", [0.0, *parameters], ""),
        "clip": ("hardtanh", parameters, ""),
    }
    return renamed.get(name)


def _activated(call: Call, activation: Activation) -> Call:
    """A second pass over the result, in place wherever PyTorch can."""
    name, alpha = activation.name, activation.alpha
    if name == "identity":
        return call
    steps: dict[str, Callable[[Any], Any]] = {
        "relu": torch.relu_,
        "sigmoid": torch.sigmoid_,
        "abs": torch.abs_,
        "softplus": functional.softplus,
        "gelu": torch.ops.aten.gelu_,
        "gelu_tanh": lambda y: torch.ops.aten.gelu_(y, approximate="tanh"),
        "silu": lambda y: functional.silu(y, inplace=True),
        "hardswish": lambda y: functional.hardswish(y, inplace=True),
        "mish": lambda y: functional.mish(y, inplace=True),
        "leaky_relu": lambda y: functional.leaky_relu_(y, alpha),
        "elu": lambda y: functional.elu_(y, alpha),
        "clipped_relu": lambda y: y.clamp_(0, alpha),
        "clip": lambda y: y.clamp_(alpha, activation.beta),
    }
    if activation == Activation(name):
        steps |= {"tanh": torch.tanh_, "hardsigmoid": lambda y: functional.hardsigmoid(y, inplace=True)}
    if name not in steps:
        raise Unsupported(f"has no operator for {activation}")
    return _then(call, steps[name])
