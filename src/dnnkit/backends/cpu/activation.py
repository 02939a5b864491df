"""The activations on vectors. `core.activation` defines them."""

import math
from collections.abc import Callable, Sequence

from dnnkit.backends.cpu import vector_math as vm
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import Operand, Value

_VANISHED = 40  # from here on, the normal density is 0 in every type


def _gated(b: Builder, x: Value, gate: Value) -> Value:
    """x * gate, where a closed gate gives 0 even for -inf."""
    return b.select(gate.equals(0), 0, x * gate)


def _gelu(b: Builder, x: Value) -> Value:
    size = b.at_most(b.math("fabs", x), _VANISHED)
    factor, bell = vm.normal_tail(b, size)
    return b.fma(-size * factor, bell, b.at_least(x, 0))


def _gelu_slope(b: Builder, x: Value) -> Value:
    size = b.at_most(b.math("fabs", x), _VANISHED)
    factor, bell = vm.normal_tail(b, size)
    below_zero = b.fma(size, -((2 * math.pi) ** -0.5), factor) * bell
    return b.select(x < 0, below_zero, 1 - below_zero)


def _gelu_tanh(b: Builder, x: Value) -> Value:
    scale = math.sqrt(8 / math.pi)
    return vm.sigmoid(b, x * b.fma(x * x, 0.044715 * scale, scale), b.at_least(x, -vm.overflow(x)))


def _mish(b: Builder, x: Value) -> Value:
    # tanh(log(1 + e)) = n / (n + 2) with n = e * (e + 2), and is 1 in every type from x = 20.
    e = vm.exp(b, b.at_most(x, 20))
    n = e * (e + 2)
    return _gated(b, x, n / (n + 2))


def _power(b: Builder, x: Value, alpha: Value, beta: Value, gamma: Value, floor: Value) -> Value:
    base = b.fma(x, beta, alpha)
    return b.select(base <= floor, 0, vm.exp(b, gamma * vm.log(b, b.at_least(base, floor))))


# Each takes the builder, x, and its parameters.
_SHORT: dict[str, Callable[..., Value]] = {
    "identity": lambda b, x: x,
    "relu": lambda b, x: b.at_least(x, 0),
    "abs": lambda b, x: b.math("fabs", x),
    "hardswish": lambda b, x: b.at_least(x, -3) * (b.clamp(x + 3, 0, 6) * (1 / 6)),
    "leaky_relu": lambda b, x, alpha: b.select(x > 0, x, alpha * x),
    "clipped_relu": lambda b, x, alpha: b.clamp(x, 0, alpha),
    "hardsigmoid": lambda b, x, alpha, beta: b.clamp(b.fma(x, alpha, beta), 0, 1),
    "linear": lambda b, x, alpha, beta: b.fma(x, alpha, beta),
    "clip": lambda b, x, alpha, beta: b.clamp(x, alpha, beta),
}
_LONG: dict[str, Callable[..., Value]] = {
    "sigmoid": vm.sigmoid,
    "softplus": lambda b, x: b.at_least(x, 0) + vm.log1p(b, vm.decay(b, -b.math("fabs", x))),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda b, x: vm.sigmoid(b, x, b.at_least(x, -vm.overflow(x))),
    "mish": _mish,
    "elu": lambda b, x, alpha: b.select(x > 0, x, alpha * vm.expm1(b, b.at_most(x, 0))),
    "tanh": lambda b, x, alpha, beta: beta * vm.tanh(b, alpha * x),
    "power": _power,
}


def _bell(b: Builder, x: Value) -> Value:
    """The slope of the sigmoid."""
    e = vm.decay(b, -b.math("fabs", x))
    return e / ((e + 1) * (e + 1))


def _gate_slope(b: Builder, u: Value, stretch: Value) -> Value:
    """That of x * sigmoid(u), where `stretch` is x times the slope of u."""
    e = vm.decay(b, -b.math("fabs", u))
    share = 1 / (e + 1)
    return share * (b.select(u < 0, e, 1) + _gated(b, stretch, e * share))


def _between(b: Builder, x: Value, low: Operand, high: Operand, inside: Operand) -> Value:
    return b.select((x > low) & (x < high), b.constant(x.type, inside), 0)


def _gelu_tanh_slope(b: Builder, x: Value) -> Value:
    scale = math.sqrt(8 / math.pi)
    u, du = (x * b.fma(x * x, cubic * scale, scale) for cubic in (0.044715, 0.134145))
    return _gate_slope(b, u, du)


