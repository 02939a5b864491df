"""The public names of the Python packages."""

import importlib
import inspect
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODULES = ("dnnkit", "dnnkit.torch", "dnnkit.torch.functional", "dnnkit.torch.distributed", "dnnkit.onnx")

# A class's other methods serve dnnkit itself, or are its base's.
METHODS = {"PreparedModel": ("run",), "SyncBatchNorm": ("forward", "convert_sync_batchnorm")}
PRIVATE_CONSTRUCTORS = ("Explanation", "Packed", "Plan", "PreparedModel", "RnnSaved")


def members(module_name):
    """Each function, class and method, by its name within the module."""
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__, key=str.lower):
        if not inspect.ismodule(member := getattr(module, name)):
            yield name, member
            yield from ((f"{name}.{method}", getattr(member, method)) for method in METHODS.get(name, ()))


def parameters(member):
    """Without their annotations. A class that only dnnkit instantiates has none."""
    if inspect.isclass(member) and (issubclass(member, Exception) or member.__name__ in PRIVATE_CONSTRUCTORS):
        return []
    own = inspect.signature(member).parameters.values()
    return [each.replace(annotation=each.empty) for each in own if each.name != "self"]
