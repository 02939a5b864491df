"""The limit that all backward passes here share."""

import torch

from dnnkit.core.errors import Unsupported


def refuse_second_derivative(call: str) -> None:
    """At the start of a backward pass, where autograd records only under create_graph=True.

    `once_differentiable` would not do: it lets a gradient penalty pass as a constant when dy needs no gradient.
    """
    if torch.is_grad_enabled():
        raise Unsupported(f"{call} has no second derivative, so its backward pass cannot run with create_graph=True")
