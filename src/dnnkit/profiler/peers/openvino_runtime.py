"""OpenVINO's CPU plugin, in floating point."""

from dnnkit.core.errors import Unsupported
from dnnkit.profiler.benches import Call
from dnnkit.profiler.peers import openvino_requests
from dnnkit.profiler.peers.onnx_graph import conv_graph
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = openvino_requests.VERSION


def pinned(workload: ConvWorkload, arrays: Arrays) -> Contender:
    """Its default. Threads stay on their cores, which costs every call a few microseconds."""
    return Contender("pinned", _conv(workload, arrays, pinning=True), writes_out=True)


def unpinned(workload: ConvWorkload, arrays: Arrays) -> Contender:
    return Contender("unpinned", _conv(workload, arrays, pinning=False), writes_out=True)


CONFIGURATIONS = {"conv": (pinned, unpinned)}


def _conv(workload: ConvWorkload, arrays: Arrays, *, pinning: bool) -> Call:
    if workload.dtype.name not in openvino_requests.TYPES:
        raise Unsupported(f"does not compute in {workload.dtype}")
    graph = conv_graph(workload, arrays)
    model = openvino_requests.core.read_model(graph.serialized())
    compiled = openvino_requests.compiled(model, pinning=pinning, precision=workload.dtype.name)
    return openvino_requests.bound(compiled, graph.inputs | graph.outputs)
