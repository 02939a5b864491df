"""What PyTorch's CPU and GPU sides share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from dnnkit.ops.conv.problem import ConvProblem

CONVOLUTIONS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


def geometry(problem: ConvProblem) -> tuple[list[int], list[int], list[int], int]:
    """Stride, padding, dilation and groups. Padding that a convolution cannot do is left to `padded`."""
    axes = problem.axes
    padding = [axis.before if _pads_itself(problem) else 0 for axis in axes]
    return [axis.stride for axis in axes], padding, [axis.dilation for axis in axes], problem.groups


def padded(problem: ConvProblem, convolve: Callable[..., Any], x: Any, *others: Any) -> Callable[[], Any]:
    """The call `convolve(x, *others)`, after a pass of padding if PyTorch needs one."""
    if _pads_itself(problem):
        return functools.partial(convolve, x, *others)
    pads = [cells for axis in reversed(problem.axes) for cells in (axis.before, axis.after)]
    mode = "constant" if problem.padding_mode == "zeros" else problem.padding_mode
    return lambda: convolve(functional.pad(x, pads, mode), *others)


def _pads_itself(problem: ConvProblem) -> bool:
    return problem.padding_mode == "zeros" and all(axis.before == axis.after >= 0 for axis in problem.axes)
