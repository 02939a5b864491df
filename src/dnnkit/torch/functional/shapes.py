"""What the shape functions share: the primitives' own checks, and sizes that may be symbolic."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dnnkit.core.dtypes import ARRAY_DTYPES, as_dtype
from dnnkit.core.geometry import Axis, is_same
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.dispatch.primitive import PRIMITIVES
from dnnkit.torch.functional.layouts import holds
from dnnkit.torch.functional.options import Options


class _DependsOnData(Exception):
    pass


def check(function: Callable[..., Any], **arguments: Any) -> None:
    """Raise what that primitive would for the sizes being traced. It adds no guard, as every real call checks again."""
    primitive = PRIMITIVES[function]
    try:
        specs = {name: spec_of(name, arguments.get(name), traced_value) for name in primitive.arrays}
        options = [traced_value(arguments.get(name)) for name in primitive.options]
    except _DependsOnData:
        return
    primitive.problem(specs, options)
    primitive.algorithm_named(options[-1], "reference")


def traced_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(traced_value, value))
    if not isinstance(value, torch.SymInt):
        return value
    if value.node.hint is None:
        raise _DependsOnData
    return int(value.node.hint)


def spec_of(name: str, tensor: Tensor | None, sizes: Callable[[Any], Any] = tuple) -> ArraySpec | None:
    """Describe a tensor that has no memory. Its sizes stay symbolic, unless `sizes` replaces them."""
    if tensor is None:
        return None
    dtype = as_dtype(f"the type of {name}", tensor.dtype, ARRAY_DTYPES.values())
    shape, steps = sizes(tensor.shape), sizes(tensor.stride())
    strides = tuple(step * dtype.size if holds(size > 1) else 0 for size, step in zip(shape, steps))
    return ArraySpec(shape, strides, dtype, Device("gpu", tensor.device.index or 0) if tensor.is_cuda else CPU)


def window_counts(
    image: Sequence[int], window: Sequence[int], options: Options, *, ceil_mode: bool = False
) -> list[int]:
    """The places of a window along each axis. The options are decoded ones, so each has a value for every axis."""
    strides = options["stride"] or window
    if is_same(options["padding"]):
        return [_steps_to_cover(size, stride) for size, stride in zip(image, strides)]
    axes = [Axis(*each, *pair) for *each, pair in zip(image, window, strides, options["dilation"], options["padding"])]
    if not ceil_mode:
        return [axis.output for axis in axes]
    return [
        torch.sym_min(
            _steps_to_cover(axis.before + axis.size + axis.after - axis.extent, axis.stride) + 1,
            _steps_to_cover(axis.before + axis.size + min(axis.after, 0), axis.stride),
        )
        for axis in axes
    ]


def conv_shape(x: Tensor, w: Tensor, options: Options) -> tuple[int, ...]:
    return x.shape[0], w.shape[0], *window_counts(x.shape[2:], w.shape[2:], options)


def _steps_to_cover(cells: int, stride: int) -> int:
    """Rounds up without negating, which keeps a symbolic size visibly positive."""
    return (cells + stride - 1) // stride
