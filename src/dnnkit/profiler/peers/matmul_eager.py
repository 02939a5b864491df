"""PyTorch's matrix products: MKL's and oneDNN's on the CPU, and cuBLAS's on a GPU. Each is let off the epilogue."""

import functools
from typing import Any

import torch

from dnnkit.profiler.peers.pytorch import prepare, shared
from dnnkit.profiler.primitives.matmul import MatmulWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = str(torch.__version__)


def as_given(workload: MatmulWorkload, arrays: Arrays) -> Contender:
    return _product("as given", workload, arrays, shared(arrays["b"]))


def transposed(workload: MatmulWorkload, arrays: Arrays) -> Contender | None:
    """Weights that dnnkit may pack, a BLAS may have by columns."""
    if not workload.pack or len(workload.weight) < 2:
        return None
    return _product("transposed", workload, arrays, shared(arrays["b"]).mT.contiguous().mT)


def onednn_packed(workload: MatmulWorkload, arrays: Arrays) -> Contender | None:
    if not workload.pack or workload.device.kind != "cpu" or (len(workload.input), len(workload.weight)) != (2, 2):
        return None
    prepare(workload.device)
    packed = torch.ops.mkldnn._reorder_linear_weight(shared(arrays["b"]).T.contiguous(), workload.input[0])
    call = functools.partial(
        torch.ops.mkldnn._linear_pointwise.default, shared(arrays["a"]), packed, None, "none", [], ""
    )
    return Contender("oneDNN packed", call, solves=workload.bare, own_rounding=True)


def _product(variant: str, workload: MatmulWorkload, arrays: Arrays, b: Any) -> Contender:
    prepare(workload.device)
    call = functools.partial(torch.matmul, shared(arrays["a"]), b, out=shared(arrays["out"]))
    return Contender(variant, call, writes_out=True, solves=workload.bare, own_rounding=True)


CONFIGURATIONS = {"matmul": (as_given, transposed, onednn_packed)}
