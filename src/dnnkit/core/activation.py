"""The activations: their names, their parameters and what they compute."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument

PARAMETERS = ("alpha", "beta", "gamma")

# Each activation's parameters, with their defaults.
DEFAULTS: dict[str, tuple[float, ...]] = {
    "identity": (),
    "relu": (),
    "sigmoid": (),
    "softplus": (),
    "abs": (),
    "gelu": (),
    "gelu_tanh": (),
    "silu": (),
    "hardswish": (),
    "mish": (),
    "leaky_relu": (0.01,),
    "clipped_relu": (6.0,),
    "elu": (1.0,),
    "tanh": (1.0, 1.0),
    "power": (0.0, 1.0, 1.0),
    "hardsigmoid": (1 / 6, 0.5),
    "linear": (1.0, 0.0),
    "clip": (-math.inf, math.inf),
}


@dataclass(frozen=True, slots=True, init=False)
class Activation:
    """An activation and its parameters, for any `activation=`. A parameter that it does not take reads as 0.

    name: identity, relu, sigmoid, softplus, abs, gelu, gelu_tanh, silu, hardswish or mish; or, with these defaults,
        leaky_relu (0.01), clipped_relu (6), elu (1), tanh (1, 1), power (0, 1, 1), hardsigmoid (1/6, 0.5),
        linear (1, 0) or clip (-inf, inf).
    """

    name: str
    alpha: float
    beta: float
    gamma: float

    def __init__(
        self, name: str, alpha: float | None = None, beta: float | None = None, gamma: float | None = None
    ) -> None:
        defaults = DEFAULTS[checks.one_of("activation", name, DEFAULTS)]
        object.__setattr__(self, "name", name)
        for index, (parameter, value) in enumerate(zip(PARAMETERS, (alpha, beta, gamma))):
            if value is None:
                value = defaults[index] if index < len(defaults) else 0.0
            value = checks.real(f"{parameter} of {name}", value)
            if index >= len(defaults) and value != 0:
                raise InvalidArgument(f"activation {name} takes no {parameter}, got {parameter}={value}")
            object.__setattr__(self, parameter, value)
        if name == "clip" and self.alpha > self.beta:
            raise InvalidArgument(f"clip needs alpha <= beta, got alpha={self.alpha}, beta={self.beta}")

    @property
    def parameters(self) -> tuple[float, ...]:
        """The values of those parameters that it takes."""
        return (self.alpha, self.beta, self.gamma)[: len(DEFAULTS[self.name])]

    def __repr__(self) -> str:
        given = "".join(f", {name}={value}" for name, value in zip(PARAMETERS, self.parameters))
        return f"Activation({self.name!r}{given})"

    def reference(self, x: np.ndarray, *, power_floor: float = 1e-6) -> np.ndarray:
        """The definition, on float64. NaN stays NaN, and an infinity gives the limit."""
        a, b, g = self.alpha, self.beta, self.gamma
        definitions: dict[str, Callable[[], Any]] = {
            "identity": lambda: x,
            "relu": lambda: np.maximum(x, 0),
            "sigmoid": lambda: _sigmoid(x),
            "softplus": lambda: np.logaddexp(x, 0),
            "abs": lambda: np.abs(x),
            "gelu": lambda: _gated(x, _normal_distribution(x)),
            "gelu_tanh": lambda: _gated(x, _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
            "silu": lambda: _gated(x, _sigmoid(x)),
            "hardswish": lambda: _gated(x, np.clip(x + 3, 0, 6) / 6),
            "mish": lambda: _gated(x, np.tanh(np.logaddexp(x, 0))),
            "leaky_relu": lambda: np.where(x > 0, x, a * x),
            "clipped_relu": lambda: np.minimum(np.maximum(x, 0), a),
            "elu": lambda: np.where(x > 0, x, a * np.expm1(x)),
            "tanh": lambda: b * np.tanh(a * x),
            "power": lambda: np.where(a + b * x <= power_floor, 0, (a + b * x) ** g),
            "hardsigmoid": lambda: np.clip(a * x + b, 0, 1),
            "linear": lambda: a * x + b,
            "clip": lambda: np.clip(x, a, b),
        }
        with np.errstate(all="ignore"):
            return np.where(np.isnan(x), x, definitions[self.name]())

    def slope(self, x: np.ndarray, *, power_floor: float = 1e-6) -> np.ndarray:
        """The derivative, on float64. At a kink it is PyTorch's."""
        a, b, g = self.alpha, self.beta, self.gamma

        def gelu_tanh() -> np.ndarray:
            u, du = (math.sqrt(8 / math.pi) * each for each in (x + 0.044715 * x**3, x + 0.134145 * x**3))
            return _sigmoid(u) + _gated(du, _sigmoid(u) * _sigmoid(-u))

        def mish() -> np.ndarray:
            softplus = np.logaddexp(x, 0)
            return np.tanh(softplus) + _gated(x, _sigmoid(x) / np.cosh(softplus) ** 2)

        definitions: dict[str, Callable[[], Any]] = {
            "identity": lambda: np.ones_like(x),
            "relu": lambda: x > 0,
            "sigmoid": lambda: _sigmoid(x) * _sigmoid(-x),
            "softplus": lambda: _sigmoid(x),
            "abs": lambda: np.sign(x),
            "gelu": lambda: _normal_distribution(x) + _gated(x, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
            "gelu_tanh": gelu_tanh,
            "silu": lambda: _sigmoid(x) + _gated(x, _sigmoid(x) * _sigmoid(-x)),
            "hardswish": lambda: np.where(x <= -3, 0, np.where(x >= 3, 1, x / 3 + 0.5)),
            "mish": mish,
            "leaky_relu": lambda: np.where(x > 0, 1, a),
            "clipped_relu": lambda: (x > 0) & (x < a),
            "elu": lambda: np.where(x > 0, 1, a * np.exp(x)),
            "tanh": lambda: a * b / np.cosh(a * x) ** 2,
            "power": lambda: np.where(a + b * x <= power_floor, 0, b * g * (a + b * x) ** (g - 1)),
            "hardsigmoid": lambda: a * ((a * x + b > 0) & (a * x + b < 1)),
            "linear": lambda: np.full_like(x, a),
            "clip": lambda: (x > a) & (x < b),
        }
        with np.errstate(all="ignore"):
            return np.asarray(definitions[self.name](), np.float64)

    @property
    def output_fixes_slope(self) -> bool:
        if self.name in ("leaky_relu", "elu"):
            return self.alpha >= 0
        return self.name not in ("abs", "gelu", "gelu_tanh", "silu", "hardswish", "mish")

    def slope_from_output(self, y: np.ndarray) -> np.ndarray:
        """The derivative where the activation gave `y`, if `output_fixes_slope`."""
        a, b, g = self.alpha, self.beta, self.gamma
        definitions: dict[str, Callable[[], Any]] = {
            "sigmoid": lambda: y * (1 - y),
            "softplus": lambda: -np.expm1(-np.maximum(y, 0)),
            "elu": lambda: np.where(y > 0, 1, y + a),
            "tanh": lambda: a * (b - y) * (b + y) / b if b else np.zeros_like(y),
            "power": lambda: np.where(y <= 0, 0, b * g * y ** (1 - 1 / g)) if g else np.zeros_like(y),
            "hardsigmoid": lambda: a * ((y > 0) & (y < 1)),
        }
        with np.errstate(all="ignore"):  # The rest are linear, or pass x on wherever their slope is 1.
            return np.asarray(definitions[self.name](), np.float64) if self.name in definitions else self.slope(y)

    @property
    def has_flats(self) -> bool:
        """Whether it is constant over some range. There the gradient is 0, even if dy is infinite or NaN."""
        return self.name in ("relu", "clipped_relu", "clip", "hardsigmoid", "hardswish", "power")

    @property
    def window(self) -> tuple[float, float, float] | None:
        """For the ReLU family: the slope is 1 strictly between the first two numbers, and elsewhere the third.

        A bound of NaN is none, so that even an infinity lies within it.
        """
        return {
            "relu": (0.0, math.nan, 0.0),
            "leaky_relu": (0.0, math.nan, self.alpha),
            "clipped_relu": (0.0, self.alpha, 0.0),
            "clip": (self.alpha, self.beta, 0.0),
        }.get(self.name)


def _normal_distribution(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gated(x: np.ndarray, gate: np.ndarray) -> np.ndarray:
    """x * gate, where a closed gate gives 0 even for -inf."""
    return np.where(gate == 0, 0, x * gate)


def as_activation(value: Any) -> Activation:
    """What `activation=` accepts: None, a name or an Activation."""
    return value if isinstance(value, Activation) else Activation("identity" if value is None else value)
