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
        base = alpha + beta * x
        raised = tl.exp(activation.gamma * tl.log(base))
        raised = tl.where(activation.gamma == 0, tl.where(x == x, 1.0, x), raised)  # for an infinite base
        y = tl.where(base <= activation.power_floor, 0.0, raised)
    elif KIND == "hardsigmoid":
        y = maths.clip(alpha * x + beta, 0.0, 1.0)
    elif KIND == "linear":
        y = alpha * x + beta
    else:
        tl.static_assert(KIND == "clip")
        y = maths.clip(x, alpha, beta)
    return y


@triton.jit
def _gated(x: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """x * gate, where a closed gate gives 0 even for -inf."""
    return tl.where(gate == 0, 0.0, x * gate)
