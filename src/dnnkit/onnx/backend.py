"""The `onnx.backend` interface."""

from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from dnnkit.core import checks
from dnnkit.core.errors import Error, InvalidArgument
from dnnkit.onnx.elements import check_runs
from dnnkit.onnx.graph import blaming
from dnnkit.onnx.model import PreparedModel, arrays_by_name
from dnnkit.onnx.passes import optimize
from dnnkit.onnx.reading import read
from dnnkit.onnx.running.devices import open_device


class Backend(base.Backend):
    """The `onnx.backend` interface as a class. ONNX's test runner passes keywords of its own, which are ignored."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **ignored: Any) -> PreparedModel:
        """Check, fold, fuse and pack a model: a ModelProto, its bytes or its path. `device` is CPU, CUDA or CUDA:N."""
        opened, graph = open_device(device), read(model)
        optimize(graph, opened.pack)
        return PreparedModel(graph, opened)

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[np.ndarray, ...]:
        """Prepare a model and run it once."""
        return cls.prepare(model, device).run(inputs)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **keywords: Any
    ) -> tuple[np.ndarray, ...]:
        """Run one NodeProto on a list or a dict of arrays. Its opset is `opset_version`, by default the newest."""
        if not isinstance(node, onnx.NodeProto):
            raise InvalidArgument(f"node must be a NodeProto, got {type(node).__name__}")
        named, declared = arrays_by_name([name for name in node.input if name], inputs), []
        for name, array in named.items():
            with blaming(f"the input {name!r}"):
                check_runs(array.dtype)
                declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None))
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = checks.integer("opset_version", keywords.get("opset_version", onnx.defs.onnx_opset_version()), 1)
        opset = helper.make_opsetid("", version)
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device).run(named)

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **ignored: Any) -> bool:
        """Whether the model is valid, and has only operators that are supported."""
        try:
            open_device(device), read(model)
        except Error:
            return False
        return True

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether `device`, as `prepare` takes it, can be used in this process."""
        try:
            return bool(open_device(device))
        except Error:
            return False
