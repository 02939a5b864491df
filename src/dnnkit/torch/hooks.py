"""The tables of the hooks around a module's `forward`. A hook must see real tensors, and no tape repeats it."""

from typing import Any

from torch import nn
from torch.nn.modules import module as globally


def global_hooks() -> tuple[Any, ...]:
    return (
        globally._global_forward_hooks,
        globally._global_forward_pre_hooks,
        globally._global_backward_hooks,
        globally._global_backward_pre_hooks,
    )


def own_hooks(module: nn.Module) -> tuple[Any, ...]:
    return module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
