"""Rows that fit in a program's registers are read once and written once, so memory bounds the speed."""

import triton
import triton.language as tl

from dnnkit.backends.gpu import nest, short_rows
from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.blend import Blend, blend_of, widened
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.rows import Rows, Tile
from dnnkit.backends.gpu.short_rows import Packing
from dnnkit.core.integers import ceil_div
from dnnkit.ops.softmax.gpu import pieces, summary
from dnnkit.ops.softmax.gpu.pieces import Layer
from dnnkit.ops.softmax.gpu.summary import Method
from dnnkit.ops.softmax.problem import SoftmaxProblem


def programs(problem: SoftmaxProblem, rows: Rows, method: Method, grid: Grid, tile: Tile) -> list[Program]:
    arguments = {"grid": grid, "layer": pieces.layer_of(problem, rows, method, tile, grid)}
    return [Program(kernel=_resident, arguments=arguments, count=rows.programs(tile), warps=tile.warps)]


def packed_programs(problem: SoftmaxProblem, rows: Rows, method: Method, grid: Grid) -> list[Program]:
    """For the rows that short_rows.py takes."""
    packing, warps = short_rows.packing_of(rows, grid)
    *inputs, out = (Pointer(slot, spec.dtype, True) for slot, spec in enumerate(problem.arrays))
    arguments = {
        "grid": grid,
        "packing": packing,
        "inputs": tuple(inputs),
        "out": out,
        "blend": blend_of(problem.epilogue, out.dtype),
        "method": method,
    }
    return [Program(kernel=_packed, arguments=arguments, count=ceil_div(rows.count, packing.ROWS), warps=warps)]


@triton.jit
def _resident(grid: Grid, layer: Layer) -> None:
    row = nest.steps_of(layer.rows, begin(grid))
    if layer.skewed:  # First, because Triton lays out all that follows like the last load.
        ends = pieces.ends(layer, row, True)
        end_values = pieces.load(layer, ends)
    body = pieces.body(layer, row, 0)
    values = pieces.load(layer, body)
    summaries: tl.tuple = (pieces.summaries(layer, values),)
    if layer.skewed:
        summaries += (pieces.summaries(layer, end_values),)
    factors = summary.factors_of(summary.joined(summaries, layer.method, 1), layer.method)
    pieces.store(layer, body, values, factors)
    if layer.skewed:
        tl.debug_barrier()  # Several warps may read the same ends, which a call in place overwrites.
        pieces.store(layer, ends, end_values, factors)


@triton.jit
def _packed(grid: Grid, packing: Packing, inputs: tl.tuple, out: tl.tensor, blend: Blend, method: Method) -> None:
    program = begin(grid)
    values: tl.tuple = ()
    for each in tl.static_range(len(inputs)):
        values += (widened(short_rows.load(inputs[each], packing, program)),)
    terms = short_rows.as_columns(summary.term_of(values, method), packing, method.outside)
    shift, factor = summary.factors_of(summary.joined((summary.of_terms(terms, method),), method, 0), method)
    result = summary.result(values, (short_rows.spread(shift, packing), short_rows.spread(factor, packing)), method)
    if blend.scales:
        result *= blend.alpha
    if blend.reads:
        result += blend.beta * widened(short_rows.load(out, packing, program))
    short_rows.store(out, packing, program, result)
