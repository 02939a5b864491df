"""Any workload as an ONNX model, for the peers that run graphs. The weights are constants, which they pack ahead."""

from collections.abc import Callable

import numpy as np

from dnnkit.core.errors import Unsupported
from dnnkit.core.spec import channels_last_order
from dnnkit.profiler.peers.onnx_graph import Graph, activated
from dnnkit.profiler.peers.onnx_layers import layer_graph
from dnnkit.profiler.peers.onnx_rnn import rnn_graph
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.primitives.matmul import MatmulWorkload
from dnnkit.profiler.workload import Arrays, Workload

PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def graph_of(workload: Workload, arrays: Arrays) -> Graph:
    graphs: dict[str, Callable[..., Graph]] = {"conv": _conv_graph, "matmul": _matmul_graph, "rnn": rnn_graph}
    return graphs.get(workload.primitive_name, layer_graph)(workload, arrays)


def _conv_graph(workload: ConvWorkload, arrays: Arrays) -> Graph:
    problem, axes, rank = workload.problem, workload.problem.axes, len(workload.input)
    if (problem.epilogue.alpha, problem.epilogue.beta) != (1, 0):
        raise Unsupported("has no blend")
    graph = Graph(channels_last_order(rank) if workload.layout == "channels_last" else None)
    value = graph.input("x", arrays["x"])

    before, after = [axis.before for axis in axes], [axis.after for axis in axes]
    if problem.padding_mode == "zeros" and all(axis.pads_evenly for axis in axes):
        after = before
    pads = before + after
    if problem.padding_mode != "zeros" or min(pads) < 0:
        every_axis = graph.constant(np.array([0, 0, *before, 0, 0, *after], np.int64))
        value, pads = graph.node("Pad", value, every_axis, mode=PAD_MODES[problem.padding_mode]), [0] * len(pads)
    value = graph.node(
        "Conv",
        value,
        *(graph.constant(arrays[name]) for name in ("w", "bias") if name in arrays),
        kernel_shape=[axis.window for axis in axes],
        strides=[axis.stride for axis in axes],
        dilations=[axis.dilation for axis in axes],
        pads=pads,
        group=problem.groups,
    )
    if workload.residual:
        value = graph.node("Add", value, graph.input("residual", arrays["residual"]))
    graph.output(activated(graph, value, problem.epilogue.activation, arrays["x"].dtype), arrays["out"])
    return graph


def _matmul_graph(workload: MatmulWorkload, arrays: Arrays) -> Graph:
    if workload.blend != (1, 0) or workload.transposed_input or (workload.transposed_weight and not workload.pack):
        raise Unsupported("is raced only without a blend, on contiguous inputs")
    graph = Graph()
    b = graph.constant(arrays["b"]) if workload.pack else graph.input("b", arrays["b"])
    value = graph.node("MatMul", graph.input("a", arrays["a"]), b)
    if workload.bias:
        value = graph.node("Add", value, graph.constant(arrays["bias"].reshape(workload.weight[1:][-1:])))
    graph.output(activated(graph, value, workload.activation, arrays["a"].dtype), arrays["out"])
    return graph
