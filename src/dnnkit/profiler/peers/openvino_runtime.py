"""OpenVINO's CPU plugin."""

import sys

from dnnkit.backends.cpu import threads
from dnnkit.core.errors import Unsupported
from dnnkit.profiler.peers.onnx_graph import conv_graph
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

# Importing OpenVINO sends a usage report, unless it finds this package missing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402

TYPES = {"float32": openvino.Type.f32, "float16": openvino.Type.f16, "bfloat16": openvino.Type.bf16}

_core = openvino.Core()


def latency(workload: ConvWorkload, arrays: Arrays) -> Contender:
    """One stream on all the threads, with tensors that share the arrays' memory."""
    if workload.dtype.name not in TYPES:
        raise Unsupported(f"does not compute in {workload.dtype}")
    graph, element_type = conv_graph(workload, arrays), TYPES[workload.dtype.name]
    properties = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads.count(),
        "ENABLE_HYPER_THREADING": True,  # or it would take fewer threads than the other sides
        "INFERENCE_PRECISION_HINT": element_type,  # or it would run float32 as bfloat16
    }
    request = _core.compile_model(_core.read_model(graph.serialized()), "CPU", properties).create_infer_request()
    for name, array in (graph.inputs | graph.outputs).items():
        request.set_tensor(name, openvino.Tensor(array.view(f"u{array.itemsize}"), array.shape, element_type))

    def call() -> None:
        request.infer(share_outputs=True)

    return Contender("latency", call)


CONFIGURATIONS = {"conv": (latency,)}
