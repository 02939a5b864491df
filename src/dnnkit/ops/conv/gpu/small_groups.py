"""Small groups and depthwise layers on tensor cores, for 2-D problems in 16-bit types.

Each warp takes 16 channels, whose groups make one block-diagonal matrix for each tap. A program walks down a strip
of the image with those matrices on the chip, and adds each input row to every output row whose window holds it. A
3x3 layer so reads its inputs from L2 three times instead of nine, which leaves large images bound by memory.

The zeros between the blocks would carry a NaN or an infinity into other groups. So the kernel watches its sums,
and where it finds a NaN, repeats the work with plain multiply-adds.
"""

# ruff: noqa: SIM102 (The outer condition is settled at compile time, and the inner one at run time.)

import functools

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import finish_and_store, load_bias
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import flipped, source
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.gpu.layer import Layer, layer_arguments
from dnnkit.ops.conv.gpu.plain import plain_sums
from dnnkit.ops.conv.gpu.runs import aged
from dnnkit.ops.conv.gpu.strips import Strips, best_rows, loads_in_a_step, open_rows, place, strip_count, strips_of
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.problem import ConvProblem

_COLUMNS = 32
_SIDE = 16  # of the smallest matrix that tensor cores multiply
_MOST_TAPS = 25  # beyond which the open rows and the weights spill out of the registers
_SHARED_BYTES = 75 << 10  # so that three programs fit on a multiprocessor


def variants(problem: ConvProblem, card: Card) -> list[Variant]:
    if not _accepts(problem):
        return []
    found = []
    for warps in (4, 2):
        if _shared_bytes(problem, warps, stages=2) <= card.shared_bytes:
            seconds = functools.partial(_seconds, problem, card, warps)
            rows = best_rows(problem, seconds)
            program = functools.partial(_program, problem, card, warps, rows)
            found.append(Variant.of(problem, f"small_groups {_COLUMNS}x{warps * _SIDE}", seconds(rows), program))
    return found


def _accepts(problem: ConvProblem) -> bool:
    height = problem.axes[0]
    return (
        len(problem.axes) == 2
        and views.vector_length(problem.x) == 8  # which only 16-bit types reach
        and problem.group_inputs == problem.group_outputs
        and _SIDE % problem.group_inputs == 0
        and problem.taps <= _MOST_TAPS
        and height.dilation == 1
        and height.stride <= min(height.window, 2)
        and open_rows(problem) <= 5
    )


def _shared_bytes(problem: ConvProblem, warps: int, stages: int) -> int:
    input_tiles = (stages - 1) * loads_in_a_step(problem) + 2  # the last two for changes of layout
    return 2 * warps * _SIDE * (problem.taps * _SIDE + input_tiles * _COLUMNS)


def _count(problem: ConvProblem, warps: int, rows: int) -> int:
    return strip_count(problem, _COLUMNS, rows) * ceil_div(problem.out_channels, warps * _SIDE)


def _seconds(problem: ConvProblem, card: Card, warps: int, rows: int) -> float:
    step_ns = max(100 * loads_in_a_step(problem), 28 * problem.taps)
    busy_ns = 95 * problem.taps + (rows + open_rows(problem) - 1) * step_ns
    return cost.seconds(
        card,
        programs=_count(problem, warps, rows),
        resident=(12 if problem.taps <= 9 else 8) // warps,
        busy_ns=busy_ns * (1 if warps == 4 else 0.6),  # Two warps fetch only half of each cache line.
        alone_ns=1.35 * busy_ns,
        memory_bytes=problem.bytes_moved * (10 if warps == 4 else 11) // 10,
    )


