"""Operators that only move elements. Most are views, and cost nothing."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.integers import ceil_div
from dnnkit.onnx import values
from dnnkit.onnx.builder import Builder, Value
from dnnkit.onnx.elements import dtype_of
from dnnkit.onnx.operators.registry import operator
from dnnkit.onnx.tensors import Tensor
from dnnkit.onnx.values import axes_of, axis_of, cut


@operator("Identity")
def identity(b: Builder, x: Value) -> Value:
    return x


@operator("Cast")
def cast(b: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return values.cast(b, x, dtype_of(to))  # The other attributes concern 8-bit floats.


@operator("CastLike")
def cast_like(b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return values.cast(b, x, like.dtype)


@operator("Reshape")
def reshape(b: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(b.integers(shape))]
    if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0 and x.size % others == 0:
        sizes[sizes.index(-1)] = x.size // others
    return values.reshape(b, x, sizes)


@operator("Flatten")
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return values.reshape(b, x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@operator("Squeeze")
def squeeze(b: Builder, x: Value, axes: Value = None) -> Value:
    dropped = axes_of(b, axes, x.ndim)
    kept = [size for axis, size in enumerate(x.shape) if axis not in dropped or (axes is None and size != 1)]
    return values.reshape(b, x, kept)


@operator("Unsqueeze")
def unsqueeze(b: Builder, x: Value, axes: Value) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_of(b, axes, x.ndim + len(b.integers(axes)))):
        shape.insert(axis, 1)
    return values.reshape(b, x, shape)


@operator("Transpose")
def transpose(b: Builder, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    order = list(range(x.ndim))[::-1] if perm is None else axes_of(b, perm, x.ndim)
    if len(order) != x.ndim:
        raise InvalidArgument(f"perm {order} is not for {x.ndim} dimensions")
    return x.transpose(order)


@operator("Expand")
def expand(b: Builder, x: Value, shape: Value) -> Value:
    return values.broadcast(b, x, np.broadcast_shapes(x.shape, b.integers(shape)))


@operator("Concat")
def concat(b: Builder, *parts: Value, axis: int) -> Value:
    return values.concatenate(b, parts, axis_of(axis, parts[0].ndim))


@operator("Split")
def split(b: Builder, x: Value, split: Value = None, *, axis: int = 0, num_outputs: int | None = None) -> list[Value]:
    size, count = x.shape[axis := axis_of(axis, x.ndim)], len(b.node.outputs)
    if split is None:
        ends = [min(ceil_div(size, count) * part, size) for part in range(count + 1)]
    else:
        ends = [0, *itertools.accumulate(b.integers(split))]
    if ends[-1] != size or ends != sorted(ends) or len(ends) != count + 1 or num_outputs not in (None, count):
        raise InvalidArgument(f"an axis of size {size} does not split into {count} parts at {ends[1:]}")
    return [cut(x, axis, start, stop) for start, stop in itertools.pairwise(ends)]


@operator("Slice")
def sliced(b: Builder, x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None) -> Value:
    starts, ends = b.integers(starts), b.integers(ends)
    axes = axes_of(b, range(len(starts)) if axes is None else axes, x.ndim)
    steps = [1] * len(starts) if steps is None else b.integers(steps)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        cells = range(size := x.shape[axis])[max(start, -size) : end : step]
        if step > 0 or not isinstance(x, Tensor):
            x = cut(x, axis, max(start, -size), end, step)
        else:  # A GPU's arrays have no negative strides.
            x = values.take(b, x, np.array(cells, np.int64), axis)
    return x


@operator("Gather")
def gather(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, x.ndim)
    if isinstance(indices, Tensor) and (name := b.node.inputs[1]) in indices.sources:
        b.index_limits.append((name, x.shape[axis]))
    return values.take(b, x, indices, axis)


@operator("Pad")
def pad(b: Builder, x: Value, pads: Value, value: Value = 0.0, axes: Value = None, *, mode: str = "constant") -> Value:
    checks.one_of("mode", mode, ("constant", "reflect", "edge", "wrap"))
    pads, axes = b.integers(pads), axes_of(b, axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise InvalidArgument(f"it has {len(pads)} pads for {len(axes)} axes")
    value = np.array(value or 0).astype(x.dtype) if isinstance(value, float | None) else values.reshape(b, value, ())
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        if (size := x.shape[axis] + before + after) < 0:
            raise InvalidArgument(f"the pads {before} and {after} remove more than an axis of size {x.shape[axis]}")
        if min(before, after) < 0:
            x = cut(x, axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
        before = min(max(before, 0), size - x.shape[axis])
        after = size - x.shape[axis] - before
        if mode == "constant":
            rims = [values.broadcast(b, value, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in (before, after)]
            x = values.concatenate(b, [rims[0], x, rims[1]], axis)
        elif before or after:
            b.allow_constant([size], np.int64)
            x = values.take(b, x, np.pad(np.arange(x.shape[axis]), (before, after), mode), axis)  # type: ignore[call-overload]
    return x
