"""OpenVINO's CPU plugin."""

import functools
import sys

from dnnkit.backends.cpu import threads
from dnnkit.core.errors import Unsupported
from dnnkit.profiler.benches import Call
from dnnkit.profiler.peers.onnx_graph import conv_graph
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

# Importing OpenVINO sends a usage report, unless it finds this package missing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402

VERSION = openvino.__version__.partition("-")[0]
TYPES = {"float32": openvino.Type.f32, "float16": openvino.Type.f16, "bfloat16": openvino.Type.bf16}

_core = openvino.Core()
_capabilities = _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def pinned(workload: ConvWorkload, arrays: Arrays) -> Contender:
    """Its default. Threads stay on their cores, which costs every call a few microseconds."""
    return Contender("pinned", _conv(workload, arrays, pinning=True), writes_out=True)


def unpinned(workload: ConvWorkload, arrays: Arrays) -> Contender:
    return Contender("unpinned", _conv(workload, arrays, pinning=False), writes_out=True)


CONFIGURATIONS = {"conv": (pinned, unpinned)}


def _conv(workload: ConvWorkload, arrays: Arrays, *, pinning: bool) -> Call:
    """One stream on all the threads, with tensors that share the arrays' memory."""
    if workload.dtype.name not in TYPES:
        raise Unsupported(f"does not compute in {workload.dtype}")
    graph, element_type = conv_graph(workload, arrays), TYPES[workload.dtype.name]
    # Left to itself, or asked for a type that the CPU lacks, it may round everything to bfloat16.
    is_native = {"float16": "FP16", "bfloat16": "BF16"}.get(workload.dtype.name) in _capabilities
    properties = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads.count(),
        "ENABLE_CPU_PINNING": pinning,
        "ENABLE_HYPER_THREADING": True,  # or it would take fewer threads than the other sides
        "INFERENCE_PRECISION_HINT": element_type if is_native else openvino.Type.f32,
    }
    request = _core.compile_model(_core.read_model(graph.serialized()), "CPU", properties).create_infer_request()
    for name, array in (graph.inputs | graph.outputs).items():
        request.set_tensor(name, openvino.Tensor(array.view(f"u{array.itemsize}"), array.shape, element_type))
    # The native method, below a Python wrapper that takes 2 microseconds.
    return functools.partial(super(openvino.InferRequest, request).infer, {}, share_outputs=True, decode_strings=False)
