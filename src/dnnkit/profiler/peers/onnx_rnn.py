"""A recurrent network as an ONNX model."""

import numpy as np

from dnnkit.core.errors import Unsupported
from dnnkit.ops.rnn.convert import reorder_gates
from dnnkit.profiler.peers.onnx_graph import Graph
from dnnkit.profiler.primitives.rnn import RnnWorkload
from dnnkit.profiler.workload import Arrays


def rnn_graph(workload: RnnWorkload, arrays: Arrays) -> Graph:
    """A node for each layer, whose result is T, directions, N, hidden."""
    if workload.training or workload.skip_input or workload.batch_first:
        raise Unsupported("has no training, skip input or batch-first layout")
    graph, problem = Graph(), workload.network
    value, shape = graph.input("x", arrays["x"]), graph.constant(np.array(problem.y.spec.shape, np.int64))
    for layer in range(problem.layers):
        value = _layer(graph, workload, arrays, layer, value)
        if problem.directions == 1 and layer == problem.layers - 1:
            graph.output(value, arrays["out"][:, None])
            return graph
        value = graph.node("Reshape", graph.node("Transpose", value, perm=[0, 2, 1, 3]), shape)
    graph.output(value, arrays["out"])
    return graph


def _layer(graph: Graph, workload: RnnWorkload, arrays: Arrays, layer: int, x: str) -> str:
    problem = workload.network
    own = slice(layer * problem.directions, (layer + 1) * problem.directions)
    passes = workload.weights(arrays)[own]
    w, r, b_ih, b_hh = zip(
        *reorder_gates([each[:4] for each in passes], cell=workload.cell, source="pytorch", target="onnx")
    )
    zeros = np.zeros_like(r[0][:, 0])
    inputs = [
        np.stack(w),
        np.stack(r),
        np.stack([np.hstack([zeros if each is None else each for each in pair]) for pair in zip(b_ih, b_hh)]),
        None if workload.lengths is None else workload.lengths.astype(np.int32),
        arrays["h0"][own] if workload.states else None,
    ]
    attributes: dict[str, object] = {"direction": "bidirectional" if workload.bidirectional else "forward"}
    if workload.cell == "lstm":
        inputs.append(arrays["c0"][own] if workload.states else None)
        inputs.append(np.stack([each[4][[0, 2, 1]].ravel() for each in passes]) if workload.peepholes else None)
    elif workload.cell == "gru":
        attributes["linear_before_reset"] = int(problem.linear_before_reset)
    else:
        attributes["activations"] = [workload.cell.title()] * problem.directions
    names = ["" if each is None else graph.constant(each) for each in inputs]
    operator = workload.cell.upper() if problem.gates > 1 else "RNN"
    return graph.node(operator, x, *names, hidden_size=workload.hidden, **attributes)
