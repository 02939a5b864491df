"""Covering an array with tiles of pixels and channels, for kernels that compute each element by itself."""

# ruff: noqa: RUF005 (Triton has no starred expressions in tuples.)

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.grid import Grid, begin, divided, divisors_of
from dnnkit.core.integers import ceil_div


class Walk(NamedTuple):
    sizes: Any  # of the spatial axes, as Divisors
    pixels: Any
    channels: Any
    PIXELS: Any
    CHANNELS: Any


def walk_of(shape: Sequence[int], grid: Grid, lanes: int = 2048, widest: int = 64) -> tuple[Walk, int]:
    """With the number of programs, for dimensions N, C, *spatial. A tile has so many lanes, and `widest` channels."""
    images, channels, *sizes = shape
    pixels, width = images * math.prod(sizes), min(triton.next_power_of_2(channels), widest, lanes)
    walk = Walk(divisors_of(sizes, grid), grid.integer(pixels), channels, lanes // width, width)
    return walk, ceil_div(pixels, walk.PIXELS) * ceil_div(channels, width)


@triton.jit
def begin_tile(grid: Grid, walk: Walk) -> tl.tuple:
    """`begin`, and this program's tile: images and positions as columns, channels as a row, and which lanes exist."""
    BLOCKS: tl.constexpr = (walk.channels + walk.CHANNELS - 1) // walk.CHANNELS
    program = begin(grid)
    pixel = program // BLOCKS * walk.PIXELS + tl.arange(0, walk.PIXELS)[:, None]
    channel = program % BLOCKS * walk.CHANNELS + tl.arange(0, walk.CHANNELS)[None, :]
    image, position = place_of(pixel, walk.sizes)
    return image, position, channel, (pixel < walk.pixels) & (channel < walk.channels)


@triton.jit
def place_of(pixel: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The image and the position of a pixel, numbered through the whole batch. `sizes` are Divisors."""
    position: tl.tuple = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        pixel, cell = divided(pixel, sizes[axis])
        position = (cell,) + position
    return pixel, position


@triton.jit
def pixel_of(image: tl.tensor, position: tl.tuple, walk: Walk) -> tl.tensor:
    """Its number through the whole batch."""
    for axis in tl.static_range(len(position)):
        image = image * walk.sizes[axis].value + position[axis]
    return image
