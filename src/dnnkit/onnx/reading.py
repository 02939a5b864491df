"""From a file or a ModelProto to a checked Graph."""

import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from dnnkit.core.dtypes import FLOAT32
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.onnx.elements import check_runs, dtype_of
from dnnkit.onnx.graph import Graph, Node, Signature, blaming
from dnnkit.onnx.stored import array_of
from dnnkit.onnx.support import check_supported

MOST_FILE_BYTES = 2**31 - 1  # Protocol Buffers' own limit


def read(model: Any) -> Graph:
    """`model` is a ModelProto, its bytes or its path. It is left as it is."""
    path = Path(os.fsdecode(model)) if isinstance(model, str | os.PathLike) else None
    if path and "\0" in str(path):
        raise InvalidArgument("model is a string with a null in it, so it is no path; pass a file's contents as bytes")
    subject = repr(str(path)) if path else "the model"
    proto = _parsed(_bytes_of(path) if path else model, subject)
    if not (proto.graph.output and proto.opset_import):
        raise InvalidArgument(f"{subject} has no outputs or no opset: it is cut off, or no ONNX model")
    with blaming(subject):
        if proto.functions:
            proto = _inlined(proto)
        opsets = {_domain(each): each.version for each in proto.opset_import}
        if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
            raise Unsupported(f"it has opset {opsets['']}, and the installed onnx knows up to {newest}")
        graph = _outline(proto.graph, opsets)
        nodes = dict(zip(graph.nodes, proto.graph.node))
        graph.prune()
        check_supported(graph, nodes)
        for node in graph.nodes:
            with blaming(node):
                _check_schema(nodes[node], opsets, proto.ir_version)
                node.attributes = {each.name: _attribute(each, path) for each in nodes[node].attribute}
            if node.operator == "BatchNormalization" and any(nodes[node].output[1:]):
                node.attributes["training_mode"] = 1  # Before opset 14 only its outputs show that, used or not.
            if node.operator == "Clip" and node.opset < 11:
                node.attributes = {"min": FLOAT32.lowest, "max": -FLOAT32.lowest} | node.attributes
        for name, tensor in graph.constants.items():
            with blaming(f"the initializer {name!r}"):
                graph.constants[name] = array_of(tensor, path)
    return graph


def _bytes_of(path: Path) -> bytes:
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise InvalidArgument(f"{str(path)!r} is over 2 GB, so it is no ONNX model")
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {str(path)!r}: {error.strerror}") from None


def _parsed(model: Any, subject: str) -> Any:
    if isinstance(model, onnx.ModelProto):
        return model
    if not isinstance(model, bytes):
        raise InvalidArgument(f"model must be a ModelProto, its bytes or its path, got {type(model).__name__}")
    try:
        return onnx.load_model_from_string(model)
    except DecodeError:
        raise InvalidArgument(f"{subject} is cut off, or no ONNX model") from None


def _inlined(proto: Any) -> Any:
    from onnx import inliner

    try:
        return inliner.inline_local_functions(proto)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InvalidArgument(f"its functions are invalid: {error}") from None


def _domain(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def _outline(proto: Any, opsets: dict[str, int]) -> Graph:
    """With its tensors and attributes still unread."""
    constants = {each.name: each for each in proto.initializer}
    constants |= {each.values.name: each for each in proto.sparse_initializer}
    inputs = [_signature(each) for each in proto.input if each.name not in constants]
    known, nodes = {*constants, *(each.name for each in inputs)}, []
    for each in proto.node:
        operator, name = f"{_domain(each)}.{each.op_type}".removeprefix("."), each.name or next(iter(each.output), "")
        nodes.append(node := Node(operator, name, list(each.input), list(each.output), {}, opsets.get("", 0)))
        if missing := [name for name in node.inputs if name and name not in known]:
            raise InvalidArgument(f"{node} reads {missing[0]!r}, which nothing before it gives")
        if again := known.intersection(node.outputs):
            raise InvalidArgument(f"{node} gives {min(again)!r} a second time")
        known.update(filter(None, node.outputs))
    if missing := [each.name for each in proto.output if each.name not in known]:
        raise InvalidArgument(f"nothing gives the output {missing[0]!r}")
    return Graph(inputs, [each.name for each in proto.output], nodes, constants)


def _signature(value: Any) -> Signature:
    with blaming(f"the input {value.name!r}"):
        if not value.type.HasField("tensor_type"):
            raise Unsupported(f"it is no tensor, but has a {value.type.WhichOneof('value')}")
        declared = value.type.tensor_type
        check_runs(dtype := dtype_of(declared.elem_type))
    shape = tuple(
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param or "?"
        for each in declared.shape.dim
    )
    return Signature(value.name, dtype, shape if declared.HasField("shape") else None)


def _check_schema(node: Any, opsets: dict[str, int], ir_version: int) -> None:
    if node.domain or any(each.type in (each.TENSOR, each.SPARSE_TENSOR) for each in node.attribute):
        return  # The checker would copy the tensor, or look for its file.
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = min(max(ir_version, 3), onnx.IR_VERSION), opsets
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        raise InvalidArgument(str(error).partition("\n")[0]) from None


def _attribute(attribute: Any, path: Path | None) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type in (attribute.TENSOR, attribute.SPARSE_TENSOR):
        return array_of(value, path)
    if attribute.type == attribute.STRINGS:
        return [each.decode() for each in value]
    return value.decode() if attribute.type == attribute.STRING else value
