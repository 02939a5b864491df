"""Finding, loading and storing the pieces of a program's rows.

A piece is a pair: a tile of offsets for each array, and which lanes exist. Rows that do not start on a vector are
*skewed*: their body is moved as whole vectors, and the few elements at both ends make a piece of their own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import nest
from dnnkit.backends.gpu.blend import blend_of, store_blended, widened
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.rows import Rows, Tile
from dnnkit.ops.softmax.gpu import summary
from dnnkit.ops.softmax.gpu.summary import Method
from dnnkit.ops.softmax.problem import SoftmaxProblem


class Layer(NamedTuple):
    rows: Any
    columns: Any
    arrays: Any  # the inputs, then out
    blend: Any
    method: Any
    skewed: Any


def layer_of(problem: SoftmaxProblem, rows: Rows, method: Method, tile: Tile, grid: Grid) -> Layer:
    nests, matrices = rows.arguments(tile, grid)
    alike = all(spec.aligned and spec.strides == problem.out.strides for spec in rows.specs)
    runs = len(rows.along) == 1 and rows.along[0].strides[0] == 1 and rows.size >= 8 * rows.vector
    skewed = alike and runs and (matrices[0].vector < rows.vector or rows.size % rows.vector > 0)
    blend = blend_of(problem.epilogue, problem.out.dtype)
    return Layer(nests["rows"], nests["columns"], tuple(matrices), blend, method, skewed)


@triton.jit
def body(layer: Layer, row: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """That tile of the rows' columns."""
    column, live = nest.steps_of(layer.columns, tile), (row < layer.rows.count)[:, None]
    offsets: tl.tuple = ()
    if layer.skewed:
        _, aligned, length = _skew(layer, row)
        for _ in tl.static_range(len(layer.arrays)):
            offsets += (aligned + column,)
        mask = live & (column < length)
    else:
        for each in tl.static_range(len(layer.arrays)):
            offsets += (nest.offsets_of(layer.arrays[each], layer.rows, layer.columns, row, column),)
        mask = live & (column < layer.columns.count)
    return offsets, mask


@triton.jit
def ends(layer: Layer, row: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Of skewed rows."""
    first, aligned, length = _skew(layer, row)
    lane = tl.arange(0, 2 * layer.columns.VECTOR)
    at = first + lane + tl.where(first + lane < aligned, 0, length)
    offsets: tl.tuple = ()
    for _ in tl.static_range(len(layer.arrays)):
        offsets += (at,)
    return offsets, (row < layer.rows.count)[:, None] & (at < first + layer.columns.count) & wanted


@triton.jit
def load(layer: Layer, piece: tl.tuple, POLICY: tl.constexpr = None) -> tl.tuple:
    values: tl.tuple = ()
    for each in tl.static_range(len(layer.arrays) - 1):
        values += (widened(nest.load(layer.arrays[each], piece[0][each], piece[1], layer.method.outside, POLICY)),)
    return values


@triton.jit
def summaries(layer: Layer, values: tl.tuple) -> tl.tuple:
    return summary.of_terms(summary.term_of(values, layer.method), layer.method)


@triton.jit
def store(layer: Layer, piece: tl.tuple, values: tl.tuple, factors: tl.tuple, POLICY: tl.constexpr = None) -> None:
    OUT: tl.constexpr = len(layer.arrays) - 1
    result = summary.result(values, factors, layer.method)
    store_blended(layer.blend, layer.arrays[OUT], piece[0][OUT], result, piece[1], POLICY)


@triton.jit
def _skew(layer: Layer, row: tl.tensor) -> tl.tuple:
    """As columns: where each row starts, where its first whole vector does, and the length of its body."""
    VECTOR: tl.constexpr = layer.columns.VECTOR
    first = nest.offsets_along(layer.arrays[0].row_steps, layer.rows, row)[:, None]
    aligned = (first + (VECTOR - 1)) // VECTOR * VECTOR
    return first, aligned, (first + layer.columns.count - aligned) // VECTOR * VECTOR
