"""The kernels of im2col. They only move bytes, so the rate at which memory takes stores bounds their speed.

A warp's lanes therefore lie along the dimension in which the columns are contiguous. The image is read several
times over, from the caches.
"""

from typing import Any

import triton
import triton.language as tl

from dnnkit.backends.gpu import views
from dnnkit.backends.gpu.arguments import Scalar
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.walk import place_of
from dnnkit.backends.gpu.window import split_tap, under_tap
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.ops.im2col.gpu.layer import Layer, channel_offsets
from dnnkit.ops.im2col.problem import PatchProblem

_MOST_STEPS = 8  # blocks of columns that one program moves


def program(problem: PatchProblem, arguments: dict[str, Any], pad_bits: int = 0) -> tuple[str, Program]:
    """With the name of its variant. `pad_bits` is the pad value, read as a signed integer."""
    layer, size = arguments["layer"], problem.dtype.size
    if problem.patches.order == "gemm":
        kernel, name, width = _whole_patches, "patches", problem.patches.channels * layer.taps
        vectors = layer.columns.vectors and layer.image.vectors
        widths = [each for each in (256 // size, 128 // size, 32) if each >= 32]
        across = next((each for each in widths if round_up(width, each) <= 1.15 * width), 32)
        across = min(across, triton.next_power_of_2(width))
        pixels = (4096 // size if vectors else 1024) // across
        # Where elements move singly, finding their pixel costs more than moving them, unless blocks share that.
        steps = 1 if vectors else even_share(ceil_div(width, across), _MOST_STEPS)
    else:
        kernel, name, width, steps = _tap_by_tap, "planes", problem.patches.channels, 1
        across = min(16 if layer.image.channels_inner else 8, triton.next_power_of_2(width))
        pixels = 64 if across > 4 else 128
    constants = {"pad_bits": Scalar("i64", pad_bits), "PIXELS": pixels, "ACROSS": across, "STEPS": steps}
    count = ceil_div(layer.pixels.value, pixels) * ceil_div(width, across * steps)
    return f"{name} {pixels}x{across}", Program(kernel=kernel, arguments=arguments | constants, count=count, warps=4)


@triton.jit
def _whole_patches(
    grid: Grid, layer: Layer, pad_bits: tl.tensor, PIXELS: tl.constexpr, ACROSS: tl.constexpr, STEPS: tl.constexpr
) -> None:
    """A tile's columns run through the channels, the taps and the groups, so small groups fill its lanes too."""
    PATCH: tl.constexpr = layer.taps * layer.channels
    BLOCKS: tl.constexpr = (layer.groups * PATCH + STEPS * ACROSS - 1) // (STEPS * ACROSS)
    program = begin(grid)
    pixel = program // BLOCKS * PIXELS + tl.arange(0, PIXELS)[:, None]
    image, position = place_of(pixel, layer.divisors)
    for step in tl.static_range(STEPS):
        entry = (program % BLOCKS * STEPS + step) * ACROSS + tl.arange(0, ACROSS)[None, :]
        live = (pixel < layer.pixels) & (entry < layer.groups * PATCH)
        group, tap, channel = entry // PATCH, entry // layer.channels % layer.taps, entry % layer.channels
        cells, inside = under_tap(layer.image, layer.axes, image, position, split_tap(tap, layer.axes), live)
        cells += group * layer.image_group_step + channel * layer.image.channel_step
        within = group * layer.columns_group_step + entry % PATCH * layer.columns.channel_step
        views.store(layer.columns, pixel * layer.columns.steps[1] + within, _load(layer, cells, inside, pad_bits), live)


@triton.jit
def _tap_by_tap(grid: Grid, layer: Layer, pad_bits: tl.tensor, PIXELS: tl.constexpr, ACROSS: tl.constexpr) -> None:
    """A tile is positions by channels, and moves once for each tap. A lane finds its position only once."""
    BLOCKS: tl.constexpr = (layer.groups * layer.channels + ACROSS - 1) // ACROSS
    program = begin(grid)
    pixel = program // BLOCKS * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = program % BLOCKS * ACROSS + tl.arange(0, ACROSS)[None, :]
    live = (pixel < layer.pixels) & (channel < layer.groups * layer.channels)
    image, position = place_of(pixel, layer.divisors)
    in_image, in_columns = channel_offsets(layer, channel)
    number = position[0]
    for axis in tl.static_range(1, len(layer.axes)):
        number = number * layer.axes[axis].output + position[axis]
    entries = image * layer.columns.outer_step + number * layer.columns.steps[1] + in_columns

    for step in range(layer.taps):
        tap = as_index(step, grid)
        cells, inside = under_tap(layer.image, layer.axes, image, position, split_tap(tap, layer.axes), live)
        tile = _load(layer, cells + in_image, inside, pad_bits)
        views.store(layer.columns, entries + tap * layer.columns.steps[0], tile, live)


@triton.jit
def _load(layer: Layer, offsets: tl.tensor, inside: tl.tensor, pad_bits: tl.tensor) -> tl.tensor:
    """Chooses between integers, so that every bit survives, even of a NaN."""
    tile = views.load(layer.image, offsets, inside)
    BITS: tl.constexpr = tl.core.get_int_dtype(tile.dtype.primitive_bitwidth, signed=True)
    return tl.where(inside, tile.to(BITS, bitcast=True), pad_bits.to(BITS)).to(tile.dtype, bitcast=True)
