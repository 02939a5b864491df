"""PyTorch's conversions to and from its quantized tensors."""

import functools
import warnings
from typing import Any

import torch

from dnnkit.profiler.peers.pytorch import prepare, shared
from dnnkit.profiler.primitives.quantize import Conversion, DequantizeWorkload, QuantizeWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = str(torch.__version__)


def quantize(workload: QuantizeWorkload, arrays: Arrays) -> Contender:
    prepare(workload.device)
    function: Any = torch.quantize_per_tensor if workload.axis is None else torch.quantize_per_channel
    dtype = {"uint8": torch.quint8, "int8": torch.qint8, "int32": torch.qint32}[workload.dtype.name]
    call = functools.partial(function, shared(arrays["x"]), *_encoding(workload), dtype)
    with warnings.catch_warnings(action="ignore"):  # the first call warns that quantized tensors are deprecated
        call()
    return Contender("quantize", call, read=torch.Tensor.int_repr, own_rounding=True)


def dequantize(workload: DequantizeWorkload, arrays: Arrays) -> Contender:
    prepare(workload.device)
    per_tensor = workload.axis is None
    wrap: Any = torch._make_per_tensor_quantized_tensor if per_tensor else torch._make_per_channel_quantized_tensor
    with warnings.catch_warnings(action="ignore"):
        return Contender("dequantize", wrap(shared(arrays["q"]), *_encoding(workload)).dequantize, own_rounding=True)


CONFIGURATIONS = {"quantize": (quantize,), "dequantize": (dequantize,)}


def _encoding(workload: Conversion) -> tuple[Any, ...]:
    scale, zero_point = workload.parameters["scale"], workload.parameters["zero_point"]
    if workload.axis is None:
        return scale, zero_point
    return torch.tensor(scale).double(), torch.tensor(zero_point), workload.problem.axis
