"""Strided arrays inside a kernel. A tile's rows are pixels and its columns are channels."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer
from dnnkit.backends.gpu.grid import Grid
from dnnkit.core.spec import ArraySpec


class View(NamedTuple):
    """An array of dimensions N, C, *spatial. Steps are strides in elements."""

    start: Any
    outer_step: Any  # between images, or between the filters of weights
    channel_step: Any
    steps: Any  # one for each spatial axis
    vectors: Any  # whether one instruction can move several channels
    channels_inner: Any  # whether neighbouring channels are closer in memory than neighbouring pixels


def view_of(slot: int, spec: ArraySpec, grid: Grid, run: int = 0) -> View:
    """`run` is the number of channels in a group, for a kernel that takes one group at a time."""
    outer, channel, *spatial = spec.steps
    multiple = vector_length(spec, run)
    return View(
        start=Pointer(slot, spec.dtype, spec.aligned),
        outer_step=grid.integer(outer, multiple),
        channel_step=1 if spec.is_unit_stride(1) else grid.integer(channel),
        steps=tuple(grid.integer(step, multiple) for step in spatial),
        vectors=multiple > 1,
        channels_inner=spec.is_unit_stride(1) or not 0 < spatial[-1] < channel,
    )


def vector_length(spec: ArraySpec, run: int = 0) -> int:
    """How many channels one load can fetch. For a dense array it depends on neither the batch nor the image."""
    if not (spec.aligned and spec.is_unit_stride(1)):
        return 1
    return math.gcd(VECTOR_BYTES // spec.dtype.size, spec.shape[1], run, spec.steps[0], *spec.steps[2:])


def reaches(*specs: ArraySpec | None) -> list[int]:
    """For each array, a bound on its counts and offsets in elements."""
    return [max(spec.size, spec.span[1] // spec.dtype.size) for spec in specs if spec]


@triton.jit
def offsets_at(view: View, outer: tl.tensor, position: tl.tuple, channel: tl.tensor) -> tl.tensor:
    offsets = outer * view.outer_step
    for axis in tl.static_range(len(position)):
        offsets = offsets + position[axis] * view.steps[axis]
    return offsets + channel * view.channel_step


@triton.jit
def load(view: View, offsets: tl.tensor, mask: tl.tensor, other: tl.tensor = 0.0) -> tl.tensor:
    """A tile, with `other` where `mask` is false. A negative constant for int8 needs `load_or`."""
    pointers, mask = tl.broadcast(view.start + offsets, mask)
    if view.vectors:
        tile = tl.load(pointers, mask=mask, other=other)
    elif view.channels_inner:
        tile = load_singly(pointers, mask, other)
    else:
        tile = load_singly(pointers.trans(), mask.trans(), other).trans()
    return tile


@triton.jit
def load_singly(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor = 0.0) -> tl.tensor:
    """Element by element, with a warp's threads along the last dimension.

    Where Triton sees no vectors, the dimension that it picks depends on its version. A flat load leaves no choice.
    """
    return tl.load(pointers.ravel(), mask=mask.ravel(), other=other).reshape(pointers.shape)


@triton.jit
def store(view: View, offsets: tl.tensor, tile: tl.tensor, mask: tl.tensor) -> None:
    pointers, mask = tl.broadcast(view.start + offsets, mask)
    rounded = tile.to(view.start.dtype.element_ty)
    if view.vectors:
        tl.store(pointers, rounded, mask=mask)
    elif view.channels_inner:
        tl.store(pointers.ravel(), rounded.ravel(), mask=mask.ravel())
    else:
        tl.store(pointers.trans().ravel(), rounded.trans().ravel(), mask=mask.trans().ravel())


@triton.jit
def load_or(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor, POLICY: tl.constexpr = None) -> tl.tensor:
    """Triton 3.6 packs a constant into a vector of bytes with its sign extended, so -128 makes its neighbours -1."""
    if pointers.dtype.element_ty == tl.int8:
        tile = tl.where(mask, tl.load(pointers, mask=mask, eviction_policy=POLICY), other).to(tl.int8)
    else:
        tile = tl.load(pointers, mask=mask, other=other, eviction_policy=POLICY)
    return tile
