"""From DequantizeLinear, an operator and QuantizeLinear to one operator on codes. Every QuantizeLinear still rounds."""

from typing import Any, NamedTuple

import numpy as np

from dnnkit.onnx.graph import Graph, Node, blaming
from dnnkit.onnx.operators.quantization import code_type
from dnnkit.onnx.operators.registry import MICROSOFT
from dnnkit.onnx.passes.fusing import known_activation

_MOVE_CODES = ("MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Concat", "Resize")
_BYTES = (np.uint8, np.int8)


class _Coding(NamedTuple):
    codes: str
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int

    @property
    def is_bytes_with_one_scale(self) -> bool:
        return self.scale.size == 1 and self.zero_point.dtype in _BYTES

    @property
    def meaning(self) -> Any:
        return self.scale.tobytes(), self.zero_point.tobytes(), self.zero_point.dtype


def fuse(graph: Graph) -> None:
    fuser = _Fuser(graph)
    for node in graph.nodes:
        with blaming(node):
            fuser.fuse(node)
    graph.prune()


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self._graph, uses = graph, graph.uses()
        self._only_readers = {name: node for node in graph.nodes for name in node.inputs if name and uses[name] == 1}
        self._dequantized = {
            node.outputs[0]: coding
            for node in graph.nodes
            if node.operator == "DequantizeLinear" and (coding := self._coding(node, node.inputs[0]))
        }

    def fuse(self, node: Node) -> None:
        x = self._dequantized.get(node.input(0))
        if not x or not x.is_bytes_with_one_scale or not node.outputs[0] or any(node.outputs[1:]):
            return
        absorbed, attributes = [], {}
        if (reader := self._only_readers.get(node.outputs[0])) and (found := known_activation(self._graph, reader)):
            absorbed, attributes = [reader], {"activation": found}
            reader = self._only_readers.get(reader.outputs[0])
        y = self._coding(reader, reader.outputs[0]) if reader and reader.operator == "QuantizeLinear" else None
        if reader and y and y.is_bytes_with_one_scale:
            absorbed.append(reader)
        else:
            y = None
        other = self._dequantized.get(node.input(1))
        if node.operator == "Add" and y and other and other.is_bytes_with_one_scale:
            node.operator = f"{MICROSOFT}QLinearAdd"
            node.inputs = [*self._operand(x), *self._operand(other), *self._operand(y)[1:]]
        elif node.operator in _MOVE_CODES:
            if attributes or not self._moves_codes(node, y):
                return
        elif not (other and self._multiplies_codes(node, x, other, y)):
            return
        node.attributes |= attributes
        if absorbed:
            node.outputs = absorbed[-1].outputs
        for each in absorbed:
            each.outputs = [""]

    def _coding(self, node: Node, codes: str) -> _Coding | None:
        constants, attributes = self._graph.constants, node.attributes
        scale, zero_point = constants.get(node.inputs[1]), constants.get(node.input(2))
        if scale is None or scale.dtype != np.float32 or attributes.get("block_size") or attributes.get("precision"):
            return None
        if node.operator == "DequantizeLinear" and attributes.get("output_dtype", 0) > 1:  # which is float32
            return None
        if not node.input(2) and (codes in constants or node.operator == "QuantizeLinear"):
            dtype = constants[codes].dtype if codes in constants else code_type(None, attributes.get("output_dtype", 0))
            zero_point = np.zeros((), dtype)
        return None if zero_point is None else _Coding(codes, scale, zero_point, attributes.get("axis", 1))

    def _operand(self, coding: _Coding) -> list[str]:
        return [coding.codes, *map(self._graph.add_constant, (coding.scale, coding.zero_point))]

    def _moves_codes(self, node: Node, y: _Coding | None) -> bool:
        count = len(node.inputs) if node.operator == "Concat" else 1
        parts = [self._dequantized.get(name) for name in node.inputs[:count]]
        blends = node.attributes.get("mode", "nearest") != "nearest" or "extrapolation_value" in node.attributes
        blends |= node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        if not y or blends or not all(part and part.meaning == y.meaning for part in parts) or not y.scale.item() > 0:
            return False
        node.inputs[:count] = [part.codes for part in parts if part]
        return True

    def _multiplies_codes(self, node: Node, x: _Coding, w: _Coding, y: _Coding | None) -> bool:
        codes, attributes = self._graph.constants.get(w.codes), node.attributes
        if node.operator not in ("Conv", "Gemm", "MatMul") or codes is None or codes.dtype not in _BYTES:
            return False
        is_conv = node.operator == "Conv"
        outputs = 0 if is_conv or attributes.get("transB") else 1
        if not (is_conv or codes.ndim == 2) or (w.scale.size > 1 and w.axis % codes.ndim != outputs):
            return False
        if attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1:
            return False
        if (bias := self._bias(node.input(2), x.scale.ravel() * w.scale.ravel(), codes.shape[outputs])) is None:
            return False
        factors, result = [*self._operand(x), *self._operand(w)], self._operand(y)[1:] if y else ["", ""]
        node.operator = "QLinearConv" if is_conv else f"{MICROSOFT}QGemm"
        node.inputs = [*factors, *result, bias] if is_conv else [*factors, bias, *result]
        attributes.pop("beta", None)
        return True

    def _bias(self, name: str, unit: np.ndarray, outputs: int) -> str | None:
        """Its codes if they are in the unit of the sums, and otherwise its float32 values. None if it is no vector."""
        coding = self._dequantized.get(name)
        array = self._graph.constants.get(coding.codes if coding else name)
        if array is None or array.shape != (outputs,):
            return None if name else ""
        if coding and array.dtype == np.int32 and not coding.zero_point.any() and (coding.scale.ravel() == unit).all():
            return coding.codes
        return name
