"""The libraries that dnnkit is raced against.

In a peer's module, CONFIGURATIONS lists, for each primitive, the ways worth trying to run it: functions from a workload
and its arrays to a Contender. All are raced, and the fastest stands for the peer. A module that lacks the primitive may
have `stand_in(workload)`, which gives the workload that it runs instead, on data of its own.
"""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dnnkit.core.errors import Unsupported
from dnnkit.core.spec import Device
from dnnkit.profiler.peers import isa
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays, Workload

Configuration = Callable[[Any, Arrays], Contender | None]  # None where it would add nothing to the others


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    configurations: Sequence[Configuration]
    stand_in: Callable[[Any], Workload] | None = None


@dataclass(frozen=True)
class Library:
    packages: tuple[str, ...]
    cpu: Mapping[str, str]  # its module for each primitive
    gpu: Mapping[str, str] = field(default_factory=dict)


INT8_CONVOLUTIONS = ("quantized_conv", "integer_conv")
INT8_PRODUCTS = (*INT8_CONVOLUTIONS, "quantized_matmul")
_UNFOLD = dict.fromkeys(("im2col", "col2im"), "unfold")
BATCH_NORMS = ("batch_norm", "batch_norm_training", "batch_norm_backward")
CONV_RELATIVES = (
    *("conv_backward_data", "conv_backward_weights"),
    *("conv_transpose", "conv_transpose_backward_data", "conv_transpose_backward_weights"),
)
_STATELESS = (
    *("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"),
    *("softmax", "log_softmax", "activate", "lrn"),
)
ONNX_OPERATORS = ("conv", *_STATELESS)
LAYERS = tuple(name + direction for name in (*_STATELESS, "dropout") for direction in ("", "_backward"))
_EVERYWHERE = (
    _UNFOLD
    | dict.fromkeys(LAYERS, "layers_eager")
    | dict.fromkeys(BATCH_NORMS, "batch_norm_eager")
    | dict.fromkeys((*CONV_RELATIVES, "conv_backward_bias"), "conv_backward")
    | {"matmul": "matmul_eager", "rnn": "rnn_modules", "rnn_backward": "rnn_modules"}
)

LIBRARIES = {
    "torch": Library(
        ("torch",),
        cpu={"conv": "onednn", **_EVERYWHERE, **dict.fromkeys(("quantize", "dequantize"), "quantized_tensors")},
        gpu={"conv": "cudnn", **_EVERYWHERE, **dict.fromkeys(INT8_CONVOLUTIONS, "cudnn_float16")},
    ),
    "inductor": Library(
        ("torch",),
        cpu={},
        gpu=dict.fromkeys(BATCH_NORMS, "batch_norm_compiled") | dict.fromkeys(LAYERS, "layers_compiled"),
    ),
    "fbgemm": Library(("torch",), dict.fromkeys(INT8_PRODUCTS, "fbgemm")),
    "onednn": Library(("torch",), dict.fromkeys(INT8_PRODUCTS, "onednn_int8")),
    "onnxruntime": Library(("onnxruntime", "onnx"), dict.fromkeys((*ONNX_OPERATORS, "matmul", "rnn"), "onnx_runtime")),
    "numpy": Library(("numpy",), {"matmul": "numpy_blas"}),
    "openvino": Library(
        ("openvino", "onnx"),
        dict.fromkeys(ONNX_OPERATORS, "openvino_runtime") | dict.fromkeys(INT8_PRODUCTS, "openvino_int8"),
    ),
}


def having(primitive: str, device: Device) -> list[str]:
    return [name for name, library in LIBRARIES.items() if primitive in getattr(library, device.kind)]


def why_missing(name: str) -> str | None:
    missing = " ".join(package for package in LIBRARIES[name].packages if importlib.util.find_spec(package) is None)
    return f"it is in the extra dnnkit[peers], or install it alone with: pip install {missing}" if missing else None


def load(name: str, primitive: str, device: Device) -> Peer:
    """Raises Unsupported, with the remedy, for a peer that cannot run."""
    module = getattr(LIBRARIES[name], device.kind).get(primitive)
    if module is None:
        others = ", ".join(having(primitive, device)) or "none"
        raise Unsupported(f"{name} is left out: the peers of {primitive} on a {device.kind.upper()} are {others}")
    if remedy := why_missing(name):
        raise Unsupported(f"{name} is left out; {remedy}")
    isa.hold()
    try:
        loaded = importlib.import_module(f"{__name__}.{module}")
    except (ImportError, OSError) as error:
        raise Unsupported(f"{name} is left out: it is installed but does not load: {error}") from error
    return Peer(name, loaded.VERSION, loaded.CONFIGURATIONS[primitive], getattr(loaded, "stand_in", None))
