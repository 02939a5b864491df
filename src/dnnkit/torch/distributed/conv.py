"""Convolution of a volume that is split between ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import dnnkit as dk
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.pool.windows import Windows
from dnnkit.torch.distributed.partition import Piece
from dnnkit.torch.distributed.sliding import Parameters, Slide, SlidingLayer, spec_of
from dnnkit.torch.functional.autocast import cast_layer


@torch.compiler.disable
def split_conv(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    dim: int = 2,
    process_group: Any = None,
) -> torch.Tensor:
    """This rank's shard of `dk.conv` of the whole volume, whose shards `x` lie along `dim` in the order of the ranks.

    Every rank passes the same `w`, `bias` and options, and gets the whole volume's gradients of `w` and `bias`.
    """
    x, w, bias = _autocast(x, w, bias)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    layer = _Conv(process_group, x, w, bias, dim, options | {"padding_mode": padding_mode})
    return Slide.apply(layer, x, w, bias)


def _autocast(x: Any, w: Any, bias: Any) -> tuple[Any, ...]:
    """What is wrong is left for the ranks to refuse together."""
    are_tensors = all(isinstance(each, torch.Tensor) for each in (x, w, x if bias is None else bias))
    if are_tensors and x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type):
        return cast_layer(x.device.type, x, w, bias)
    return x, w, bias


class _Conv(SlidingLayer):
    name = "split_conv"

    def __init__(self, process_group: Any, x: Any, w: Any, bias: Any, dim: Any, options: dict[str, Any]) -> None:
        parameters = {"w": w} if bias is None else {"w": w, "bias": bias}
        super().__init__(process_group, x, dim, parameters, options)
        specs = {name: spec_of(name, tensor) for name, tensor in parameters.items()}
        whole = ConvProblem.parse(x=self.volume, **specs, **options)
        self.options = {"groups": whole.groups, "padding_mode": whole.padding_mode}
        self.keeps_x = w.requires_grad
        self.partition([Windows(axis, axis.output) for axis in whole.axes], whole.out_channels, whole.padding_mode)

    def geometry(self, piece: Piece) -> dict[str, Any]:
        return super().geometry(piece) | self.options

    def forward(self, piece: Piece, x: torch.Tensor, parameters: Parameters, out: torch.Tensor) -> torch.Tensor | None:
        dk.conv(x, *parameters, **self.geometry(piece), out=out)
        return x if self.keeps_x else None

    def backward(self, piece: Piece, dy: torch.Tensor, kept: Any, parameters: Parameters, out: torch.Tensor) -> None:
        dk.conv_backward_data(dy, parameters[0], tuple(out.shape), **self.geometry(piece), out=out)

    def start_parameter_gradients(
        self, dy: torch.Tensor, kept: dict[Piece, Any], parameters: Sequence[Any], wanted: Sequence[bool]
    ) -> Callable[[], Parameters]:
        if not any(wanted):
            return lambda: (None, None)
        # One buffer, so one collective; and wide, so that a 16-bit gradient is rounded once.
        sizes = [tensor.numel() if wants else 0 for tensor, wants in zip(parameters, wanted)]
        sums = dy.new_zeros(sum(sizes), dtype=self.volume.dtype.accumulator.torch)
        (dw, dbias), w_shape = sums.split(sizes), tuple(parameters[0].shape)
        if wanted[0]:
            for piece, x in kept.items():
                dk.conv_backward_weights(
                    self.part_of(dy, piece), x, w_shape, **self.geometry(piece), out=dw.view(w_shape), blend=(1, 1)
                )
        if wanted[1] and dy.numel():
            dk.conv_backward_bias(dy, out=dbias)
        wait = self.ranks.start_sum(sums)
        return lambda: [
            total.view(tensor.shape).to(tensor.dtype) if wants else None
            for total, tensor, wants in zip(wait().split(sizes), parameters, wanted)
        ]
