"""Moving values between a sequence and the rows of a matrix, with dropout on the way. Memory is the bound."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.arguments import Scalar, Word
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.steps import Array, Step
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.dropout.gpu import philox
from dnnkit.ops.dropout.gpu.masking import kept_and_scaled
from dnnkit.ops.rnn.gpu.slots import LEAST_KEPT, SCALE, SEED, Call, Slots
from dnnkit.ops.rnn.gpu.timeline import Strided, Timeline, element, row_at, sequence_at, strided, time_at, timeline_of

_LANES = 1024


class Cover(NamedTuple):
    """Tiles over the features of some steps at every position."""

    steps: Any
    features: Any
    CELLS: Any
    FEATURES: Any


class Dropout(NamedTuple):
    seed: Any
    least_kept: Any
    scale: Any  # the bits of a float64
    offset: Any


def cover(call: Call, slots: Slots, steps: int, features: int) -> tuple[Cover, int]:
    """With the number of programs."""
    width = 32 if features <= 96 else 128
    programs = ceil_div(steps * call.problem.batch, _LANES // width) * ceil_div(features, width)
    return Cover(slots.integer(steps), slots.extent(features), _LANES // width, width), programs


def _dropout(call: Call, below: int) -> Dropout | None:
    """That of the output of layer `below`."""
    if not call.problem.drops or below < 0:
        return None
    return Dropout(Word(SEED), Word(LEAST_KEPT), Word(SCALE), Scalar("i64", call.problem.dropout_offset(below)))


def gathering(call: Call, layer: int, direction: int, source: Array, matrix: Array, restarts: bool = False) -> Variant:
    """The block's steps of a layer's input, into a matrix of dimensions row, copy, feature."""

    def steps() -> list[Step]:
        slots = Slots(call)
        tiles, count = cover(call, slots, call.block, source.spec.shape[2])
        arguments = {
            "timeline": timeline_of(call, slots),
            "tiles": tiles,
            "direction": slots.integer(direction),
            "source": strided(slots, source, restarts),
            "matrix": strided(slots, matrix),
            "dropout": _dropout(call, layer - 1),
            "COPIES": matrix.spec.shape[1],
        }
        return slots.launch(_gather, arguments, count=count, warps=4)

    return Variant("gather", cost.pass_seconds(call.card, 2 * matrix.spec.nbytes), steps)


def scattering(call: Call, layer: int, parts: list[Array], target: Array) -> Variant:
    """The sum of matrices of dimensions row, part, feature, as the gradient of a layer's input. Padding gets zeros.

    Without a matrix it writes only the padding.
    """

    def steps() -> list[Step]:
        slots = Slots(call)
        tiles, count = cover(call, slots, call.problem.steps, target.spec.shape[2])
        arguments = {
            "timeline": timeline_of(call, slots),
            "tiles": tiles,
            "matrices": tuple(strided(slots, each) for each in parts) or None,
            "target": strided(slots, target),
            "dropout": _dropout(call, layer - 1) if parts else None,
            "PARTS": parts[0].spec.shape[1] if parts else 0,
        }
        return slots.launch(_scatter, arguments, count=count, warps=4)

    moved = sum(each.spec.nbytes for each in (*parts, target))
    return Variant("scatter", cost.pass_seconds(call.card, moved), steps)


@triton.jit
def begin_cover(grid: Grid, timeline: Timeline, tiles: Cover) -> tl.tuple:
    """This program's steps, counted from 0, and positions as columns, its features as a row, and which exist."""
    program, across = begin(grid), tl.cdiv(tiles.features, tiles.FEATURES)
    cell = program // across * tiles.CELLS + tl.arange(0, tiles.CELLS)[:, None]
    feature = program % across * tiles.FEATURES + tl.arange(0, tiles.FEATURES)[None, :]
    step = cell // timeline.batch
    return step, cell % timeline.batch, feature, (step < tiles.steps) & (feature < tiles.features)


@triton.jit
def _dropped(values: tl.tensor, dropout: Dropout, cell: tl.tensor, tiles: Cover, feature: tl.tensor) -> tl.tensor:
    """The mask is that of `dk.dropout`. `cell` counts the caller's steps and sequences in C order."""
    draw = (dropout.offset + cell.to(tl.int64) * tiles.features + feature).to(tl.uint64)
    bits = philox.kept_bits(dropout.seed, draw, dropout.least_kept.to(tl.uint32), True, 4)  # of the draw's block
    is_kept = (bits >> (draw & 3).to(tl.uint32) & 1) != 0
    return kept_and_scaled(values, is_kept & (dropout.scale != 0), dropout.scale)


@triton.jit
def _gather(
    grid: Grid,
    timeline: Timeline,
    tiles: Cover,
    direction: tl.tensor,
    source: Strided,
    matrix: Strided,
    dropout: Dropout,
    COPIES: tl.constexpr,
) -> None:
    step, position, feature, exists = begin_cover(grid, timeline, tiles)
    sequence, length = sequence_at(timeline, position)
    time = time_at(timeline, direction == 1, timeline.first + step)
    live = exists & (timeline.first + step < timeline.end) & (time < length)
    values = tl.load(element(source, timeline, time, sequence, feature), mask=live, other=0.0)
    if dropout is not None:
        values = _dropped(values, dropout, time * timeline.batch + sequence, tiles, feature)
    row = row_at(timeline, direction == 1, time, position)
    for copy in tl.static_range(COPIES):
        tl.store(element(matrix, timeline, row, copy, feature), values.to(matrix.start.dtype.element_ty), mask=live)


@triton.jit
def _scatter(
    grid: Grid,
    timeline: Timeline,
    tiles: Cover,
    matrices: tl.tuple,
    target: Strided,
    dropout: Dropout,
    PARTS: tl.constexpr,
) -> None:
    time, position, feature, exists = begin_cover(grid, timeline, tiles)
    sequence, length = sequence_at(timeline, position)
    total = tl.zeros(exists.shape, tl.float64 if target.start.dtype.element_ty == tl.float64 else tl.float32)
    if matrices is None:
        exists &= time >= length
    else:
        row, live = row_at(timeline, False, time, position), exists & (time < length)
        for index in tl.static_range(len(matrices)):
            for part in tl.static_range(PARTS):
                pointers = element(matrices[index], timeline, row, part, feature)
                total += tl.load(pointers, mask=live, other=0.0).to(total.dtype)
    if dropout is not None:
        total = _dropped(total, dropout, time * timeline.batch + sequence, tiles, feature)
    tl.store(element(target, timeline, time, sequence, feature), total.to(target.start.dtype.element_ty), mask=exists)
