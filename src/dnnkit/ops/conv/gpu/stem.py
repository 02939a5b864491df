"""Implicit GEMM for the first layer of a network: a 2-D image of up to 4 channels, in a 16-bit type.

So few channels make neither a vector nor the depth of a product, but all the values under one row of the window do:
21 for a 7x7 window on 3 channels. A program walks down a strip of the image and keeps the window's rows in
registers, so each step fetches only the stride's new ones. It is bound by moving those rows to the tensor cores
through shared memory, and for small windows by writing the output.
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import finish_and_store, load_bias
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import source
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.gpu.layer import Layer, layer_arguments, weight_offsets
from dnnkit.ops.conv.gpu.strips import Strips, best_rows, place, strip_count, strips_of
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.problem import ConvProblem

_COLUMNS = 64
_MOST_LANES = 32
_SHARED_BYTES = 60 << 10  # for the largest window


class Pairs(NamedTuple):
    """Where a row of the image is one run of memory, it is loaded two elements at a time, from even offsets."""

    before: Any  # elements from the first lane of column 0 to the start of the row
    length: Any  # of a row, in elements


def variants(problem: ConvProblem, card: Card) -> list[Variant]:
    if not _accepts(problem) or card.shared_bytes < _SHARED_BYTES:
        return []
    seconds = functools.partial(_seconds, problem, card)
    rows = best_rows(problem, seconds)
    name = f"stem {_COLUMNS}x{_filters(problem)}{' in pairs' if _loads_pairs(problem) else ''}"
    return [Variant.of(problem, name, seconds(rows), functools.partial(_program, problem, card, rows))]


def _accepts(problem: ConvProblem) -> bool:
    height = problem.axes[0]
    return (
        len(problem.axes) == 2
        and problem.dtype.size == 2
        and problem.groups == 1
        and problem.in_channels <= 4
        and problem.axes[1].window * problem.in_channels < _MOST_LANES
        and height.dilation == 1
        and height.stride < height.window <= 7
    )


def _loads_pairs(problem: ConvProblem) -> bool:
    width, channels = problem.axes[1], problem.in_channels
    image_step, _, row_step, column_step = problem.x.steps
    is_run = problem.x.is_unit_stride(1) and column_step == channels and width.dilation == 1
    distances = (image_step, row_step, width.size * channels, width.stride * channels)
    return is_run and problem.x.aligned and problem.padding_mode == "zeros" and not any(d % 2 for d in distances)


def _lead(problem: ConvProblem) -> int:
    """One lane ahead of the window, if that would start on an odd offset."""
    return problem.axes[1].before * problem.in_channels % 2 if _loads_pairs(problem) else 0


def _lanes(problem: ConvProblem) -> int:
    return 16 if problem.axes[1].window * problem.in_channels < 16 else _MOST_LANES


def _filters(problem: ConvProblem) -> int:
    return min(max(triton.next_power_of_2(problem.out_channels), 16), 64)


def _count(problem: ConvProblem, rows: int) -> int:
    return strip_count(problem, _COLUMNS, rows) * ceil_div(problem.out_channels, _filters(problem))


def _seconds(problem: ConvProblem, card: Card, rows: int) -> float:
    depth = problem.axes[0].window * _lanes(problem)
    step_ns = depth * (2.4 if _loads_pairs(problem) else 3.4) + 3.5 * _filters(problem)
    return cost.seconds(
        card,
        programs=_count(problem, rows),
        resident=2 if depth > 96 else 4,
        busy_ns=(rows + 2) * step_ns,
        alone_ns=(rows + 2) * (step_ns + 500),
        memory_bytes=problem.bytes_moved,
    )


def _program(problem: ConvProblem, card: Card, rows: int) -> Program:
    arguments = layer_arguments(problem, card)
    grid, layer, pairs = arguments["grid"], arguments["layer"], None
    if _loads_pairs(problem):
        even = functools.partial(grid.integer, multiple=2)
        width, channels = problem.axes[1], problem.in_channels
        x = layer.x._replace(outer_step=even(problem.x.steps[0]), steps=(even(problem.x.steps[2]), channels))
        layer = layer._replace(x=x._replace(vectors=True))
        pairs = Pairs(even(width.before * channels + _lead(problem)), even(width.size * channels))
    arguments |= {
        "layer": layer,
        "strips": strips_of(problem, grid, rows),
        "pairs": pairs,
        "LEAD": _lead(problem),
        "LANES": _lanes(problem),
        "COLUMNS": _COLUMNS,
        "FILTERS": _filters(problem),
    }
    return Program(kernel=_stem_conv, arguments=arguments, count=_count(problem, rows), warps=4)


@triton.jit
def _stem_conv(
    grid: Grid,
    layer: Layer,
    strips: Strips,
    pairs: Pairs,
    LEAD: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    FILTERS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (layer.group_outputs + FILTERS - 1) // FILTERS
    HEIGHT: tl.constexpr = layer.axes[0].window
    STRIDE: tl.constexpr = layer.axes[0].stride
    INPUTS: tl.constexpr = layer.group_inputs
    USED: tl.constexpr = LEAD + layer.axes[1].window * INPUTS
    program = begin(grid)
    channel = program % BLOCKS * FILTERS + tl.arange(0, FILTERS)[None, :]
    exists = channel < layer.group_outputs
    image, column, first, end = place(program // BLOCKS, layer, strips, COLUMNS)

    # A lane is one input channel under one column of the window.
    lane = as_index(tl.arange(0, LANES), grid)
    tap, depth = (lane - LEAD) // INPUTS, (lane - LEAD) % INPUTS
    in_window = (lane >= LEAD) & (lane < USED)
    if pairs is None:
        cell = column * layer.axes[1].stride - layer.axes[1].before + tap[None, :] * layer.axes[1].dilation
        cell, inside = source(cell, layer.axes[1])
        offsets = views.offsets_at(layer.x, image, (0, cell), depth[None, :])
    else:
        element = column * (layer.axes[1].stride * INPUTS) - pairs.before + lane[None, :]
        offsets, inside = image * layer.x.outer_step + element, (element >= 0) & (element < pairs.length)
    inside &= (image < layer.batch) & (lane < USED + USED % 2)[None, :]

    bias = load_bias(layer.epilogue, channel, exists)
    weights: tl.tuple = ()
    rows: tl.tuple = ()
    for r in tl.static_range(HEIGHT):
        at = weight_offsets(layer, 0, channel, (r, tap[:, None]), depth[:, None])
        weights += (tl.load(layer.w.start + at, mask=in_window[:, None] & exists, other=0.0),)
        rows += (_windowed(_input_row(layer, first * STRIDE + r, offsets, inside), in_window),)

    for row in range(first, end):
        ahead: tl.tuple = ()  # Fetched before the products, which hide the wait.
        for r in tl.static_range(STRIDE):
            ahead += (_input_row(layer, row * STRIDE + HEIGHT + r, offsets, inside),)
        sums = tl.zeros((COLUMNS, FILTERS), tl.float32)
        for r in tl.static_range(HEIGHT):
            sums = tl.dot(rows[r], weights[r], sums)
        where = (image, (row, column), channel)
        finish_and_store(layer.epilogue, sums, bias, layer.residual, layer.out, where, (image < layer.batch) & exists)
        kept = rows[STRIDE:]
        for r in tl.static_range(STRIDE):
            kept += (_windowed(ahead[r], in_window),)
        rows = kept


@triton.jit
def _input_row(layer: Layer, padded_row: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    row, exists = source(padded_row - layer.axes[0].before, layer.axes[0])
    return views.load(layer.x, offsets + row * layer.x.steps[0], inside & exists)


@triton.jit
def _windowed(inputs: tl.tensor, in_window: tl.tensor) -> tl.tensor:
    """A pair may bring in a neighbour of the window. Its weight is zero, but that would not stop a NaN."""
    return tl.where(in_window[None, :], inputs, tl.zeros_like(inputs))
