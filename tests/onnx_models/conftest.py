import importlib.util

if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
    collect_ignore_glob = ["*.py"]
