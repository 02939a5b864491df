"""Computing what no input affects."""

import numpy as np

from dnnkit.onnx.builder import Builder
from dnnkit.onnx.graph import Graph
from dnnkit.onnx.operators import lower


def fold(graph: Graph, builder: Builder, but: str = "") -> None:
    """It also drops the nodes that only rename a value."""
    kept, renamed = [], dict[str, str]()
    for node in graph.nodes:
        node.inputs = [renamed.get(name, name) for name in node.inputs]
        if node.operator != but and all(name in graph.constants for name in node.inputs if name):
            results = lower(builder, node, graph.constants)
            if all(isinstance(each, np.ndarray) for each in results.values()):
                graph.constants.update(results)
                continue
        is_idle = node.operator == "Dropout" and not any(node.outputs[1:]) and not node.input(2)
        if (is_idle or node.operator == "Identity") and node.outputs[0] not in graph.outputs:
            renamed[node.outputs[0]] = node.inputs[0]
        else:
            kept.append(node)
    graph.nodes = kept
    graph.prune()