def _mish_slope(b: Builder, x: Value) -> Value:
    x = b.at_most(x, 21)
    e = vm.exp(b, x)
    n = e * (e + 2)
    return n / (n + 2) + _gated(b, x, 4 * e * (e + 1) / (n + 2) / (n + 2))


# Likewise, for the derivatives.
_SHORT_SLOPES: dict[str, Callable[..., Value]] = {
    "identity": lambda b, x: b.constant(x.type, 1),
    "relu": lambda b, x: b.select(x > 0, b.constant(x.type, 1), 0),
    "abs": lambda b, x: b.select(x.equals(0), 0, b.math("copysign", b.constant(x.type, 1), x)),
    "hardswish": lambda b, x: b.select(x <= -3, 0, b.select(x >= 3, 1, b.fma(x, 1 / 3, 0.5))),
    "leaky_relu": lambda b, x, alpha: b.select(x > 0, 1, alpha),
    "clipped_relu": lambda b, x, alpha: _between(b, x, 0, alpha, 1),
    "hardsigmoid": lambda b, x, alpha, beta: _between(b, alpha * x, -beta, 1 - beta, alpha),
    "linear": lambda b, x, alpha, beta: alpha,
    "clip": lambda b, x, alpha, beta: _between(b, x, alpha, beta, 1),
}
_LONG_SLOPES: dict[str, Callable[..., Value]] = {
    "sigmoid": _bell,
    "softplus": vm.sigmoid,
    "gelu": _gelu_slope,
    "gelu_tanh": _gelu_tanh_slope,
    "silu": lambda b, x: _gate_slope(b, x, x),
    "mish": _mish_slope,
    "elu": lambda b, x, alpha: b.select(x > 0, 1, alpha * vm.decay(b, b.at_most(x, 0))),
    "tanh": lambda b, x, alpha, beta: 4 * alpha * beta * _bell(b, 2 * alpha * x),
    "power": lambda b, x, alpha, beta, gamma, floor: beta * gamma * _power(b, x, alpha, beta, gamma - 1, floor),
}


def _power_slope_from_output(b: Builder, y: Value, alpha: Value, beta: Value, gamma: Value, floor: Value) -> Value:
    slope = beta * gamma * vm.exp(b, (1 - 1 / gamma) * vm.log(b, y))
    return b.select((y <= 0) | gamma.equals(0), 0, slope)


# Likewise, from the result. The others that have one pass x on wherever their slope is 1, or are linear.
_SLOPES_FROM_OUTPUT: dict[str, Callable[..., Value]] = {
    "sigmoid": lambda b, y: y * (1 - y),
    "softplus": lambda b, y: -vm.expm1(b, -b.at_least(y, 0)),
    "elu": lambda b, y, alpha: b.select(y > 0, 1, y + alpha),
    "tanh": lambda b, y, alpha, beta: b.select(beta.equals(0), 0, alpha / beta) * (beta - y) * (beta + y),
    "power": _power_slope_from_output,
    "hardsigmoid": lambda b, y, alpha, beta: _between(b, y, 0, 1, alpha),
}


def is_long(name: str) -> bool:
    return name in _LONG


def activate(b: Builder, name: str, x: Value, parameters: Sequence[Value], *, inline: bool = False) -> Value:
    body = (_SHORT | _LONG)[name]
    return _call(b, name, body, x, parameters) if is_long(name) and not inline else body(b, x, *parameters)


def slope(b: Builder, name: str, x: Value, parameters: Sequence[Value], *, inline: bool = False) -> Value:
    body = (_SHORT_SLOPES | _LONG_SLOPES)[name]
    return _call(b, f"{name}_slope", body, x, parameters) if is_long(name) and not inline else body(b, x, *parameters)


def slope_from_output(b: Builder, name: str, y: Value, parameters: Sequence[Value]) -> Value:
    return (_SHORT_SLOPES | _SLOPES_FROM_OUTPUT)[name](b, y, *parameters)


def _call(b: Builder, name: str, body: Callable[..., Value], x: Value, parameters: Sequence[Value]) -> Value:
    """A long one becomes a function: inlined for each sum of a tile, it would take longer to compile than the rest."""
    if name not in b.module.functions:
        function = Builder(b.module, name, [x.type] * (1 + len(parameters)), x.type)
        function.give(body(function, *function.parameters))
    return b.call(x.type, b.address_of(b.module.functions[name]), x, *parameters)
