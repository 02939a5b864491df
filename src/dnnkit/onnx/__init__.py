"""ONNX models on dnnkit's kernels. The module itself is a backend in the sense of `onnx.backend`."""

from dnnkit.core import extras

if _absence := extras.why_missing("onnx"):
    raise ModuleNotFoundError(_absence, name="onnx")

from dnnkit.onnx.backend import Backend
from dnnkit.onnx.model import PreparedModel

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
