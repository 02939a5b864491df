"""The activations inside a kernel: the counterpart of core/activation.py."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import maths
from dnnkit.backends.gpu.arguments import real
from dnnkit.core.activation import Activation
from dnnkit.core.dtypes import DType


class KernelActivation(NamedTuple):
    """The name is compiled in, and the parameters arrive at run time."""

    kind: Any
    alpha: Any
    beta: Any
    gamma: Any
    power_floor: Any
    rough: Any  # whether results are rounded to 16 bits; see maths.py


def kernel_activation(activation: Activation, power_floor: float, dtype: DType) -> KernelActivation:
    values = (activation.alpha, activation.beta, activation.gamma, power_floor)
    alpha, beta, gamma, floor = (real(value, dtype) for value in values)
    return KernelActivation(activation.name, alpha, beta, gamma, floor, rough=dtype.size == 2)


@triton.jit
def activate(x: tl.tensor, activation: KernelActivation) -> tl.tensor:
    """NaN stays NaN, and an infinity gives the limit."""
    KIND: tl.constexpr = activation.kind
    ROUGH: tl.constexpr = activation.rough
    alpha, beta = activation.alpha, activation.beta
    if KIND == "identity":
        y = x
    elif KIND == "relu":
        y = maths.at_least(x, 0.0)
    elif KIND == "sigmoid":
        y = maths.sigmoid(x, ROUGH)
    elif KIND == "softplus":
        y = maths.softplus(x, ROUGH)
    elif KIND == "abs":
        y = tl.abs(x)
    elif KIND == "gelu":
        y = _gated(x, maths.normal_cdf(x, ROUGH))
    elif KIND == "gelu_tanh":
        y = _gated(x, maths.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x), ROUGH))  # sqrt(8 / pi)
    elif KIND == "silu":
        y = _gated(x, maths.sigmoid(x, ROUGH))
    elif KIND == "hardswish":
        y = _gated(x, maths.clip(x + 3, 0.0, 6.0) * (1 / 6))
    elif KIND == "mish":
        power = maths.exp(tl.where(x < 40, x, 40.0), ROUGH)  # Its square is finite, and the gate is 1 by then.
        y = _gated(x, power * (power + 2) * maths.reciprocal(power * (power + 2) + 2, ROUGH))
    elif KIND == "leaky_relu":
        y = tl.where(x > 0, x, alpha * x)
    elif KIND == "clipped_relu":
        y = maths.clip(x, 0.0, alpha)
    elif KIND == "elu":
        y = tl.where(x > 0, x, alpha * maths.expm1(x, ROUGH))
    elif KIND == "tanh":
        y = beta * maths.tanh(alpha * x, ROUGH)
    elif KIND == "power":
        y = _power(x, activation, activation.gamma)
    elif KIND == "hardsigmoid":
        y = maths.clip(alpha * x + beta, 0.0, 1.0)
    elif KIND == "linear":
        y = alpha * x + beta
    else:
        tl.static_assert(KIND == "clip")
        y = maths.clip(x, alpha, beta)
    return y


@triton.jit
def slope(x: tl.tensor, activation: KernelActivation) -> tl.tensor:
    """The derivative. At a kink it is PyTorch's."""
    KIND: tl.constexpr = activation.kind
    ROUGH: tl.constexpr = activation.rough
    alpha, beta, one = activation.alpha, activation.beta, tl.full(x.shape, 1, x.dtype)
    if KIND == "identity":
        y = one
    elif KIND == "relu":
        y = tl.where(x > 0, one, 0.0)
    elif KIND == "sigmoid":
        y = _bell(x, ROUGH)
    elif KIND == "softplus":
        y = maths.sigmoid(x, ROUGH)
    elif KIND == "abs":
        y = tl.where(x == 0, 0.0, tl.where(x > 0, one, -one))
    elif KIND == "gelu":
        y = maths.normal_cdf(x, ROUGH) + _gated(x, maths.gaussian(x, ROUGH) * 0.3989422804014327)
    elif KIND == "gelu_tanh":
        u = 1.5957691216057308 * (x + 0.044715 * x * x * x)
        y = maths.sigmoid(u, ROUGH) + _gated(1.5957691216057308 * (x + 0.134145 * x * x * x), _bell(u, ROUGH))
    elif KIND == "silu":
        y = maths.sigmoid(x, ROUGH) + _gated(x, _bell(x, ROUGH))
    elif KIND == "hardswish":
        y = tl.where(x <= -3, 0.0, tl.where(x >= 3, one, x * (1 / 3) + 0.5))
    elif KIND == "mish":
        capped = tl.where(x > 21, 21.0, x)
        power = maths.exp(capped, ROUGH)
        square = power * (power + 2)
        inverse = maths.reciprocal(square + 2, ROUGH)
        y = square * inverse + _gated(capped, 4 * power * (power + 1) * inverse * inverse)
    elif KIND == "leaky_relu":
        y = tl.where(x > 0, one, alpha)
    elif KIND == "clipped_relu":
        y = tl.where((x > 0) & (x < alpha), one, 0.0)
    elif KIND == "elu":
        y = tl.where(x > 0, one, alpha * maths.exp(x, ROUGH))
    elif KIND == "tanh":
        y = 4 * alpha * beta * _bell(2 * alpha * x, ROUGH)
    elif KIND == "power":
        y = beta * activation.gamma * _power(x, activation, activation.gamma - 1)
    elif KIND == "hardsigmoid":
        y = tl.where((alpha * x > -beta) & (alpha * x < 1 - beta), alpha * one, 0.0)
    elif KIND == "linear":
        y = alpha * one
    else:
        tl.static_assert(KIND == "clip")
        y = tl.where((x > alpha) & (x < beta), one, 0.0)
    return y


