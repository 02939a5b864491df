"""Post-ops, scales and zero points, and fitting them to our epilogue:

alpha * activation(sum + bias + residual) + beta * out
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dnnkit.core import checks
from dnnkit.core.activation import Activation
from dnnkit.core.dtypes import DType
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.replay import words
from dnnkit.replay.benchdnn import types
from dnnkit.replay.job import FP8

IDENTITY, RELU = Activation("identity"), Activation("relu")

# From alpha and beta. None is a function that no activation computes.
_ELTWISE: dict[str, Callable[[float, float], Activation | None]] = {
    "relu": lambda a, b: Activation("leaky_relu", a) if a else RELU,
    "elu": lambda a, b: Activation("elu", a),
    "linear": lambda a, b: Activation("linear", a, b),
    "hardsigmoid": lambda a, b: Activation("hardsigmoid", a, b),
    "clip": lambda a, b: Activation("clip", a, b),
    "clip_v2": lambda a, b: Activation("clip", a, b),
    "bounded_relu": lambda a, b: Activation("clipped_relu", a),
    "tanh": lambda a, b: Activation("tanh"),
    "abs": lambda a, b: Activation("abs"),
    "logistic": lambda a, b: Activation("sigmoid"),
    "gelu_erf": lambda a, b: Activation("gelu"),
    "gelu_tanh": lambda a, b: Activation("gelu_tanh"),
    "mish": lambda a, b: Activation("mish"),
    "soft_relu": lambda a, b: Activation("softplus") if a in (0, 1) else None,
    "swish": lambda a, b: Activation("silu") if a == 1 else None,
    "hardswish": lambda a, b: Activation("hardswish") if (round(a, 3), b) in ((0, 0), (0.167, 0.5)) else None,
    **dict.fromkeys(("exp", "log", "pow", "round", "sqrt", "square"), lambda a, b: None),
}
_BINARY = ("add", "sub", "mul", "div", "min", "max", "ge", "gt", "le", "lt", "eq", "ne", "select")
_RECTIFIERS = ("relu", "leaky_relu")  # which change nothing after a ReLU
_PER_CHANNEL = ("per_oc", "per_dim_1", "2")
_PER_ELEMENT = ("per_tensor", "7", "15", "31")


class Addend(NamedTuple):
    """A tensor like the result."""

    dtype: DType | None = None  # if not the result's
    is_out: bool = False
    scale: float = 1
    zero_point: int = 0


class PostOp(NamedTuple):
    text: str
    effect: Activation | Addend | str | None  # "bias", or None for one that the epilogue lacks


@dataclass
class Fused:
    bias: bool = False
    residual: Addend | None = None
    activation: Activation = IDENTITY
    alpha: float = 1
    beta: float = 0


@functools.lru_cache(maxsize=256)
def post_ops(text: str) -> list[PostOp]:
    return [PostOp(entry, _effect(*entry.split(":"))) for entry in _entries(text)]


def _entries(text: str) -> list[str]:
    return re.split(r"\+(?![\d.])", text) if text else []  # and not at the sign of an exponent


def _effect(kind: str, *arguments: str) -> Activation | Addend | str | None:
    kind = kind.lower().removeprefix("eltwise_").removeprefix("binary_").removesuffix("_dst")
    first, second, third, *_ = *arguments, "", "", ""
    if kind == "sum":
        zero_point = words.integer("a sum's zero point", second or "0", -(2**31))
        return Addend(
            types.parse(third)[0] if third else None, True, words.real("a sum's scale", first or "1"), zero_point
        )
    if kind in _ELTWISE:
        alpha, beta, scale = (
            words.real(f"each number of {kind}", each) for each in (first or "0", second or "0", third or "1")
        )
        return _ELTWISE[kind](alpha, beta) if scale == 1 else None
    if kind in _BINARY:
        (dtype,) = types.parse(first)
        addends = dict.fromkeys(_PER_CHANNEL, "bias") | dict.fromkeys(_PER_ELEMENT, Addend(dtype))
        return addends.get(second) if kind == "add" and dtype else None
    if kind in ("prelu", "dw", "dw_k3s1p1", "dw_k3s2p1"):
        return None
    raise InvalidArgument(f"there is no post-op {kind!r}")


def fuse(text: str, *, adds: bool = False, blends: bool = False, activation: Activation | None = IDENTITY) -> Fused:
    """For a primitive that `adds` a bias and a residual, that `blends`, and that has this `activation` or none."""
    fused, chain = Fused(activation=activation or IDENTITY), post_ops(text)
    for place, (entry, effect) in enumerate(chain, 1):
        is_raw = fused.activation == IDENTITY and fused.alpha == 1
        if blends and place == len(chain) and isinstance(effect, Addend) and effect == Addend(None, True, effect.scale):
            fused.beta = effect.scale
        elif adds and is_raw and effect == "bias":
            fused.bias = True
        elif adds and is_raw and isinstance(effect, Addend) and not fused.residual:
            fused.residual = effect
        elif activation and is_raw and isinstance(effect, Activation):
            fused.activation = effect
        elif blends and isinstance(effect, Activation) and (effect.name, effect.beta) == ("linear", 0):
            fused.alpha *= effect.alpha
        elif not (fused.activation == RELU and fused.alpha >= 0 and getattr(effect, "name", "") in _RECTIFIERS):
            raise inexpressible(text, entry)
    return fused


def inexpressible(chain: str, entry: str) -> Unsupported:
    where = "" if entry == chain else f" at {entry}"
    return Unsupported(FP8 if "f8_" in chain else f"the epilogue cannot express the post-ops {chain}{where}")


@functools.lru_cache(maxsize=256)
def scales(text: str) -> dict[str, float | None]:
    """For any of src, wei and dst: a number, or None for one a channel."""
    found: dict[str, float | None] = {}
    for tensor, policy, value in map(_quantization, _entries(text)):
        if policy not in ("common", "0") and not (tensor == "wei" and policy in ("per_oc", "1", "3")):
            raise InvalidArgument(f"the policy must be common, or per_oc for wei; got {tensor}:{policy}")
        is_common = policy in ("common", "0")
        found[tensor] = checks.between("a scale", words.real("a scale", value or "1"), 1e-9, 1e9) if is_common else None
    return found


@functools.lru_cache(maxsize=256)
def zero_points(text: str) -> dict[str, int]:
    found = {}
    for tensor, policy, value in map(_quantization, _entries(text)):
        checks.one_of("a zero point's policy", policy, ("common", "0"))
        found[tensor] = words.integer("a zero point", value or "0", -(2**31))
    return found


def _quantization(entry: str) -> tuple[str, str, str]:
    tensor, policy, value, *_ = *entry.split(":"), "", ""
    return checks.one_of("the tensor", tensor, ("src", "wei", "dst")), policy, value.removesuffix("*")
