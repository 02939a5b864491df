"""Convolution in inference: any batch norm is folded into the weights, which are packed once."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.torch.functional.convolution import CONV, TRANSPOSE
from dnnkit.torch.functional.dispatching import are_plain
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import REAL, Kind, Options
from dnnkit.torch.fusion import packing, tape
from dnnkit.torch.fusion.steps import Conv, Norm


def convolve(x: Tensor, conv: Conv, norm: Norm | None, dtype: torch.dtype, **epilogue: Any) -> Tensor:
    """`dtype` is the result's, which under autocast is not that of the weights."""
    tensors, eps = (*conv.operands, *(norm.operands if norm else [None] * 4)), norm.eps if norm else 0.0
    # A CUDA graph would replay the address of weights that were packed for an earlier state.
    if x.is_cuda and (not are_plain([x]) or torch.cuda.is_current_stream_capturing()):
        w, bias = _fold(*tensors, eps=eps, groups=conv.options["groups"], transposed=conv.transposed)
        return conv.ours(x, w, bias, **conv.options, **epilogue)
    options = conv.options | {"activation": epilogue["activation"], "algorithm": "auto", "eps": eps}
    x = x if x.dtype is dtype else tape.perform(Tensor.to, x, dtype)
    if conv.transposed:
        return _TRANSPOSE(x, *tensors, None, **options)
    return _CONV(x, *tensors, epilogue.get("residual"), **options, padding_mode="zeros")


def _fold(
    w: Tensor, bias: Any, mean: Any, variance: Any, scale: Any, shift: Any, *, eps: float, groups: int, transposed: bool
) -> tuple[Tensor, Tensor | None]:
    """In at least float32. The weights are then rounded to their own type."""
    if mean is None:
        return w, bias
    wide = torch.promote_types(w.dtype, torch.float32)
    factor = (1 if scale is None else scale.to(wide)) / torch.sqrt(variance.to(wide) + eps)
    bias = ((0 if bias is None else bias.to(wide)) - mean.to(wide)) * factor + (0 if shift is None else shift.to(wide))
    by_filter = (
        factor.view(groups, 1, -1).expand(-1, w.shape[0] // groups, -1).flatten(0, 1) if transposed else factor[:, None]
    )
    return (w * by_filter[(..., *[None] * (w.dim() - 2))]).to(w.dtype), bias


@dataclass(eq=False)
class _Weights(tape.Kept):
    w: dk.Packed
    bias: Tensor | None


class _Folded(Operator):
    """It takes the parameters themselves, so that a compiled graph finds their packed form too."""

    tensors = (
        "Tensor x",
        "Tensor w",
        *(f"Tensor? {n}" for n in ("bias", "mean", "variance", "scale", "shift", "residual")),
    )
    differentiable = 0

    def __init__(self, plain: Any) -> None:
        self.name, self._plain = f"folded_{plain.name}", plain
        self.options: Mapping[str, Kind] = {**plain.options, "eps": REAL}
        super().__init__()

    def run(self, x: Tensor, *tensors: Any, eps: float, **options: Any) -> Tensor:
        *parameters, residual = tensors

        def pack() -> _Weights:
            with torch.no_grad():
                w, bias = _fold(*parameters, eps=eps, groups=options["groups"], transposed=self._plain is TRANSPOSE)
                bias = None if bias is None else _as_bias(bias.detach(), x).clone()
                return _Weights(dk.pack(w.detach().to(x.dtype)), bias)

        statistics = () if parameters[2] is None else parameters[2:4]
        weights = packing.kept((x.dtype, eps, options["groups"], self.name), parameters, pack, statistics)
        tape.packs(parameters, statistics)
        return tape.perform(functools.partial(self._run_packed, options), x, weights, residual)

    def predict(self, x: Tensor, w: Tensor, *tensors: Any, eps: float, **options: Any) -> Tensor:
        return self._plain.predict(*(x, w.to(x.dtype), None, tensors[-1])[: len(self._plain.tensors)], **options)

    def _run_packed(self, options: Options, x: Tensor, weights: _Weights, residual: Tensor | None) -> Tensor:
        if self._plain is TRANSPOSE:
            return dk.conv_transpose(x, weights.w, weights.bias, **options)
        return dk.conv(x, weights.w, weights.bias, residual=residual, **options)


def _as_bias(bias: Tensor, x: Tensor) -> Tensor:
    return bias.to(torch.promote_types(x.dtype, torch.float32))


_CONV, _TRANSPOSE = _Folded(CONV), _Folded(TRANSPOSE)
