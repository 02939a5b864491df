"""OpenVINO's CPU plugin, in floating point."""

from dnnkit.core.errors import Unsupported
from dnnkit.profiler.benches import Call
from dnnkit.profiler.peers import ONNX_OPERATORS, openvino_requests
from dnnkit.profiler.peers.onnx_workloads import graph_of
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays, Workload

VERSION = openvino_requests.VERSION


def pinned(workload: Workload, arrays: Arrays) -> Contender:
    """Its default. Threads stay on their cores, which costs every call a few microseconds."""
    return Contender("pinned", _request(workload, arrays, pinning=True), writes_out=True)


def unpinned(workload: Workload, arrays: Arrays) -> Contender:
    return Contender("unpinned", _request(workload, arrays, pinning=False), writes_out=True)


CONFIGURATIONS = dict.fromkeys(ONNX_OPERATORS, (pinned, unpinned))


def _request(workload: Workload, arrays: Arrays, *, pinning: bool) -> Call:
    dtype = workload.problem.out.dtype
    if dtype.name not in openvino_requests.TYPES:
        raise Unsupported(f"does not compute in {dtype}")
    graph = graph_of(workload, arrays)
    model = openvino_requests.core.read_model(graph.serialized())
    compiled = openvino_requests.compiled(model, pinning=pinning, precision=dtype.name)
    return openvino_requests.bound(compiled, graph.inputs | graph.outputs)