@triton.jit
def slope_from_output(y: tl.tensor, activation: KernelActivation) -> tl.tensor:
    """The derivative where the activation gave `y`, for those whose output fixes it."""
    KIND: tl.constexpr = activation.kind
    alpha, beta, gamma = activation.alpha, activation.beta, activation.gamma
    if KIND == "sigmoid":
        found = y * (1 - y)
    elif KIND == "softplus":
        found = -maths.expm1(-maths.at_least(y, 0.0), activation.rough)
    elif KIND == "elu":
        found = tl.where(y > 0, 1.0, y + alpha)
    elif KIND == "tanh":
        found = tl.where(beta == 0, 0.0, (beta - y) * (beta + y) * (alpha / beta))
    elif KIND == "power":
        found = tl.where((y <= 0) | (gamma == 0), 0.0, beta * gamma * _raised(y, 1 - 1 / gamma, activation.rough))
    elif KIND == "hardsigmoid":
        found = tl.where((y > 0) & (y < 1), alpha, 0.0)
    else:  # The rest are linear, or pass x on wherever their slope is 1.
        found = slope(y, activation)
    return found


@triton.jit
def _bell(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    """The slope of the sigmoid."""
    decay = maths.exp(-tl.abs(x), ROUGH)
    return decay * maths.reciprocal((1 + decay) * (1 + decay), ROUGH)


@triton.jit
def _power(x: tl.tensor, activation: KernelActivation, exponent: tl.tensor) -> tl.tensor:
    base = activation.alpha + activation.beta * x
    raised = tl.where(x == x, _raised(base, exponent, activation.rough), x)
    return tl.where(base <= activation.power_floor, 0.0, raised)


@triton.jit
def _raised(base: tl.tensor, exponent: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    return tl.where(exponent == 0, 1.0, maths.exp(exponent * maths.log(base), ROUGH))  # also for an infinite base


@triton.jit
def _gated(x: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """x * gate, where a closed gate gives 0 even for -inf."""
    return tl.where(gate == 0, 0.0, x * gate)
