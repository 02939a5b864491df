"""The activations inside a kernel: the counterpart of core/activation.py."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import maths
from dnnkit.backends.gpu.arguments import TRITON_TYPES, Scalar
from dnnkit.core.activation import Activation
from dnnkit.core.dtypes import DType


class KernelActivation(NamedTuple):
    """The name is compiled in, and the parameters arrive at run time."""

    kind: Any
    alpha: Any
    beta: Any
    gamma: Any
    power_floor: Any


def kernel_activation(activation: Activation, power_floor: float, dtype: DType) -> KernelActivation:
    values = (activation.alpha, activation.beta, activation.gamma, power_floor)
    return KernelActivation(activation.name, *(real(value, dtype) for value in values))


def real(value: float, dtype: DType) -> Scalar:
    """A run-time number in the type that sums of `dtype` are kept in."""
    return Scalar(TRITON_TYPES[dtype.accumulator.name], value)


@triton.jit
def activate(x: tl.tensor, activation: KernelActivation) -> tl.tensor:
    """NaN stays NaN, and an infinity gives the limit."""
    KIND: tl.constexpr = activation.kind
    alpha, beta = activation.alpha, activation.beta
    if KIND == "identity":
        y = x
    elif KIND == "relu":
        y = maths.at_least(x, 0.0)
    elif KIND == "sigmoid":
        y = maths.sigmoid(x)
    elif KIND == "softplus":
        y = maths.at_least(x, 0.0) + maths.log1p(tl.exp(-tl.abs(x)))
    elif KIND == "abs":
        y = tl.abs(x)
    elif KIND == "gelu":
        y = _gated(x, maths.normal_cdf(x))
    elif KIND == "gelu_tanh":
        y = _gated(x, maths.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)))  # sqrt(8 / pi)
    elif KIND == "silu":
        y = _gated(x, maths.sigmoid(x))
    elif KIND == "hardswish":
        y = _gated(x, maths.clip(x + 3, 0.0, 6.0) * (1 / 6))
    elif KIND == "mish":
        power = tl.exp(tl.where(x < 40, x, 40.0))  # Its square is finite, and the gate is 1 by then.
        y = _gated(x, power * (power + 2) / (power * (power + 2) + 2))
    elif KIND == "leaky_relu":
        y = tl.where(x > 0, x, alpha * x)
    elif KIND == "clipped_relu":
        y = maths.clip(x, 0.0, alpha)
    elif KIND == "elu":
        y = tl.where(x > 0, x, alpha * maths.expm1(x))
    elif KIND == "tanh":
        y = beta * maths.tanh(alpha * x)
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
    alpha, beta, one = activation.alpha, activation.beta, tl.full(x.shape, 1, x.dtype)
    if KIND == "identity":
        y = one
    elif KIND == "relu":
        y = tl.where(x > 0, one, 0.0)
    elif KIND == "sigmoid":
        y = _bell(x)
    elif KIND == "softplus":
        y = maths.sigmoid(x)
    elif KIND == "abs":
        y = tl.where(x == 0, 0.0, tl.where(x > 0, one, -one))
    elif KIND == "gelu":
        y = maths.normal_cdf(x) + _gated(x, tl.exp(-0.5 * x * x) * 0.3989422804014327)
    elif KIND == "gelu_tanh":
        u = 1.5957691216057308 * (x + 0.044715 * x * x * x)
        y = maths.sigmoid(u) + _gated(1.5957691216057308 * (x + 0.134145 * x * x * x), _bell(u))
    elif KIND == "silu":
        y = maths.sigmoid(x) + _gated(x, _bell(x))
    elif KIND == "hardswish":
        y = tl.where(x <= -3, 0.0, tl.where(x >= 3, one, x * (1 / 3) + 0.5))
    elif KIND == "mish":
        capped = tl.where(x > 21, 21.0, x)
        power = tl.exp(capped)
        square = power * (power + 2)
        y = square / (square + 2) + _gated(capped, 4 * power * (power + 1) / (square + 2) / (square + 2))
    elif KIND == "leaky_relu":
        y = tl.where(x > 0, one, alpha)
    elif KIND == "clipped_relu":
        y = tl.where((x > 0) & (x < alpha), one, 0.0)
    elif KIND == "elu":
        y = tl.where(x > 0, one, alpha * tl.exp(x))
    elif KIND == "tanh":
        y = 4 * alpha * beta * _bell(2 * alpha * x)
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
def _bell(x: tl.tensor) -> tl.tensor:
    """The slope of the sigmoid."""
    decay = tl.exp(-tl.abs(x))
    return decay / ((1 + decay) * (1 + decay))


@triton.jit
def _power(x: tl.tensor, activation: KernelActivation, exponent: tl.tensor) -> tl.tensor:
    base = activation.alpha + activation.beta * x
    raised = tl.where(exponent == 0, tl.where(x == x, 1.0, x), tl.exp(exponent * tl.log(base)))  # for an infinite base
    return tl.where(base <= activation.power_floor, 0.0, raised)


@triton.jit
def _gated(x: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """x * gate, where a closed gate gives 0 even for -inf."""
    return tl.where(gate == 0, 0.0, x * gate)
