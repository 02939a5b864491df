"""Batch norm, residual and ReLU through `torch.compile`, which fuses them into Triton kernels of its own."""

from collections.abc import Callable
from typing import Any

import torch

from dnnkit.ops.batch_norm.problem import DEFAULT_MOMENTUM
from dnnkit.profiler.peers.batch_norm_eager import VERSION, in_each_layout, operands
from dnnkit.profiler.peers.compiling import compiled_apart
from dnnkit.profiler.primitives.batch_norm import BackwardWorkload, BatchNormWorkload

__all__ = ["CONFIGURATIONS", "VERSION"]


def _layer(
    x: Any, residual: Any, scale: Any, shift: Any, mean: Any, variance: Any, trains: bool, relu: bool, eps: float
) -> Any:
    y = torch.nn.functional.batch_norm(x, mean, variance, scale, shift, trains, DEFAULT_MOMENTUM, eps)
    y = y if residual is None else y + residual
    return y.relu() if relu else y


def _compiled(workload: BatchNormWorkload, tensors: dict[str, Any]) -> Callable[[], Any]:
    layer = compiled_apart(_layer)
    inputs = [tensors.get(name) for name in ("x", "scale", "shift", "residual")]
    present = [
        tensor.requires_grad_(type(workload) is not BatchNormWorkload) for tensor in inputs if tensor is not None
    ]
    arguments = (
        inputs[0],
        inputs[3],
        *operands(workload, tensors),
        not workload.given,
        workload.activation.name == "relu",
        workload.eps,
    )
    if not isinstance(workload, BackwardWorkload):
        return lambda: layer(*arguments)
    y = layer(*arguments)

    def backward() -> Any:
        gradients = iter(torch.autograd.grad(y, present, tensors["dy"], retain_graph=True))
        return [None if tensor is None else next(gradients) for tensor in inputs]

    return backward


CONFIGURATIONS = in_each_layout(_compiled)
