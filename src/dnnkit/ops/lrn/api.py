"""The public functions of local response normalization."""

import functools
from typing import Any

from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.lrn import reference
from dnnkit.ops.lrn.problem import LrnProblem


def lrn(
    x: Any,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    region: str = "across",
    extra: str = "before",
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """x / (k + alpha * the mean of x ** 2 over a window) ** beta, for `x` of N, C and 0 to 3 spatial dimensions.

    Cells outside count as 0, and the mean always divides by the whole window.

    region: "across" takes `size` channels. "within" takes `size` cells on each spatial axis of one channel.
    extra: the side of an even window's extra cell: "before" as in PyTorch, or "after" as in ONNX, cuDNN and MIOpen.
    """
    return LRN.call((x, out), (size, alpha, beta, k, region, extra, blend, algorithm))


def lrn_backward(
    dy: Any,
    x: Any,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    region: str = "across",
    extra: str = "before",
    algorithm: str = "auto",
    out: Any = None,
    blend: tuple[float, float] | None = None,
) -> Any:
    """The gradient of `dk.lrn`. It recomputes the sums from `x`, so the forward pass keeps nothing."""
    return LRN_BACKWARD.call((dy, x, out), (size, alpha, beta, k, region, extra, blend, algorithm))


_primitive = functools.partial(
    Primitive,
    options=("size", "alpha", "beta", "k", "region", "extra", "blend", "algorithm"),
    may_be_out=(),
    expect=reference.expect,
    algorithms=tuple(Algorithm("direct", device, f"dnnkit.ops.lrn.{device}.direct") for device in ("cpu", "gpu")),
    algorithm_names=("direct",),
)
LRN = _primitive(function=lrn, arrays=("x", "out"), parse=LrnProblem.parse, reference=reference.lrn)
LRN_BACKWARD = _primitive(
    function=lrn_backward, arrays=("dy", "x", "out"), parse=LrnProblem.parse_backward, reference=reference.lrn_backward
)
