"""PyTorch's quantized operators, which run on whichever engine packed their weights."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dnnkit.core.dtypes import INT8, UINT8
from dnnkit.core.errors import Unsupported
from dnnkit.core.geometry import Axis
from dnnkit.ops.quantized.problem import QuantizedProblem
from dnnkit.profiler.peers.pytorch import geometry, padded, prepare_cpu, shared
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload, QuantizedConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays


def conv(engine: str, asked: IntegerConvWorkload, arrays: Arrays) -> Contender:
    workload = asked.requantized
    problem, tensors = as_images(workload, arrays)
    given, activation = workload.parameters, problem.epilogue.activation.name
    if (problem.x.dtype, problem.w.dtype, problem.out.dtype) != (UINT8, INT8, UINT8):
        raise Unsupported("takes only uint8 x, int8 w and uint8 y")
    if activation not in ("identity", "relu") or workload.residual not in (None, UINT8):
        raise Unsupported("fuses only ReLU and a uint8 residual")

    name, relu = f"conv{len(problem.axes)}d", "_relu" * (activation == "relu")
    with selected(engine):
        x = torch._make_per_tensor_quantized_tensor(tensors["x"], given["x_scale"], given["x_zero_point"])
        w = per_channel(tensors["w"], given["w_scale"], given["w_zero_point"])
        packed = getattr(torch.ops.quantized, f"{name}_prepack")(w, tensors["bias"], *geometry(problem))
    encoding = given["y_scale"], given["y_zero_point"]
    if workload.residual:
        raise Unsupported("has no fused residual")
    operator = native(getattr(torch.ops.quantized, name + relu).new)
    call = padded(problem, operator, x, packed, *encoding)
    return contender("engine", call, asked, lambda y: y.int_repr())


def contender(variant: str, call: Any, asked: IntegerConvWorkload, codes: Any = lambda y: y) -> Contender:
    workload, shape = asked.requantized, asked.problem.out.shape
    return Contender(
        variant if workload == asked else f"{variant}, requantized",
        call,
        read=lambda y: codes(y).reshape(shape),
        solves=workload,
        own_rounding=True,
    )


def as_images(workload: QuantizedConvWorkload, arrays: Arrays) -> tuple[QuantizedProblem, dict[str, Any]]:
    """A signal becomes an image of one row, and the bias real."""
    prepare_cpu()
    problem, tensors = workload.problem, {name: shared(arrays.get(name)) for name in ("x", "w", "residual")}
    if len(problem.axes) == 1:
        problem = replace(problem, axes=(Axis(), *problem.axes))
        tensors = {name: None if tensor is None else tensor.unsqueeze(2) for name, tensor in tensors.items()}
    return problem, tensors | {"bias": shared(workload.real_bias(arrays))}


def per_channel(w: Any, scales: np.ndarray, zero_point: int) -> Any:
    zero_points = torch.full(scales.shape, zero_point)
    return torch._make_per_channel_quantized_tensor(w.contiguous(), torch.tensor(scales).double(), zero_points, 0)


def native(overload: Any) -> Any:
    """The operator below its Python wrapper."""
    return overload._op


@contextlib.contextmanager
def selected(engine: str) -> Iterator[None]:
    if engine not in torch.backends.quantized.supported_engines:
        raise Unsupported(f"this PyTorch has no {engine} engine on this processor")
    before = torch.backends.quantized.engine
    with warnings.catch_warnings(action="ignore"):  # that quantized tensors are deprecated
        torch.backends.quantized.engine = engine
        try:
            yield
        finally:
            torch.backends.quantized.engine = before
