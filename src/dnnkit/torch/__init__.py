"""dnnkit in PyTorch models."""

import importlib
from importlib import metadata
from typing import Any

from dnnkit.core import extras

if _absence := extras.why_missing("torch"):
    raise ModuleNotFoundError(_absence, name="torch")

from dnnkit.torch import functional
from dnnkit.torch.acceleration import accelerate, restore
from dnnkit.torch.explanation import Explanation, explain

__all__ = ["Explanation", "accelerate", "distributed", "explain", "functional", "restore"]

# Registering the backend loads Dynamo, which takes seconds. An installed package leaves that to its entry point.
if not metadata.entry_points(group="torch_dynamo_backends", name="dnnkit"):
    importlib.import_module(f"{__name__}.backend").register()


def __getattr__(name: str) -> Any:
    if name != "distributed":  # which loads Dynamo too
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
