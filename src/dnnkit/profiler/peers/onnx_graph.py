"""Building a small ONNX model on a trial's arrays."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from dnnkit.core.activation import Activation
from dnnkit.core.errors import Unsupported

OPSET, IR_VERSION = 20, 9
PLAIN_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "abs": "Abs",
    "gelu": "Gelu",
    "hardswish": "HardSwish",
    "mish": "Mish",
    "leaky_relu": "LeakyRelu",
    "elu": "Elu",
    "hardsigmoid": "HardSigmoid",
}


class Graph:
    """ONNX has only C order. So an array enters and leaves as it lies in memory, through a Transpose.

    The runtimes fold those into their channels-last kernels, or into the reordering that they would do anyway.
    """

    def __init__(self, order: tuple[int, ...] | None = None) -> None:
        """Without an `order`, every array is in C order."""
        self.inputs: dict[str, np.ndarray] = {}  # views in C order, to be bound without a copy
        self.outputs: dict[str, np.ndarray] = {}
        self._order = order
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def input(self, name: str, array: np.ndarray) -> str:
        self.inputs[name] = self._in_memory_order(array)
        return self._transposed(name, np.argsort(self._order or ()).tolist())

    def output(self, value: str, array: np.ndarray) -> None:
        self.outputs[self._transposed(value, list(self._order or ()))] = self._in_memory_order(array)

    def constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def serialized(self) -> bytes:
        inputs, outputs = (
            [helper.make_tensor_value_info(name, element_type(array), array.shape) for name, array in arrays.items()]
            for arrays in (self.inputs, self.outputs)
        )
        graph = helper.make_graph(self._nodes, "workload", inputs, outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        return model.SerializeToString()

    def _in_memory_order(self, array: np.ndarray) -> np.ndarray:
        return array if self._order is None else array.transpose(self._order)

    def _transposed(self, value: str, permutation: list[int]) -> str:
        return value if permutation == sorted(permutation) else self.node("Transpose", value, perm=permutation)


def element_type(array: np.ndarray) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def activated(graph: Graph, value: str, activation: Activation, dtype: np.dtype[Any]) -> str:
    name = activation.name
    if name in PLAIN_ACTIVATIONS:
        return graph.node(PLAIN_ACTIVATIONS[name], value, **dict(zip(("alpha", "beta"), activation.parameters)))
    if name in ("clip", "clipped_relu"):
        bounds = activation.parameters if name == "clip" else (0, activation.alpha)
        return graph.node("Clip", value, *(graph.constant(np.array(bound, dtype)) for bound in bounds))
    if name == "gelu_tanh":
        return graph.node("Gelu", value, approximate="tanh")
    if name == "silu":
        return graph.node("Mul", value, graph.node("Sigmoid", value))
    if activation == Activation("tanh"):
        return graph.node("Tanh", value)
    if name != "identity":
        raise Unsupported(f"has no operator for {activation}")
    return value
