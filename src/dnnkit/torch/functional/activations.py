"""Activations, alone and fused into a layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.torch.functional import autocast, shapes
from dnnkit.torch.functional.gradients import LikeFirst
from dnnkit.torch.functional.layouts import result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import ACTIVATION, FLAG, NAME, Kind, Options, activation_of


def activate(
    x: Tensor, activation: str | dk.Activation, *, propagate_nan: bool = True, algorithm: str = "auto"
) -> Tensor:
    """`dk.activate`, with a gradient. It saves its result where that fixes the slope, and otherwise `x`."""
    return _ACTIVATE(x, activation=activation, propagate_nan=propagate_nan, algorithm=algorithm)


class _Activate(Operator):
    name, tensors = "activate", ("Tensor x",)
    options: Mapping[str, Kind] = {"activation": ACTIVATION, "propagate_nan": FLAG, "algorithm": NAME}

    def run(self, x: Tensor, **options: Any) -> Tensor:
        return dk.activate(x, **options)

    def predict(self, x: Tensor, **options: Any) -> Tensor:
        shapes.check(dk.activate, x=x, **options)
        return result_like(x)

    def cast(self, device: str, tensors: Sequence[Any], options: Options) -> Sequence[Any]:
        widens = device == "cuda" and activation_of(options["activation"]).name in ("softplus", "power")
        return [autocast.cast(tensors[0], torch.float32)] if widens else tensors

    def keep(self, ctx: Any, y: Tensor, x: Tensor) -> None:
        ctx.from_output = activation_of(ctx.options["activation"]).output_fixes_slope
        ctx.save_for_backward(y if ctx.from_output else x)

    def backward(self, ctx: Any, dy: Tensor) -> Sequence[Any]:
        return [_BACKWARD(dy, *ctx.saved_tensors, activation=ctx.options["activation"], from_output=ctx.from_output)]


class _Backward(LikeFirst):
    def keep(self, ctx: Any, dx: Tensor, dy: Tensor, x: Tensor) -> None:
        ctx.save_for_backward(x)

    def backward(self, ctx: Any, ddx: Tensor) -> Sequence[Any]:
        activation = activation_of(ctx.options["activation"])
        is_straight = activation.window or activation.name in ("identity", "linear", "abs", "hardsigmoid")
        if ctx.needs_input_grad[1] and not is_straight:
            raise dk.Unsupported(f"{activation} has no second derivative in dnnkit; use PyTorch's own activation there")
        return self(ddx, *ctx.saved_tensors, **ctx.options) if ctx.needs_input_grad[0] else None, None


_ACTIVATE = _Activate()
_BACKWARD = _Backward(dk.activate_backward, "x", {"activation": ACTIVATION, "from_output": FLAG})


class Layer(Operator):
    """An operator on x, weights, a bias and perhaps a residual, which ends in an activation."""

    def cast(self, device: str, tensors: Sequence[Any], options: Options) -> Sequence[Any]:
        return autocast.cast_layer(device, *tensors)

    def recorded_as(self, tensors: Sequence[Any], options: Options) -> Tensor | None:
        if activation_of(options["activation"]).output_fixes_slope:
            return None
        return activate(self(*tensors, **options | {"activation": None}), options["activation"])

    def needed_for_slope(self, ctx: Any, y: Tensor) -> Tensor | None:
        return None if activation_of(ctx.options["activation"]).name == "identity" else y

    def before_activation(self, ctx: Any, dy: Tensor, y: Tensor | None) -> Tensor:
        return dy if y is None else _BACKWARD(dy, y, activation=ctx.options["activation"], from_output=True)
