"""ONNX's operators, in terms of our primitives."""

from typing import Any

import numpy as np

from dnnkit.core.errors import InvalidArgument
from dnnkit.onnx.builder import Builder
from dnnkit.onnx.graph import Node, blaming
from dnnkit.onnx.operators import (  # noqa: F401  # Each registers its own.
    activations,
    arithmetic,
    convolution,
    integers,
    movement,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    resize,
)
from dnnkit.onnx.operators.registry import OPERATORS
from dnnkit.onnx.operators.shapes import SHAPE_ARITHMETIC

__all__ = ["OPERATORS", "SHAPE_ARITHMETIC", "lower"]


def lower(builder: Builder, node: Node, values: dict[str, Any]) -> dict[str, Any]:
    """The node's outputs, by name."""
    builder.node, inputs = node, [values[name] if name else None for name in node.inputs]
    while inputs and inputs[-1] is None:
        inputs.pop()
    with blaming(node), np.errstate(all="ignore"):
        results = OPERATORS[node.operator](builder, *inputs, **node.attributes)
        results = results if isinstance(results, list) else [results]
        if any(node.outputs[len(results) :]):
            raise InvalidArgument(f"it gives {len(results)} outputs, and not {len(node.outputs)}")
    arrays = (np.asarray(each) if isinstance(each, np.generic) else each for each in results)
    return {name: result for name, result in zip(node.outputs, arrays) if name}
