"""PyTorch's `unfold` and `fold`. They move the same values as dnnkit, but always in their own order and layout."""

import functools
from typing import Any

import torch
from torch.nn import functional

from dnnkit.core.errors import Unsupported
from dnnkit.core.geometry import Axis
from dnnkit.profiler.peers.pytorch import prepare, shared
from dnnkit.profiler.primitives.im2col import Col2imWorkload, Im2colWorkload, PatchWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = str(torch.__version__)


def stand_in(workload: PatchWorkload) -> PatchWorkload:
    return workload.as_pytorch


def unfold(workload: Im2colWorkload, arrays: Arrays) -> Contender:
    prepare(workload.device)
    axes, x = _axes(workload), shared(arrays["x"])
    image = x if x.ndim == 4 else x.unsqueeze(2)
    if _pads_itself(axes) and not workload.pad_value:
        padding = [axis.before for axis in axes]
        return Contender("unfold", functools.partial(functional.unfold, image, padding=padding, **_window(axes)))
    pads, window = [cells for axis in reversed(axes) for cells in (axis.before, axis.after)], _window(axes)
    return Contender(
        "unfold", lambda: functional.unfold(functional.pad(image, pads, value=workload.pad_value), **window)
    )


def fold(workload: Col2imWorkload, arrays: Arrays) -> Contender:
    prepare(workload.device)
    axes = _axes(workload)
    if not _pads_itself(axes):
        raise Unsupported("has only equal padding")
    sizes, padding = [axis.size for axis in axes], [axis.before for axis in axes]
    call = functools.partial(functional.fold, shared(arrays["columns"]), sizes, padding=padding, **_window(axes))
    return Contender("fold", call, read=lambda image: image.reshape(workload.input))


CONFIGURATIONS = {"im2col": (unfold,), "col2im": (fold,)}


def _axes(workload: PatchWorkload) -> tuple[Axis, ...]:
    """Height and width."""
    if len(workload.patches.axes) == 3:
        raise Unsupported("has no volumes")
    return workload.patches.volume[1:]


def _window(axes: tuple[Axis, ...]) -> dict[str, Any]:
    names = {"kernel_size": "window", "stride": "stride", "dilation": "dilation"}
    return {theirs: [getattr(axis, ours) for axis in axes] for theirs, ours in names.items()}


def _pads_itself(axes: tuple[Axis, ...]) -> bool:
    return all(axis.before == axis.after >= 0 for axis in axes)
