"""ONNX Runtime's CPU provider."""

import functools
import os
from typing import Any

from dnnkit.backends.cpu import threads
from dnnkit.profiler.peers import ONNX_OPERATORS
from dnnkit.profiler.peers.onnx_graph import element_type
from dnnkit.profiler.peers.onnx_workloads import graph_of
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays, Workload

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library loads

import onnxruntime

VERSION = onnxruntime.__version__
FATAL_ONLY = 4


def session_of(model: bytes | str, **entries: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads.count(), FATAL_ONLY
    for name, value in entries.items():
        options.add_session_config_entry(f"session.{name}", value)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def optimized(workload: Workload, arrays: Arrays) -> Contender:
    """Every graph optimization, and inputs and outputs bound ahead, so that a call copies and allocates nothing."""
    graph = graph_of(workload, arrays)
    session = session_of(graph.serialized())
    binding = session.io_binding()
    for bind, named in ((binding.bind_input, graph.inputs), (binding.bind_output, graph.outputs)):
        for name, array in named.items():
            bind(name, "cpu", 0, element_type(array), array.shape, array.ctypes.data)
    return Contender("optimized", functools.partial(session.run_with_iobinding, binding), writes_out=True)


CONFIGURATIONS = dict.fromkeys((*ONNX_OPERATORS, "matmul", "rnn"), (optimized,))
