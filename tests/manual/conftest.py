import importlib.util

if not all(map(importlib.util.find_spec, ("torch", "triton", "onnx", "onnxruntime"))):
    collect_ignore_glob = ["*.py"]
