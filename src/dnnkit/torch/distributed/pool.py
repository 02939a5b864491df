"""Pooling of a volume that is split between ranks."""

from typing import Any

import torch

import dnnkit as dk
from dnnkit.ops.pool.problem import PoolProblem
from dnnkit.torch.distributed.partition import Piece
from dnnkit.torch.distributed.sliding import Parameters, Slide, SlidingLayer
from dnnkit.torch.functional.pooling import narrowest_index_type


@torch.compiler.disable
def split_max_pool(
    x: torch.Tensor,
    window: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    dim: int = 2,
    process_group: Any = None,
) -> torch.Tensor:
    """This rank's shard of `dk.max_pool` of the whole volume, whose shards `x` lie along `dim`."""
    options = {"window": window, "stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return Slide.apply(_MaxPool(process_group, x, dim, options), x)


@torch.compiler.disable
def split_avg_pool(
    x: torch.Tensor,
    window: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
    dim: int = 2,
    process_group: Any = None,
) -> torch.Tensor:
    """This rank's shard of `dk.avg_pool` of the whole volume, whose shards `x` lie along `dim`."""
    options = {"window": window, "stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return Slide.apply(_AvgPool(process_group, x, dim, options | {"count_padding": count_padding}), x)


class _Pool(SlidingLayer):
    mode: str

    def __init__(self, process_group: Any, x: Any, dim: Any, options: dict[str, Any]) -> None:
        super().__init__(process_group, x, dim, {}, options)
        self.whole = PoolProblem.parse(
            mode=self.mode, x=self.volume, blend=None, return_indices=False, index_dtype="int64", **options
        )
        self.partition(self.whole.axes, self.volume.shape[1])

    def geometry(self, piece: Piece) -> dict[str, Any]:
        """A piece's windows fill it exactly, so ceil_mode acts on the other axes alone."""
        window = tuple(piece.window if dim == self.dim else axis.window for dim, axis in enumerate(self.axes, 2))
        return super().geometry(piece) | {"window": window, "ceil_mode": self.whole.ceil_mode}


class _MaxPool(_Pool):
    name, mode = "split_max_pool", "max"

    def __init__(self, process_group: Any, x: Any, dim: Any, options: dict[str, Any]) -> None:
        super().__init__(process_group, x, dim, options)
        self.blank_value = self.volume.dtype.lowest
        self.keeps_indices = x.requires_grad and torch.is_grad_enabled()

    def forward(self, piece: Piece, x: torch.Tensor, parameters: Parameters, out: torch.Tensor) -> torch.Tensor | None:
        index_dtype = narrowest_index_type(x)
        result = dk.max_pool(
            x, **self.geometry(piece), return_indices=self.keeps_indices, index_dtype=index_dtype, out=out
        )
        return result[1] if self.keeps_indices else None

    def backward(self, piece: Piece, dy: torch.Tensor, kept: Any, parameters: Parameters, out: torch.Tensor) -> None:
        dk.max_pool_backward(dy, kept, tuple(out.shape), **self.geometry(piece), out=out)


class _AvgPool(_Pool):
    name, mode = "split_avg_pool", "avg"

    def geometry(self, piece: Piece) -> dict[str, Any]:
        return super().geometry(piece) | {"count_padding": self.whole.count_padding}

    def forward(self, piece: Piece, x: torch.Tensor, parameters: Parameters, out: torch.Tensor) -> None:
        dk.avg_pool(x, **self.geometry(piece), out=out)

    def backward(self, piece: Piece, dy: torch.Tensor, kept: Any, parameters: Parameters, out: torch.Tensor) -> None:
        dk.avg_pool_backward(dy, tuple(out.shape), **self.geometry(piece), out=out)
