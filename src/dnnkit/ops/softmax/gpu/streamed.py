"""Rows of any length, in two passes: one for their summaries, and one for their results.

Memory bounds the speed, so what counts is how much of the second pass the cache serves. That pass runs backwards, from
what was read last. Where rows are too few to fill the card they are split into parts, and each pass is a launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import nest
from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.rows import Rows, Tile
from dnnkit.core.integers import ceil_div
from dnnkit.ops.softmax.gpu import pieces, summary
from dnnkit.ops.softmax.gpu.pieces import Layer
from dnnkit.ops.softmax.gpu.summary import Method
from dnnkit.ops.softmax.problem import SoftmaxProblem

DEPTH = 4  # of loads in flight


class Parts(NamedTuple):
    summaries: Any  # as [program, 2, row]; None if a row is one part
    count: Any  # in a row
    steps: Any  # in a part
    programs: Any
    DEPTH: Any  # the tiles in a step, whose loads are in flight together
    AT_ONCE: Any  # the summaries of a row that are read together
    FIRST: Any
    SECOND: Any


def workspace_bytes(rows: Rows, tile: Tile, parts: int) -> int:
    return 2 * rows.programs(tile) * parts * tile.rows * rows.specs[0].dtype.accumulator.size


def programs(problem: SoftmaxProblem, rows: Rows, method: Method, grid: Grid, tile: Tile, parts: int) -> list[Program]:
    layer, count = pieces.layer_of(problem, rows, method, tile, grid), rows.programs(tile) * parts
    summaries = Pointer(len(problem.arrays), problem.out.dtype.accumulator, True) if parts > 1 else None
    numbers = map(grid.integer, (parts, ceil_div(rows.size, parts * DEPTH * tile.columns), count))
    at_once = max(min(tile.columns, 4 * tile.warps * rows.card.warp_size // tile.rows, 256), 1)
    shared = summaries, *numbers, DEPTH, at_once
    passes = [(True, False), (False, True)] if parts > 1 else [(True, True)]
    return [
        Program(
            kernel=_streamed,
            arguments={"grid": grid, "layer": layer, "parts": Parts._make((*shared, *each))},
            count=count,
            warps=tile.warps,
        )
        for each in passes
    ]


@triton.jit
def _streamed(grid: Grid, layer: Layer, parts: Parts) -> None:
    program = begin(grid)
    if program < parts.programs:
        program = program if parts.FIRST else parts.programs - 1 - program
        row, part = nest.steps_of(layer.rows, program // parts.count), program % parts.count
        found = _first_pass(layer, parts, row, part) if parts.FIRST else _of_parts(layer, parts, program - part)
        if parts.SECOND:
            _second_pass(layer, parts, row, part, summary.factors_of(found, layer.method))
        else:
            tl.store(_summaries_of(layer, parts, program), found[0])
            tl.store(_summaries_of(layer, parts, program) + layer.rows.TILE, found[1])


@triton.jit
def _first_pass(layer: Layer, parts: Parts, row: tl.tensor, part: tl.tensor) -> tl.tuple:
    """Each lane keeps a summary of its own, so the loop has no exchange between threads."""
    lanes = summary.of_nothing(tl.zeros((layer.rows.TILE, layer.columns.TILE), layer.blend.alpha.dtype))
    for step in range(part * parts.steps, (part + 1) * parts.steps):
        summaries: tl.tuple = (lanes,)
        for each in tl.static_range(parts.DEPTH):
            values = pieces.load(layer, pieces.body(layer, row, step * parts.DEPTH + each))
            summaries += (pieces.summaries(layer, values),)
        lanes = summary.joined(summaries, layer.method)
    whole: tl.tuple = (lanes,)
    if layer.skewed:
        whole += (pieces.summaries(layer, pieces.load(layer, pieces.ends(layer, row, part == 0))),)
    return summary.joined(whole, layer.method, 1)


@triton.jit
def _second_pass(layer: Layer, parts: Parts, row: tl.tensor, part: tl.tensor, factors: tl.tuple) -> None:
    for done in range(parts.steps):
        step = (part + 1) * parts.steps - 1 - done
        loaded: tl.tuple = ()
        for each in tl.static_range(parts.DEPTH):
            piece = pieces.body(layer, row, step * parts.DEPTH + each)
            loaded += ((piece, pieces.load(layer, piece, "evict_first")),)
        for each in tl.static_range(parts.DEPTH):
            pieces.store(layer, loaded[each][0], loaded[each][1], factors, "evict_first")
    if layer.skewed:
        tl.debug_barrier()  # Several warps may read the same ends, which a call in place overwrites.
        ends = pieces.ends(layer, row, part == 0)
        pieces.store(layer, ends, pieces.load(layer, ends), factors)


@triton.jit
def _of_parts(layer: Layer, parts: Parts, first_program: tl.tensor) -> tl.tuple:
    lanes = summary.of_nothing(tl.zeros((layer.rows.TILE, parts.AT_ONCE), layer.blend.alpha.dtype))
    for done in range(0, parts.count, parts.AT_ONCE):
        part = done + tl.arange(0, parts.AT_ONCE)[None, :]
        at = _summaries_of(layer, parts, first_program + part)
        highest = tl.load(at, mask=part < parts.count, other=float("-inf"))
        total = tl.load(at + layer.rows.TILE, mask=part < parts.count, other=0.0)
        lanes = summary.joined((lanes, (highest, total)), layer.method)
    return summary.joined((lanes,), layer.method, 1)


@triton.jit
def _summaries_of(layer: Layer, parts: Parts, program: tl.tensor) -> tl.tensor:
    return parts.summaries + program * (2 * layer.rows.TILE) + tl.arange(0, layer.rows.TILE)[:, None]
