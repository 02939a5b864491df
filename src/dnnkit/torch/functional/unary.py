"""Softmax and LRN: each result is like x, and each gradient needs one saved tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.ops.softmax.api import Axes
from dnnkit.torch.functional import autocast, shapes
from dnnkit.torch.functional.gradients import LikeFirst
from dnnkit.torch.functional.layouts import result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import AXES, INTEGER, NAME, REAL, Options, without


def softmax(x: Tensor, axis: Axes = 1, *, algorithm: str = "auto") -> Tensor:
    """`dk.softmax`, with a gradient. It saves its result."""
    return _SOFTMAX(x, axis=axis, algorithm=algorithm)


def log_softmax(x: Tensor, axis: Axes = 1, *, algorithm: str = "auto") -> Tensor:
    """`dk.log_softmax`, with a gradient. It saves its result."""
    return _LOG_SOFTMAX(x, axis=axis, algorithm=algorithm)


def lrn(
    x: Tensor,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    region: str = "across",
    extra: str = "before",
    algorithm: str = "auto",
) -> Tensor:
    """`dk.lrn`, with a gradient. It saves only `x`."""
    return _LRN(x, size=size, alpha=alpha, beta=beta, k=k, region=region, extra=extra, algorithm=algorithm)


class _Unary(Operator):
    tensors = ("Tensor x",)

    def __init__(self, kernel: Callable[..., Any], backward: Callable[..., Any], options: Options, saves: str) -> None:
        self.name, self.options, self._kernel = kernel.__name__, options | {"algorithm": NAME}, kernel
        self._gradient, self._saves = LikeFirst(backward, saves, options), saves
        super().__init__()

    def run(self, x: Tensor, **options: Any) -> Tensor:
        return self._kernel(x, **options)

    def predict(self, x: Tensor, **options: Any) -> Tensor:
        shapes.check(self._kernel, x=x, **options)
        return result_like(x)

    def cast(self, device: str, tensors: Sequence[Any], options: Options) -> Sequence[Any]:
        """On the CPU, PyTorch widens only the LRN of images, for which it pools a volume."""
        widens = device == "cuda" or (self is _LRN and tensors[0].dim() > 3)
        return [autocast.cast(tensors[0], torch.float32)] if widens else tensors

    def keep(self, ctx: Any, y: Tensor, x: Tensor) -> None:
        ctx.save_for_backward(x if self._saves == "x" else y)

    def backward(self, ctx: Any, dy: Tensor) -> Sequence[Any]:
        return [self._gradient(dy, *ctx.saved_tensors, **without(ctx.options, "algorithm"))]


_SOFTMAX = _Unary(dk.softmax, dk.softmax_backward, {"axis": AXES}, saves="y")
_LOG_SOFTMAX = _Unary(dk.log_softmax, dk.log_softmax_backward, {"axis": AXES}, saves="y")
_LRN_OPTIONS = {"size": INTEGER, "alpha": REAL, "beta": REAL, "k": REAL, "region": NAME, "extra": NAME}
_LRN = _Unary(dk.lrn, dk.lrn_backward, _LRN_OPTIONS, saves="x")
