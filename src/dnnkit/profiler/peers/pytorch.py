"""What PyTorch's sides share."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from dnnkit.backends.cpu import threads
from dnnkit.core import settings
from dnnkit.core.spec import Device
from dnnkit.ops.conv.problem import ConvProblem

CONVOLUTIONS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def geometry(problem: ConvProblem) -> tuple[list[int], list[int], list[int], int]:
    """Stride, padding, dilation and groups. Padding that a convolution cannot do is left to `padded`."""
    axes = problem.axes
    padding = [axis.before if pads_itself(problem) else 0 for axis in axes]
    return [axis.stride for axis in axes], padding, [axis.dilation for axis in axes], problem.groups


def padded(
    problem: ConvProblem, convolve: Callable[..., Any], x: Any, *others: Any, value: int | None = None
) -> Callable[[], Any]:
    """The call `convolve(x, *others)`, after a pass of padding if PyTorch needs one."""
    if pads_itself(problem):
        return functools.partial(convolve, x, *others)
    pads = [cells for axis in reversed(problem.axes) for cells in (axis.before, axis.after)]
    mode = "constant" if problem.padding_mode == "zeros" else problem.padding_mode
    return lambda: convolve(functional.pad(x, pads, mode, value), *others)


def pads_itself(problem: ConvProblem) -> bool:
    return problem.padding_mode == "zeros" and all(axis.pads_evenly for axis in problem.axes)


def prepare(device: Device) -> None:
    """Hold PyTorch to dnnkit's settings, and let it be at its best within them."""
    if device.kind == "cpu":
        torch.set_num_threads(threads.count())
        _keep_freed_memory()
    else:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = settings.current().tf32


def _keep_freed_memory() -> None:
    """PyTorch allocates every result. Unless malloc keeps the last one's pages, it would be timed on page faults."""
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_MAX, 0)


def unambiguous(tensor: Any, layout: str) -> Any:
    """PyTorch reads a layout from the strides even of dimensions of size 1.

    With the other layout's there, contiguous 1x1 weights would make it copy the images to channels-last.
    """
    is_planar = tensor is not None and layout == "contiguous" and tensor.is_contiguous()
    return tensor.view(-1).view(tensor.shape) if is_planar else tensor


def shared(array: Any) -> Any:
    """A tensor on the same memory. It goes through integers because PyTorch does not know NumPy's bfloat16."""
    if not isinstance(array, np.ndarray):
        return array
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
