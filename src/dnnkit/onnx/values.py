"""The few operations that the glue is made of, on Tensors and on known values alike."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import dnnkit as dk
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import channels_last_order
from dnnkit.onnx.builder import Builder, Value, order_like, sources_of
from dnnkit.onnx.elements import check_runs, is_floating
from dnnkit.onnx.tensors import Tensor
from dnnkit.ops.arithmetic.api import arithmetic
from dnnkit.ops.copy.api import copy
from dnnkit.ops.resample.api import resample


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgument(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def axes_of(b: Builder, axes: Value, rank: int) -> list[int]:
    """None stands for all."""
    found = list(range(rank)) if axes is None else [axis_of(axis, rank) for axis in b.integers(axes)]
    if len(set(found)) < len(found):
        raise InvalidArgument(f"the axes {found} name one twice")
    return found


def reduced_axes(b: Builder, axes: Value, rank: int, noop_with_empty_axes: int) -> list[int]:
    return sorted(axes_of(b, () if axes is None else axes, rank)) or ([] if noop_with_empty_axes else list(range(rank)))


def cut(x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def moved(x: Value, source: int, target: int) -> Value:
    order = list(range(x.ndim))
    order.insert(target % x.ndim, order.pop(source))
    return x.transpose(order)


def broadcast(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    if np.broadcast_shapes(x.shape, shape := tuple(shape)) != shape:
        raise InvalidArgument(f"the shape {x.shape} does not broadcast to {shape}")
    if isinstance(x, Tensor):
        return x.broadcast_to(shape)
    b.allow_constant(shape, x.dtype)
    return np.broadcast_to(x, shape)


def reshape(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if math.prod(shape) != x.size or min(shape, default=0) < 0:
        raise InvalidArgument(f"the shape {x.shape} cannot become {shape}")
    if shape == x.shape:
        return x
    if not isinstance(x, Tensor):
        return x.reshape(shape)
    if view := x.viewed_as(shape):
        return view
    # A channel shuffle ends in an image, which the next convolution wants channels-last.
    out = Tensor(shape, x.dtype, channels_last_order(len(shape)))
    if len(shape) < 4 or not (target := out.viewed_as(x.shape)):
        target = (out := Tensor(shape, x.dtype)).viewed_as(x.shape)
    assert target
    out.sources = x.sources
    b.write(x, target)
    return out


def cast(b: Builder, x: Value, dtype: Any) -> Value:
    if x is None or x.dtype == dtype:
        return x
    for each in (x.dtype, np.dtype(dtype)):
        if isinstance(x, Tensor) or each.kind not in "iu":  # NumPy rounds to 8 and 4 bits otherwise than ONNX.
            check_runs(each)
    if isinstance(x, Tensor):
        return b.call(copy, x, dtype=np.dtype(dtype).name)
    b.allow_constant(x.shape, dtype)
    return x.astype(dtype)


def concatenate(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    for part in parts:
        others = [(*each.shape[:axis], *each.shape[axis + 1 :], each.ndim, each.dtype) for each in (first, part)]
        if others[0] != others[1]:
            raise InvalidArgument(f"{first.dtype} {first.shape} and {part.dtype} {part.shape} do not join on {axis}")
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    shape = (*first.shape[:axis], starts[-1], *first.shape[axis + 1 :])
    if whole := [part for part in parts if part.shape == shape]:
        return whole[0]
    if not any(isinstance(part, Tensor) for part in parts):
        b.allow_constant(shape, first.dtype)
        return np.concatenate(parts, axis)
    out = Tensor(shape, first.dtype, order_like(shape, *parts))
    out.sources = sources_of(parts)
    for part, start, stop in zip(parts, starts, starts[1:]):
        target = cut(out, axis, start, stop)
        if part.size and not (isinstance(part, Tensor) and part.move_into(target)):
            b.write(part, target)
    return out


def take(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """As numpy.take."""
    size, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if not isinstance(indices, Tensor):
        check_indices(indices, size)
        if not isinstance(x, Tensor):
            b.allow_constant(shape, x.dtype)
            return np.take(x, indices, axis)
        if indices.size == 1:
            return reshape(b, cut(x, axis, start := indices.item() % size, start + 1), shape)
    rows = b.call(resample, x, reshape(b, indices, [indices.size]), axis=axis, order=order_like(x.shape, x))
    return reshape(b, rows, shape)


def check_indices(indices: np.ndarray, size: int) -> None:
    if indices.size and not -size <= indices.min() <= indices.max() < size:
        raise InvalidArgument(f"indices from {indices.min()} to {indices.max()} pass an axis of size {size}")


def combine(b: Builder, operation: str, x: Value, y: Value, activation: dk.Activation | None = None) -> Value:
    """`y` may be a Python number."""
    y = np.array(y).astype(x.dtype) if isinstance(y, int | float) else y
    if x.dtype != y.dtype:
        raise InvalidArgument(f"its inputs have different types, {x.dtype} and {y.dtype}")
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        b.allow_constant(np.broadcast_shapes(x.shape, y.shape), x.dtype)
        return activate(b, np.asarray(_ON_CONSTANTS[operation](x, y)).astype(x.dtype, copy=False), activation)
    fused = activation if is_floating(x.dtype) else None
    result = b.call(arithmetic, x, y, operation, activation=fused, may_overwrite=(x, y))
    return activate(b, result, None if fused else activation)


def activate(b: Builder, x: Value, activation: dk.Activation | None) -> Value:
    if activation is None:
        return x
    if is_floating(x.dtype) or activation.name not in ("relu", "abs"):
        return b.call(dk.activate, x, activation, may_overwrite=(x,))
    if x.dtype.kind == "u":
        return x
    return combine(b, "maximum", x, 0 if activation.name == "relu" else combine(b, "multiply", x, -1))


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Integers are rounded toward zero."""
    return x / y if is_floating(x.dtype) else (x - np.fmod(x, y)) // y


_ON_CONSTANTS: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "maximum", "minimum", "power")},
    "divide": _divide,
    "prelu": lambda x, slope: np.where(x > 0, x, x * slope),
}
