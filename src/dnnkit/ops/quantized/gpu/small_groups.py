"""Small groups and depthwise layers on int8 tensor cores, for 2-D problems.

Each warp takes 32 channels, whose groups make one block-diagonal matrix for each tap. A program walks down a strip of
the image with those matrices on the chip, and adds each input row to every output row whose window holds it. Codes are
so small that the instructions of the epilogue count as much as memory does.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import source
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.gpu.layer import Layer
from dnnkit.ops.conv.gpu.runs import aged
from dnnkit.ops.conv.gpu.strips import Strips, best_rows, loads_in_a_step, open_rows, place, strip_count, strips_of
from dnnkit.ops.quantized.gpu import codes
from dnnkit.ops.quantized.gpu.epilogue import load_factors, load_padded, requantize_and_store
from dnnkit.ops.quantized.gpu.filters import (
    FilterMatrix,
    KernelFilters,
    collected,
    dealt,
    filter_matrix,
    kernel_filters,
    load_corrections,
    load_weights,
    zero_point_weights,
)
from dnnkit.ops.quantized.gpu.layer import exact_program, integer_arguments
from dnnkit.ops.quantized.gpu.variant import Variant
from dnnkit.ops.quantized.problem import QuantizedProblem

_SIDE = tl.constexpr(32)  # the least depth that tensor cores multiply in int8
_LONGEST_WINDOW = 5  # beyond which the weights crowd other programs out of shared memory


@dataclass(frozen=True, slots=True)
class _Tile:
    columns: int
    warps: int
    stages: int

    @property
    def channels(self) -> int:
        return self.warps * _SIDE.value


_TILES = (_Tile(32, 4, 3), _Tile(16, 2, 3))


def variants(problem: QuantizedProblem, card: Card) -> list[Variant]:
    if not _accepts(problem):
        return []
    return [_variant(problem, card, tile) for tile in _TILES if _shared_bytes(problem, tile) <= card.shared_bytes]


def _accepts(problem: QuantizedProblem) -> bool:
    height = problem.axes[0]
    return (
        len(problem.axes) == 2
        and views.vector_length(problem.x) == VECTOR_BYTES
        and problem.group_inputs == problem.group_outputs
        and _SIDE.value % problem.group_inputs == 0
        and all(axis.window <= _LONGEST_WINDOW for axis in problem.axes)
        and height.dilation == 1
        and height.stride <= min(height.window, 2)
    )


def _variant(problem: QuantizedProblem, card: Card, tile: _Tile) -> Variant:
    seconds = functools.partial(_seconds, problem, card, tile)
    rows = best_rows(problem, seconds)
    program = functools.partial(_program, problem, card, tile, rows)
    return Variant(f"small_groups {tile.columns}x{tile.channels}", seconds(rows), program, _matrix(problem))


def _matrix(problem: QuantizedProblem) -> FilterMatrix:
    return filter_matrix(problem, _SIDE.value // problem.group_inputs, _SIDE.value)


def _shared_bytes(problem: QuantizedProblem, tile: _Tile) -> int:
    input_tiles = (tile.stages - 1) * loads_in_a_step(problem) + 8  # the last for changes of layout, in float64
    return tile.channels * ((problem.taps + 1) * _SIDE.value + input_tiles * tile.columns)


def _count(problem: QuantizedProblem, tile: _Tile, rows: int) -> int:
    return strip_count(problem, tile.columns, rows) * ceil_div(problem.out_channels, tile.channels)


def _seconds(problem: QuantizedProblem, card: Card, tile: _Tile, rows: int) -> float:
    step_ns = 100 + 30 * loads_in_a_step(problem)
    busy_ns = 95 * problem.taps + (rows + open_rows(problem) - 1) * step_ns
    start_seconds = 0.75e-6 * (tile.warps - 2)  # a wide tile waits longer for its weights, with nothing to hide that
    return start_seconds + cost.seconds(
        card,
        programs=_count(problem, tile, rows),
        resident=12 // tile.warps,
        busy_ns=busy_ns * (1 if tile.warps == 4 else 0.6),
        alone_ns=1.8 * busy_ns,
        memory_bytes=problem.bytes_moved,
    )


def _program(problem: QuantizedProblem, card: Card, tile: _Tile, rows: int, asymmetric: bool) -> Program:
    arguments = integer_arguments(problem, card)
    arguments |= {
        "filters": kernel_filters(problem, card, _matrix(problem), asymmetric),
        "strips": strips_of(problem, arguments["grid"], rows),
        "COLUMNS": tile.columns,
        "WARPS": tile.warps,
        "OPEN_ROWS": open_rows(problem),
    }
    count = _count(problem, tile, rows)
    return exact_program(_integer_small_groups, arguments, count=count, warps=tile.warps, stages=tile.stages)


@triton.jit
def _integer_small_groups(
    grid: Grid,
    layer: Layer,
    filters: KernelFilters,
    strips: Strips,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    OPEN_ROWS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (layer.epilogue.outputs + WARPS * _SIDE - 1) // (WARPS * _SIDE)
    program = begin(grid)
    first_channel = program % BLOCKS * (WARPS * _SIDE)
    channel = first_channel + tl.arange(0, WARPS * _SIDE)[None, :]
    image, column, first, end = place(program // BLOCKS, layer, strips, COLUMNS)
    live = (image < layer.batch) & (channel < layer.epilogue.outputs)

    own, lanes = first_channel + dealt(_rows_by_half(WARPS)), tl.arange(0, _SIDE)[None, :]
    weights: tl.tuple = ()
    for tap in tl.static_range(layer.taps):
        weights += (_by_warp(load_weights(layer, filters, own, tap * _SIDE + lanes)),)
    zero_points = _by_warp(zero_point_weights(layer, filters, own, lanes))
    corrections, factors = load_corrections(layer, filters, channel), load_factors(layer.epilogue, channel)

    zeros = tl.zeros((WARPS, COLUMNS, _SIDE), tl.int32)
    sums = (zeros,) * OPEN_ROWS  # sums[age] is the output row that was opened `age` steps ago
    for step in range(first, end + OPEN_ROWS - 1):
        for phase in tl.static_range(layer.axes[0].stride):
            for across in tl.static_range(layer.axes[1].window):
                where = (image, step * layer.axes[0].stride + phase, column, channel)
                inputs = _inputs(layer, where, live, end, across, filters.ptx)
                sums = _add(layer, filters, sums, inputs, weights, zero_points, phase, across)
        complete = collected(sums[OPEN_ROWS - 1].permute(1, 0, 2).reshape(COLUMNS, WARPS * _SIDE)) + corrections
        sums = aged(sums, zeros)
        row = step - (OPEN_ROWS - 1)
        requantize_and_store(layer, complete, factors, (image, (row, column), channel), live & (row >= first))


@triton.jit
def _rows_by_half(WARPS: tl.constexpr) -> tl.tensor:
    """The first half of each warp's filters, and then the second, as a column.

    So each warp loads its own. Otherwise Triton interleaves the warps' in shared memory, with 8-way bank conflicts.
    """
    HALF: tl.constexpr = _SIDE // 2
    row = tl.arange(0, WARPS * _SIDE)[:, None]
    return row // HALF % WARPS * _SIDE + row // (HALF * WARPS) * HALF + row % HALF


@triton.jit
def _by_warp(weights: tl.tensor) -> tl.tensor:
    """From those rows to [warp, input, filter]."""
    WARPS: tl.constexpr = weights.shape[0] // _SIDE
    return weights.reshape(2, WARPS, _SIDE // 2, _SIDE).permute(1, 3, 0, 2).reshape(WARPS, _SIDE, _SIDE)


@triton.jit
def _inputs(
    layer: Layer,
    where: tl.tuple,
    live: tl.tensor,
    end: tl.tensor,
    ACROSS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """A row of the padded image under one column of the window, as [warp, pixel, input]."""
    image, padded_row, column, channel = where
    row, exists = source(padded_row - layer.axes[0].before, layer.axes[0])
    needed = padded_row < (end - 1) * layer.axes[0].stride + layer.axes[0].window
    reach = ACROSS * layer.axes[1].dilation - layer.axes[1].before
    cell, inside = source(column * layer.axes[1].stride + reach, layer.axes[1])
    offsets = views.offsets_at(layer.x, image, (0, cell), channel) + row * layer.x.steps[0]
    loaded = load_padded(layer, offsets, inside & exists, live & needed)
    loaded = loaded.reshape(loaded.shape[0], loaded.shape[1] // _SIDE, _SIDE).permute(1, 0, 2)
    return codes.as_int8(loaded, PTX)


@triton.jit
def _add(
    layer: Layer,
    filters: KernelFilters,
    sums: tl.tuple,
    inputs: tl.tensor,
    weights: tl.tuple,
    zero_points: tl.tensor,
    PHASE: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tuple:
    """Add `inputs` to each open row whose window holds them."""
    added: tl.tuple = ()
    for age in tl.static_range(len(sums)):
        total = sums[age]
        if age * layer.axes[0].stride + PHASE < layer.axes[0].window:
            matrix = weights[(age * layer.axes[0].stride + PHASE) * layer.axes[1].window + ACROSS]
            total = tl.dot(inputs, matrix, total, out_dtype=tl.int32)
            if filters.asymmetric:
                total = tl.dot(codes.complement(inputs, filters.ptx), zero_points, total, out_dtype=tl.int32)
        added += (total,)
    return added
