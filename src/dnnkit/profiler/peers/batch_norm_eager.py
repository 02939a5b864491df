"""PyTorch's batch norm, which on a GPU is cuDNN's where that has the type. It is called below autograd's overhead."""

from collections.abc import Callable
from typing import Any

import torch

from dnnkit.core.errors import Unsupported
from dnnkit.ops.batch_norm.problem import DEFAULT_MOMENTUM, LIKE_X
from dnnkit.profiler.peers import BATCH_NORMS
from dnnkit.profiler.peers.pytorch import prepare, shared
from dnnkit.profiler.primitives.batch_norm import BackwardWorkload, BatchNormWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = str(torch.__version__)

Side = Callable[[BatchNormWorkload, dict[str, Any]], Callable[[], Any]]


def in_each_layout(side: Side) -> dict[str, tuple[Callable[..., Contender], ...]]:
    """`side` takes tensors, and gives a call that returns y, or else the gradients in dnnkit's order."""

    def contender(workload: BatchNormWorkload, arrays: Arrays, layout: str) -> Contender:
        rank = len(workload.input)
        if len(kept := [d for d in range(rank) if d not in workload.problem.axes]) != 1:
            raise Unsupported("reduces only over all axes but one")
        if workload.activation.name not in ("identity", "relu") or workload.problem.out.dtype != workload.dtype:
            raise Unsupported("is raced only with no activation or ReLU, and with dy of the type of x")
        prepare(workload.device)
        axis = 1 if layout == "contiguous" else rank - 1
        tensors = {name: shared(array) for name, array in arrays.items() if name != "out"}
        for name, tensor in tensors.items():
            laid_out = tensor.movedim(*kept, axis).contiguous().movedim(axis, 1) if name in LIKE_X else tensor.clone()
            tensors[name] = laid_out.detach()
        call = side(workload, tensors)

        def as_ours(result: Any) -> Any:
            return result if result is None or result.ndim == 1 else result.detach().movedim(1, *kept)

        if not isinstance(workload, BackwardWorkload):
            return Contender(layout, call, read=as_ours, own_rounding=True)
        return Contender(
            layout,
            call,
            read=lambda gradients: as_ours(gradients[0]),
            others=lambda gradients: workload.other_results({}, list(map(as_ours, gradients))),
            own_rounding=True,
        )

    def channels_last(workload: BatchNormWorkload, arrays: Arrays) -> Contender:
        return contender(workload, arrays, "channels_last")

    def contiguous(workload: BatchNormWorkload, arrays: Arrays) -> Contender:
        return contender(workload, arrays, "contiguous")

    return dict.fromkeys(BATCH_NORMS, (channels_last, contiguous))


def operands(workload: BatchNormWorkload, tensors: dict[str, Any]) -> list[Any]:
    """The scale, the shift, and the statistics that PyTorch reads or updates."""
    statistics = ("mean", "variance") if workload.given else ("running_mean", "running_variance")
    return [tensors.get(name) for name in ("scale", "shift", *statistics)]


def _eager(workload: BatchNormWorkload, tensors: dict[str, Any]) -> Callable[[], Any]:
    x, residual, relu = tensors["x"], tensors.get("residual"), workload.activation.name == "relu"
    (scale, shift, *statistics), trains = operands(workload, tensors), not workload.given

    def forward() -> Any:
        y, *saved = torch._batch_norm_impl_index(
            x, scale, shift, *statistics, trains, DEFAULT_MOMENTUM, workload.eps, True
        )
        if residual is not None:
            y.add_(residual)
        return y.relu_() if relu else y, saved

    if not isinstance(workload, BackwardWorkload):
        return lambda: forward()[0]
    (y, (mean, inv_std, reserve, backend)), dy, aten = forward(), tensors["dy"], torch.ops.aten
    wanted = [True, scale is not None, shift is not None]

    def backward() -> Any:
        gradient = aten.threshold_backward.default(dy, y, 0) if relu else dy
        gradients = aten._batch_norm_impl_index_backward.default(
            backend, x, gradient, scale, *statistics, mean, inv_std, trains, workload.eps, wanted, reserve
        )
        return *gradients, None if residual is None else gradient

    return backward


CONFIGURATIONS = in_each_layout(_eager)
