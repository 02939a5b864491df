"""Window geometry inside a kernel: the counterpart of core/geometry.py."""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.views import View
from dnnkit.core.geometry import PADDING_MODES, Axis

# Padding modes are numbers here, because Triton cannot take the length of a tuple that holds strings.
_ZEROS, _REFLECT, _REPLICATE, _CIRCULAR = (tl.constexpr(number) for number in range(len(PADDING_MODES)))
_UNPADDED = tl.constexpr(-1)  # no tap can fall outside the image


class KernelAxis(NamedTuple):
    """One spatial axis. What follows from the image's size arrives at run time; the rest is compiled in."""

    size: Any
    output: Any
    before: Any
    period: Any
    window: Any
    stride: Any
    dilation: Any
    mode: Any  # of padding


def kernel_axes(axes: Sequence[Axis], mode: str, grid: Grid) -> tuple[KernelAxis, ...]:
    return tuple(
        KernelAxis(
            size=grid.integer(axis.size),
            output=grid.integer(axis.output),
            before=grid.integer(axis.before),
            period=grid.integer(axis.period),
            window=axis.window,
            stride=axis.stride,
            dilation=axis.dilation,
            mode=PADDING_MODES.index(mode) if axis.window > 1 or axis.reads_padding else _UNPADDED.value,
        )
        for axis in axes
    )


@triton.jit
def split_pixel(pixel: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """The image and the position of an output pixel, numbered through the whole batch."""
    position: tl.tuple = ()
    for axis in tl.static_range(len(axes) - 1, -1, -1):
        position = (pixel % axes[axis].output,) + position
        pixel //= axes[axis].output
    return pixel, position


@triton.jit
def split_tap(tap: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """The position in the window of a tap, numbered in C order."""
    position: tl.tuple = ()
    for axis in tl.static_range(len(axes) - 1, -1, -1):
        position = (tap % axes[axis].window,) + position
        tap //= axes[axis].window
    return position


@triton.jit
def flipped(tap: tl.tuple, axes: tl.tuple) -> tl.tuple:
    """The tap that is as far from the window's other end."""
    position: tl.tuple = ()
    for axis in tl.static_range(len(axes)):
        position += (axes[axis].window - 1 - tap[axis],)
    return position


@triton.jit
def source(cell: tl.tensor, axis: KernelAxis) -> tl.tuple:
    """The cell of the image that stands at `cell`, and whether there is one; if not, the value there is zero."""
    if axis.mode == _REFLECT:
        cell = tl.where(cell < 0, -cell, tl.where(cell >= axis.size, 2 * (axis.size - 1) - cell, cell))
    elif axis.mode == _REPLICATE:
        cell = tl.minimum(tl.maximum(cell, 0), axis.size - 1)
    elif axis.mode == _CIRCULAR:
        cell = tl.where(cell < 0, cell + axis.period, tl.where(cell >= axis.size, cell - axis.period, cell))
    return cell, (cell >= 0) & (cell < axis.size)


@triton.jit
def copies_of(cell: tl.tensor, axis: KernelAxis, length: tl.tensor) -> tl.tensor:
    """A bound, of at least 1, on the places where `cell` stands in the first `length` cells of the padded image."""
    count = tl.full(cell.shape, 3 if axis.mode == _REFLECT or axis.mode == _CIRCULAR else 1, cell.dtype)
    if axis.mode == _REPLICATE:
        count += tl.where(cell == 0, tl.maximum(axis.before, 0), 0)
        count += tl.where(cell == axis.size - 1, tl.maximum(length - axis.before - axis.size, 0), 0)
    return count


@triton.jit
def copy_of(cell: tl.tensor, number: tl.tensor, axis: KernelAxis, length: tl.tensor) -> tl.tuple:
    """One of those places, and whether it exists: the inverse of `source`."""
    if axis.mode == _REPLICATE:
        copy = tl.where(cell == 0, -tl.maximum(axis.before, 0), cell) + number
        exists = source(copy, axis)[0] == cell
    else:
        below = -cell if axis.mode == _REFLECT else cell - axis.period
        above = 2 * (axis.size - 1) - cell if axis.mode == _REFLECT else cell + axis.period
        copy = tl.where(number == 0, cell, tl.where(number == 1, below, above))
        exists = (number == 0) | tl.where(number == 1, copy < 0, copy >= axis.size)
    place = copy + axis.before
    return place, exists & (place >= 0) & (place < length)


@triton.jit
def under_tap(
    x: View, axes: tl.tuple, image: tl.tensor, position: tl.tuple, tap: tl.tuple, mask: tl.tensor
) -> tl.tuple:
    """The offsets in `x` of the cells that `tap` reads for these outputs, and `mask` less those that are zeros."""
    # Two sums, so that the one that does not depend on the tap can leave the caller's loop.
    of_pixel = image * x.outer_step
    of_tap = 0
    for axis in tl.static_range(len(axes)):
        first = position[axis] * axes[axis].stride - axes[axis].before
        reach = tap[axis] * axes[axis].dilation
        cell, inside = source(first + reach, axes[axis])
        if axes[axis].mode == _UNPADDED or axes[axis].mode == _ZEROS:
            of_pixel = of_pixel + first * x.steps[axis]
            of_tap = of_tap + reach * x.steps[axis]
        else:
            of_pixel = of_pixel + cell * x.steps[axis]
        if axes[axis].mode == _ZEROS:
            mask = mask & inside
    return of_pixel + of_tap, mask
