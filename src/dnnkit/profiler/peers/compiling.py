"""What the sides that go through `torch.compile` share."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch._functorch.config

torch._functorch.config.donated_buffer = False  # which would allow only one backward pass


def compiled_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """Past a few compilations of one function PyTorch would run it eagerly, so each side has a copy of the code."""
    own = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    return torch.compile(own, dynamic=False, fullgraph=True)
