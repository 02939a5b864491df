"""Activations. Fusing asks `activation_of`, so an operator means the same alone and fused."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnkit.core import checks
from dnnkit.core.activation import Activation
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.elements import is_floating
from dnnkit.onnx.operators.registry import OPERATORS, operator
from dnnkit.onnx.values import activate, combine

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_PLAIN = ("Relu", "Sigmoid", "Softplus", "Abs", "HardSwish", "Mish", "Tanh")


def _clip(min: Any = None, max: Any = None) -> Activation | None:
    """Its bounds are attributes or inputs. Those that are integers or not yet known need other kernels."""
    bounds = [-math.inf if min is None else min, math.inf if max is None else max]
    if not all(
        isinstance(each, float) or (isinstance(each, np.ndarray) and is_floating(each.dtype)) for each in bounds
    ):
        return None
    low, high = (float(np.asarray(each).item()) for each in bounds)
    return Activation("clip", low, high) if low <= high and (min is not None or max is not None) else None


ACTIVATIONS: dict[str, Callable[..., Activation | None]] = {
    **{name: functools.partial(Activation, name.lower()) for name in _PLAIN},
    "Gelu": lambda approximate="none": Activation(_GELUS[checks.one_of("approximate", approximate, _GELUS)]),
    "LeakyRelu": lambda alpha=0.01: Activation("leaky_relu", alpha),
    "Elu": lambda alpha=1.0: Activation("elu", alpha),
    "HardSigmoid": lambda alpha=0.2, beta=0.5: Activation("hardsigmoid", alpha, beta),
    "Swish": lambda alpha=1.0: Activation("silu") if alpha == 1 else None,
    "Clip": _clip,
}


def activation_of(name: str, parameters: Sequence[Value], attributes: dict[str, Any]) -> Activation | None:
    """`parameters` are the inputs after the first."""
    return ACTIVATIONS[name](*parameters, **attributes) if name in ACTIVATIONS else None


def _alone(name: str, b: Builder, x: Value, **attributes: Any) -> Value:
    return activate(b, x, activation_of(name, (), attributes))


OPERATORS.update({name: functools.partial(_alone, name) for name in ACTIVATIONS})


@operator("Swish")
def swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return _alone("Swish", b, x)
    return combine(b, "multiply", x, combine(b, "multiply", x, alpha, Activation("sigmoid")))


@operator("Clip")
def clip(b: Builder, x: Value, min: Value = None, max: Value = None) -> Value:
    if activation := _clip(min, max):
        return activate(b, x, activation)
    for operation, bound in (("maximum", min), ("minimum", max)):
        x = x if bound is None else combine(b, operation, x, bound)
    return x
