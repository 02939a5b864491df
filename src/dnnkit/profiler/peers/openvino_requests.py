"""Loading OpenVINO, and running a model on its CPU plugin with the least overhead."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from dnnkit.backends.cpu import threads
from dnnkit.profiler.benches import Call

# Importing OpenVINO sends a usage report, unless it finds this package missing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402

__all__ = ["TYPES", "VERSION", "bound", "compiled", "core", "openvino"]

VERSION = openvino.__version__.partition("-")[0]
TYPES = {
    "float32": openvino.Type.f32,
    "float16": openvino.Type.f16,
    "bfloat16": openvino.Type.bf16,
    "uint8": openvino.Type.u8,
    "int8": openvino.Type.i8,
}

core = openvino.Core()


def compiled(model: Any, *, pinning: bool, precision: str = "float32") -> Any:
    """One stream on all the threads."""
    # Left to itself, or asked for a type that the CPU lacks, it may round everything to bfloat16.
    capability = {"float16": "FP16", "bfloat16": "BF16"}.get(precision)
    is_native = capability in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    properties = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads.count(),
        "ENABLE_CPU_PINNING": pinning,
        "ENABLE_HYPER_THREADING": True,  # or it would take fewer threads than the other sides
        "INFERENCE_PRECISION_HINT": TYPES[precision if is_native else "float32"],
    }
    return core.compile_model(model, "CPU", properties)


def bound(model: Any, arrays: Mapping[str, np.ndarray]) -> Call:
    """A call of a compiled model, on tensors that share the arrays' memory."""
    request = model.create_infer_request()
    for name, array in arrays.items():
        bits = array.view(f"u{array.itemsize}")
        request.set_tensor(name, openvino.Tensor(bits, array.shape, TYPES[array.dtype.name]))
    # The native method, below a Python wrapper that takes 2 microseconds.
    return functools.partial(super(openvino.InferRequest, request).infer, {}, share_outputs=True, decode_strings=False)
