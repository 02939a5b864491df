"""PyTorch's quantized operators, which run on whichever engine packed their weights."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from dnnkit.core.dtypes import INT8, UINT8
from dnnkit.core.errors import Unsupported
from dnnkit.core.geometry import Axis
from dnnkit.ops.quantized.problem import QuantizedProblem
from dnnkit.profiler.benches import Call
from dnnkit.profiler.peers.pytorch import geometry, padded, prepare, shared
from dnnkit.profiler.primitives.codes import RequantizedProduct
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload, QuantizedConvWorkload
from dnnkit.profiler.primitives.quantized_matmul import QuantizedMatmulWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = f"of torch {torch.__version__}"

Asked = IntegerConvWorkload | QuantizedMatmulWorkload


def on_engine(engine: str, asked: Asked, arrays: Arrays) -> Contender:
    workload = asked.requantized
    if (workload.x_dtype, workload.w_dtype, workload.problem.out.dtype) != (UINT8, INT8, UINT8):
        raise Unsupported("takes only uint8 x, int8 w and uint8 y")
    if workload.activation_name not in ("identity", "relu") or workload.residual:
        raise Unsupported("fuses only a bias and ReLU")
    with _selected(engine):
        call = _linear(workload, arrays) if isinstance(workload, QuantizedMatmulWorkload) else _conv(workload, arrays)
    return contender("engine", call, asked, torch.Tensor.int_repr)


def contender(variant: str, call: Call, asked: Asked, codes: Callable[[Any], Any] = lambda y: y) -> Contender:
    shape = asked.problem.out.shape
    return Contender(variant, call, read=lambda y: codes(y).reshape(shape), solves=asked.requantized, own_rounding=True)


def conv_operands(workload: QuantizedConvWorkload, arrays: Arrays) -> tuple[QuantizedProblem, Any, Any, Any]:
    """The problem, x, w and the real bias. A signal becomes an image of one row."""
    prepare(workload.device)
    problem, x, w = workload.problem, shared(arrays["x"]), shared(arrays["w"]).contiguous()
    if len(problem.axes) == 1:
        problem, x, w = replace(problem, axes=(Axis(), *problem.axes)), x.unsqueeze(2), w.unsqueeze(2)
    return problem, x, w, shared(workload.real_bias(arrays))


def linear_operands(workload: QuantizedMatmulWorkload, arrays: Arrays) -> tuple[Any, Any, Any]:
    """x, w with a row for each output, and the real bias."""
    if len(workload.weight) != 2:
        raise Unsupported("takes only one matrix for b")
    prepare(workload.device)
    x = torch.atleast_2d(shared(arrays["a"]))
    return x, shared(arrays["b"]).T.contiguous(), shared(workload.real_bias(arrays))


def native(overload: Any) -> Any:
    """The operator below its Python wrapper, which inspects the arguments on every call."""
    return overload._op


def _conv(workload: QuantizedConvWorkload, arrays: Arrays) -> Call:
    problem, x, w, bias = conv_operands(workload, arrays)
    name, (x, w) = f"conv{len(problem.axes)}d", _quantized(workload, x, w)
    packed = getattr(torch.ops.quantized, f"{name}_prepack")(w, bias, *geometry(problem))
    return padded(problem, native(_operator(name, workload).new), x, packed, *_y_encoding(workload))


def _linear(workload: QuantizedMatmulWorkload, arrays: Arrays) -> Call:
    x, w, bias = linear_operands(workload, arrays)
    x, w = _quantized(workload, x, w)
    packed = torch.ops.quantized.linear_prepack(w, bias)
    return functools.partial(native(_operator("linear", workload).default), x, packed, *_y_encoding(workload))


def _operator(name: str, workload: RequantizedProduct) -> Any:
    return getattr(torch.ops.quantized, name + "_relu" * (workload.activation_name == "relu"))


def _y_encoding(workload: RequantizedProduct) -> tuple[float, int]:
    return workload.parameters["y_scale"], workload.parameters["y_zero_point"]


def _quantized(workload: RequantizedProduct, x: Any, w: Any) -> tuple[Any, Any]:
    scales = torch.tensor(workload.parameters["w_scale"]).double()
    return (
        torch._make_per_tensor_quantized_tensor(x, workload.parameters["x_scale"], workload.x_zero_point),
        torch._make_per_channel_quantized_tensor(w, scales, torch.full(scales.shape, workload.w_zero_point), 0),
    )


@contextlib.contextmanager
def _selected(engine: str) -> Iterator[None]:
    engines: Any = torch.backends.quantized
    if engine not in engines.supported_engines:
        raise Unsupported(f"this PyTorch has no {engine} engine on this processor")
    before = engines.engine
    with warnings.catch_warnings(action="ignore"):  # that quantized tensors are deprecated
        engines.engine = engine
        try:
            yield
        finally:
            engines.engine = before
