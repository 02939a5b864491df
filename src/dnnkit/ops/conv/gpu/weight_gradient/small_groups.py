"""The gradient of the weights for small groups and depthwise layers on tensor cores, in 2-D and 16-bit types.

A program is one warp with 16 channels of x and of dy, and sums all their products for each tap. Those that cross groups
are never stored, so groups never mix. It walks down a strip of a few images, and multiplies each input row by every
row of dy whose window holds it. Each load takes a quarter of a cache line, and the number of those bounds the speed.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import blend_and_store
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import source
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu.layer import Layer, layer_arguments
from dnnkit.ops.conv.gpu.strips import Strips, loads_in_a_step, open_rows, place, strips_of
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.gpu.weight_gradient.splits import MOST_TERMS, split
from dnnkit.ops.conv.problem import ConvProblem

_SIDE = tl.constexpr(16)  # of the smallest matrix that tensor cores multiply
_SHARED_BYTES = 22 << 10  # so that ten programs fit on a multiprocessor
_MOST_TAPS = 9  # beyond which the sums spill out of the registers


class _Share(NamedTuple):
    """What each column of a strip walks through."""

    images: int
    rows: int


def variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    if not _accepts(problem):
        return []
    found = []
    for columns in (32, 16):
        shares = _shares(problem, columns)
        variant = split(
            problem,
            card,
            settings,
            name=f"small_groups {columns}x{_SIDE.value}",
            counts=shares,
            seconds=functools.partial(_seconds, problem, card, columns, shares),
            program=functools.partial(_program, card, columns, shares),
        )
        found.append(variant)
    return found


def _accepts(problem: ConvProblem) -> bool:
    height = problem.axes[0]
    return (
        len(problem.axes) == 2
        and views.vector_length(problem.x) == views.vector_length(problem.out) == 8  # which only 16-bit types reach
        and problem.group_inputs == problem.group_outputs
        and _SIDE.value % problem.group_inputs == 0
        and problem.taps <= _MOST_TAPS
        and height.dilation == 1
        and height.stride <= min(height.window, 2)
    )


def _shares(problem: ConvProblem, columns: int) -> dict[int, _Share]:
    """By the number of strips that they make. Of those that make as many, the smallest."""
    (height, width), most_rows = problem.out.shape[2:], MOST_TERMS // columns
    tall = [_Share(images, height) for images in (64, 32, 16, 12, 8, 6, 4, 3, 2) if images * height <= most_rows]
    short = [_Share(1, min(ceil_div(height, parts), most_rows)) for parts in (1, 2, 3, 4, 6, 8, 16, 32)]
    return {
        ceil_div(ceil_div(problem.batch, share.images) * width, columns) * ceil_div(height, share.rows): share
        for share in (*tall, *short)
    }


def _loads(problem: ConvProblem) -> int:
    """In a step: those of x, and a row of dy."""
    return loads_in_a_step(problem) + 1


def _count(problem: ConvProblem, strips: int) -> int:
    return strips * ceil_div(problem.out_channels, _SIDE.value)


def _seconds(problem: ConvProblem, card: Card, columns: int, shares: dict[int, _Share], strips: int) -> float:
    step_ns = 1.2 * _loads(problem) * columns
    steps = shares[strips].images * (shares[strips].rows + open_rows(problem) - 1)
    return cost.seconds(
        card,
        programs=_count(problem, strips),
        resident=10,
        busy_ns=steps * step_ns + 10 * problem.taps,
        alone_ns=1500 + steps * (200 + 2 * step_ns),
        memory_bytes=problem.bytes_moved,
    )


def _program(card: Card, columns: int, shares: dict[int, _Share], problem: ConvProblem, strips: int) -> Program:
    arguments = layer_arguments(problem, card, reach=strips * problem.w.size)
    grid = arguments["grid"]
    arguments |= {
        "strips": strips_of(problem, grid, shares[strips].rows),
        "images": grid.integer(shares[strips].images),
        "splits": grid.integer(strips),
        "COLUMNS": columns,
    }
    stages = min(max(_SHARED_BYTES // (2 * columns * _SIDE.value * _loads(problem)), 2), 6)
    return Program(
        kernel=_small_groups_weights, arguments=arguments, count=_count(problem, strips), warps=1, stages=stages
    )


@triton.jit
def _small_groups_weights(
    grid: Grid, layer: Layer, strips: Strips, images: tl.tensor, splits: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    SIZE: tl.constexpr = layer.group_inputs
    OUTPUTS: tl.constexpr = layer.groups * SIZE
    BLOCKS: tl.constexpr = (OUTPUTS + _SIDE - 1) // _SIDE
    STRIDE: tl.constexpr = layer.axes[0].stride
    WIDTH: tl.constexpr = layer.axes[1].window
    OPEN_ROWS: tl.constexpr = (layer.axes[0].window + STRIDE - 1) // STRIDE
    program = begin(grid)
    strip, channel = program // BLOCKS, program % BLOCKS * _SIDE + tl.arange(0, _SIDE)[None, :]
    bunch, column, first, end = place(strip, layer, strips, COLUMNS)
    image, steps = bunch * images, end - first + (OPEN_ROWS - 1)
    dy = views.offsets_at(layer.out, image, (0, column), channel)

    sums = (tl.zeros((_SIDE, _SIDE), tl.float32),) * layer.taps
    gradients = (tl.zeros((COLUMNS, _SIDE), layer.x.start.dtype.element_ty),) * OPEN_ROWS  # by their age
    for turn in range(images * steps):
        lap, step = turn // steps, first + turn % steps
        live = (image + lap < layer.batch) & (channel < OUTPUTS)
        rows: tl.tuple = (
            views.load(layer.out, dy + (lap * layer.out.outer_step + step * layer.out.steps[0]), live & (step < end)),
        )
        for age in tl.static_range(1, OPEN_ROWS):
            # Triton pipelines no loop that hands a tile on unchanged.
            rows += (tl.where(step - age >= first, gradients[age - 1], 0.0),)
        gradients = rows
        inputs: tl.tuple = ()
        for phase in tl.static_range(STRIDE):
            inputs += _input_row(layer, step * STRIDE + phase, (image, lap, column, channel), live)
        added: tl.tuple = ()
        for tap in tl.static_range(layer.taps):
            total = tl.dot(gradients[tap // (STRIDE * WIDTH)].trans(), inputs[tap % (STRIDE * WIDTH)], sums[tap])
            # Outside the strip dy is taken for zero, which would not stop a NaN in x.
            row = step - tap // (STRIDE * WIDTH)
            added += (tl.where((row >= first) & (row < end), total, sums[tap]),)
        sums = added

    output = program % BLOCKS * _SIDE + tl.arange(0, _SIDE)[:, None]
    same_group = (channel // SIZE == output // SIZE) & (output < OUTPUTS) & (strip < splits)
    for tap in tl.static_range(layer.taps):
        where = (strip * OUTPUTS + output, (tap // WIDTH, tap % WIDTH), channel % SIZE)
        blend_and_store(layer.epilogue, sums[tap], layer.w, where, same_group)


@triton.jit
def _input_row(layer: Layer, padded_row: tl.tensor, where: tl.tuple, live: tl.tensor) -> tl.tuple:
    """The inputs under each column of the window."""
    first_image, lap, column, channel = where
    row, exists = source(padded_row - layer.axes[0].before, layer.axes[0])
    moved = lap * layer.x.outer_step + row * layer.x.steps[0]
    tiles: tl.tuple = ()
    for tap in tl.static_range(layer.axes[1].window):
        reach = tap * layer.axes[1].dilation - layer.axes[1].before
        cell, inside = source(column * layer.axes[1].stride + reach, layer.axes[1])
        offsets = views.offsets_at(layer.x, first_image, (0, cell), channel) + moved
        tiles += (views.load(layer.x, offsets, live & inside & exists),)
    return tiles
