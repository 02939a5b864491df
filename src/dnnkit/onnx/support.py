"""Naming, all at once, the nodes that no operator here can run."""

import inspect
from typing import Any

from dnnkit.core.errors import Unsupported
from dnnkit.onnx.graph import Graph, Node, listed
from dnnkit.onnx.operators import OPERATORS, SHAPE_ARITHMETIC

NODES_NAMED = 3  # for each unsupported operator


def check_supported(graph: Graph, protos: dict[Node, Any]) -> None:
    """The attributes are still unread, so their names come from each node's NodeProto."""
    data, faults = {each.name for each in graph.inputs}, dict[str, list[str]]()
    for node in graph.nodes:
        reads_data, fault = not data.isdisjoint(node.inputs), None
        data.update(filter(None, node.outputs) if reads_data and node.operator not in ("Shape", "Size") else ())
        if node.operator not in OPERATORS:
            fault = node.operator
        elif node.operator in SHAPE_ARITHMETIC and reads_data:
            fault = f"{node.operator} on other than shapes and constants"
        elif node.operator in ("BatchNormalization", "Dropout") and node.opset < 7:
            fault = f"{node.operator} before opset 7"  # where it trains by default
        elif extra := _unknown_attributes(node.operator, protos[node]):
            fault = f"{node.operator} with the attribute {extra[0]}"
        if fault:
            faults.setdefault(fault, []).append(node.name)
    if faults:
        each = (f"{key} (node{'s' * (len(of) > 1)} {listed(of, NODES_NAMED)})" for key, of in faults.items())
        raise Unsupported(f"unsupported operators: {'; '.join(each)}")


def _unknown_attributes(operator: str, proto: Any) -> list[str]:
    parameters = inspect.signature(OPERATORS[operator]).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return []  # The schema judges them.
    return [each.name for each in proto.attribute if each.name not in parameters]
