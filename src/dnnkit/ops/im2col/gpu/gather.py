"""The kernel of col2im. A lane is one channel of one cell, and sums the entries that came from it, tap by tap.

Every entry is loaded once and every cell stored once, with no atomics, so memory's bandwidth bounds the speed.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import views
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.walk import place_of
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div
from dnnkit.ops.im2col.gpu.layer import Layer, channel_offsets
from dnnkit.ops.im2col.problem import PatchProblem

_MOST_UNROLLED = 16  # loads that a lane has in flight


class Cover(NamedTuple):
    """The taps over a padded cell solve tap * dilation = cell modulo the stride, and so are evenly spaced."""

    common: Any  # the greatest divisor of the stride and the dilation
    spacing: Any
    inverse: Any  # of dilation / common, modulo the spacing
    count: Any  # the most such taps

    @classmethod
    def of(cls, axis: Axis) -> "Cover":
        common = math.gcd(axis.stride, axis.dilation)
        spacing = axis.stride // common
        return cls(common, spacing, pow(axis.dilation // common, -1, spacing), ceil_div(axis.window, spacing))


def program(problem: PatchProblem, arguments: dict[str, Any]) -> tuple[str, Program]:
    """With the name of its variant."""
    layer, width = arguments["layer"], problem.patches.channels
    if layer.columns.vectors:
        across, lanes = 128 // problem.dtype.size, max(512, 2048 // problem.dtype.size)
    else:
        across, lanes = (32, 256) if layer.columns.channels_inner else (4, 512)
    across = min(across, triton.next_power_of_2(width))
    pixels, covers = lanes // across, tuple(map(Cover.of, problem.patches.axes))
    steps = math.prod(cover.count for cover in covers)
    constants = {"covers": covers, "PIXELS": pixels, "ACROSS": across, "STEPS": steps}
    constants["UNROLL"] = max(n for n in range(1, _MOST_UNROLLED + 1) if steps % n == 0)
    constants["LIMITS"] = problem.image.dtype.limits if problem.dtype.is_integer else ()
    count = ceil_div(layer.pixels.value, pixels) * ceil_div(width, across)
    return f"gather {pixels}x{across}", Program(kernel=_gather, arguments=arguments | constants, count=count, warps=4)


@triton.jit
def _gather(
    grid: Grid,
    layer: Layer,
    covers: tl.tuple,
    LIMITS: tl.tuple,
    PIXELS: tl.constexpr,
    ACROSS: tl.constexpr,
    STEPS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    ELEMENT: tl.constexpr = layer.columns.start.dtype.element_ty
    SUM: tl.constexpr = tl.int32 if len(LIMITS) > 0 else tl.float64 if ELEMENT.primitive_bitwidth == 64 else tl.float32
    BLOCKS: tl.constexpr = (layer.groups * layer.channels + ACROSS - 1) // ACROSS
    program = begin(grid)
    pixel = program // BLOCKS * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = program % BLOCKS * ACROSS + tl.arange(0, ACROSS)[None, :]
    live = (pixel < layer.pixels) & (channel < layer.groups * layer.channels)
    image, cell = place_of(pixel, layer.divisors)
    in_image, in_columns = channel_offsets(layer, channel)

    sums = tl.zeros((PIXELS, ACROSS), SUM)
    for step in tl.range(STEPS, loop_unroll_factor=UNROLL):
        entries, exists = _entry(layer, covers, cell, as_index(step, grid))
        offsets = image * layer.columns.outer_step + entries + in_columns
        sums += views.load(layer.columns, offsets, live & exists).to(SUM)
    if len(LIMITS) > 0:
        sums = tl.minimum(tl.maximum(sums, LIMITS[0]), LIMITS[1])
    views.store(layer.image, views.offsets_at(layer.image, image, cell, 0) + in_image, sums, live)


@triton.jit
def _entry(layer: Layer, covers: tl.tuple, cell: tl.tuple, step: tl.tensor) -> tl.tuple:
    """The offset of the entry that these cells add at that step, and whether they have one."""
    offset, exists = 0, cell[0] >= 0
    tap_step, position_step = layer.columns.steps[0], layer.columns.steps[1]
    for index in tl.static_range(len(covers) - 1, -1, -1):
        axis, cover = layer.axes[index], covers[index]
        padded = tl.maximum(cell[index] + axis.before, 0)
        first = padded // cover.common % cover.spacing * cover.inverse % cover.spacing
        last = (padded - first * axis.dilation) // axis.stride  # exact, so it is right for negative values too
        later, step = step % cover.count, step // cover.count
        tap, position = first + later * cover.spacing, last - later * (axis.dilation // cover.common)
        covered = (cell[index] + axis.before >= 0) & (padded % cover.common == 0)
        exists = exists & covered & (tap < axis.window) & (position >= 0) & (position < axis.output)
        offset = offset + tap * tap_step + position * position_step
        tap_step, position_step = tap_step * axis.window, position_step * axis.output
    return offset, exists
