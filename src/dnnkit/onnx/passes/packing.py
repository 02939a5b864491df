"""Packing the constant weights of convolutions and products."""

from collections.abc import Callable

import numpy as np

from dnnkit.core.arrays import Packed
from dnnkit.onnx.graph import Graph, blaming
from dnnkit.onnx.operators.registry import MICROSOFT

_CONVOLUTIONS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}  # the places of their weights
_PRODUCTS = {"Gemm": 1, "MatMul": 1, "QLinearMatMul": 3, f"{MICROSOFT}QGemm": 3}


def pack_weights(graph: Graph, pack: Callable[[np.ndarray], Packed]) -> None:
    """Each array is let go as soon as it is packed, so that the weights are never held twice."""
    uses, packed = graph.uses(), dict[tuple[str, bool], str]()
    for node in graph.nodes:
        if (place := (_CONVOLUTIONS | _PRODUCTS).get(node.operator)) is None:
            continue
        w = graph.constants.get(name := node.input(place))
        if w is None or (node.operator in _PRODUCTS and w.ndim != 2):
            continue
        key = name, bool(node.attributes.pop("transB", 0))
        if key not in packed:
            with blaming(node):
                packed[key] = graph.add_constant(pack(w.T if key[1] else w))
        node.inputs[place] = packed[key]
        uses[name] -= 1
        if not uses[name]:
            del graph.constants[name]