def _program(problem: ConvProblem, card: Card, warps: int, rows: int) -> Program:
    arguments = layer_arguments(problem, card)
    arguments |= {
        "strips": strips_of(problem, arguments["grid"], rows),
        "COLUMNS": _COLUMNS,
        "WARPS": warps,
        "SIDE": _SIDE,
        "OPEN_ROWS": open_rows(problem),
        "MAY_READ_OUT": problem.residual is not None or problem.epilogue.beta != 0,
    }
    room = min(card.shared_bytes, _SHARED_BYTES * warps // 4)
    stages = next((n for n in (4, 3) if _shared_bytes(problem, warps, n) <= room), 2)
    count = _count(problem, warps, rows)
    return Program(kernel=_small_groups_conv, arguments=arguments, count=count, warps=warps, stages=stages)


@triton.jit
def _small_groups_conv(
    grid: Grid,
    layer: Layer,
    strips: Strips,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    SIDE: tl.constexpr,
    OPEN_ROWS: tl.constexpr,
    MAY_READ_OUT: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = layer.groups * layer.group_outputs
    BLOCKS: tl.constexpr = (OUTPUTS + WARPS * SIDE - 1) // (WARPS * SIDE)
    program = begin(grid)
    first_channel = program % BLOCKS * (WARPS * SIDE)
    channel = first_channel + tl.arange(0, WARPS * SIDE)[None, :]
    image, column, first, end = place(program // BLOCKS, layer, strips, COLUMNS)
    live = (image < layer.batch) & (channel < OUTPUTS)
    bias = load_bias(layer.epilogue, channel, channel < OUTPUTS)
    weights = _diagonal_weights(layer, first_channel, WARPS, SIDE)

    zeros = tl.zeros((WARPS, COLUMNS, SIDE), tl.float32)
    sums = (zeros,) * OPEN_ROWS  # sums[age] is the output row that was opened `age` steps ago
    watched = zeros
    for step in range(first, end + OPEN_ROWS - 1):
        sums = _add_rows(layer, sums, weights, (image, column, channel), live, step, end)
        watched += sums[OPEN_ROWS - 1]
        complete = sums[OPEN_ROWS - 1].permute(1, 0, 2).reshape(COLUMNS, WARPS * SIDE)
        sums = aged(sums, zeros)
        position = (step - (OPEN_ROWS - 1), column)
        wanted = live & (position[0] >= first)
        if MAY_READ_OUT:
            # A row can be stored only once, so it is checked first. That makes the warps wait for each other.
            if _holds_nan(complete):
                complete = plain_sums(grid, layer, image, position, channel, wanted, 1)
        finish_and_store(layer.epilogue, complete, bias, layer.residual, layer.out, (image, position, channel), wanted)

    if not MAY_READ_OUT:
        if _holds_nan(watched):
            tl.debug_barrier()  # Another thread may have made the store that this one replaces.
            for row in range(first, end):
                exact = plain_sums(grid, layer, image, (row, column), channel, live, 1)
                finish_and_store(layer.epilogue, exact, bias, None, layer.out, (image, (row, column), channel), live)


@triton.jit
def _diagonal_weights(layer: Layer, first_channel: tl.tensor, WARPS: tl.constexpr, SIDE: tl.constexpr) -> tl.tuple:
    """For each column and then each row of the window, the weights as [warp, input, output]."""
    SIZE: tl.constexpr = layer.group_inputs
    outputs = first_channel + tl.arange(0, WARPS * SIDE)[:, None]
    inputs = outputs // SIDE * SIDE + tl.arange(0, SIDE)[None, :]
    same_group = (inputs // SIZE == outputs // SIZE) & (outputs < layer.groups * SIZE)
    # Groups shorter than a vector are loaded singly, or Triton lays them out in shared memory with bank conflicts.
    VECTORS: tl.constexpr = SIZE >= 8
    within = tl.max_contiguous(inputs % SIZE, [1, SIZE if VECTORS else 1])
    columns: tl.tuple = ()
    for column in tl.static_range(layer.axes[1].window):
        rows: tl.tuple = ()
        for row in tl.static_range(layer.axes[0].window):
            if layer.backwards:
                offsets = views.offsets_at(layer.w, outputs, flipped((row, column), layer.axes), within)
            else:
                offsets = views.offsets_at(layer.w, outputs, (row, column), within)
            if VECTORS:
                tile = views.load(layer.w, offsets, same_group)
            else:
                tile = views.load_singly(layer.w.start + offsets, same_group)
            tile = tile.reshape(WARPS, SIDE, SIDE)
            rows += (tile if layer.backwards else tile.permute(0, 2, 1),)
        columns += (rows,)
    return columns


@triton.jit
def _add_rows(
    layer: Layer, sums: tl.tuple, weights: tl.tuple, where: tl.tuple, live: tl.tensor, step: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """Add the input rows of one stride to the open output rows."""
    STRIDE: tl.constexpr = layer.axes[0].stride
    image, column, channel = where
    for phase in tl.static_range(STRIDE):
        row, exists = source(step * STRIDE + phase - layer.axes[0].before, layer.axes[0])
        needed = exists & (step * STRIDE + phase < (end - 1) * STRIDE + layer.axes[0].window)
        for tap in tl.static_range(layer.axes[1].window):
            reach = tap * layer.axes[1].dilation - layer.axes[1].before
            cell, inside = source(column * layer.axes[1].stride + reach, layer.axes[1])
            offsets = views.offsets_at(layer.x, image, (0, cell), channel) + row * layer.x.steps[0]
            inputs = views.load(layer.x, offsets, live & inside & needed)
            inputs = inputs.reshape(sums[0].shape[1], sums[0].shape[0], sums[0].shape[2]).permute(1, 0, 2)
            added: tl.tuple = ()
            for age in tl.static_range(len(sums)):
                if age * STRIDE + phase < layer.axes[0].window:
                    added += (tl.dot(inputs, weights[tap][age * STRIDE + phase], sums[age]),)
                else:
                    added += (sums[age],)
            sums = added
    return sums


@triton.jit
def _holds_nan(tile: tl.tensor) -> tl.tensor:
    total = tl.sum(tile)
    return total != total
