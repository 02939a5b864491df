"""Weights as tensor cores take them: an int8 matrix with a row for each filter, and the sums of its rows.

A row holds tap after tap, and under each the inputs of a bundle of neighbouring groups. Those of the filter's own
group have its weights and the others have zeros, so small groups fill a tile together. Packed weights are put in this
form once, and others on every call.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import views
from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, as_index, begin, grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.views import View
from dnnkit.backends.gpu.window import kernel_axes, split_tap
from dnnkit.core.dtypes import INT8, INT32
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.ops.conv.gpu.layer import Layer, W
from dnnkit.ops.quantized.gpu.codes import lowered
from dnnkit.ops.quantized.gpu.epilogue import X_ZERO_POINT, load_w_zero_point
from dnnkit.ops.quantized.gpu.layer import FILTER_SUMS, FILTERS
from dnnkit.ops.quantized.problem import QuantizedProblem


class KernelFilters(NamedTuple):
    start: Any
    sums: Any
    length: Any  # of a row
    group_inputs: Any
    group_outputs: Any
    bundle: Any
    asymmetric: Any  # whether some zero point is not 0 once lowered
    ptx: Any  # whether the kernel may use inline PTX


@dataclass(frozen=True, slots=True)
class FilterMatrix:
    """All that its contents depend on, but for the weights. It names the form that packed weights keep."""

    rows: int
    length: int
    bundle: int
    groups: int

    @property
    def nbytes(self) -> int:
        """With the sums, which follow the rows."""
        return self.rows * (self.length + INT32.size)


def filter_matrix(problem: QuantizedProblem, bundle: int, depth: int) -> FilterMatrix:
    """For a kernel that takes `depth` columns in a step. Zeros fill the last."""
    return FilterMatrix(problem.out_channels, round_up(bundle * problem.terms, depth), bundle, problem.groups)


def kernel_filters(problem: QuantizedProblem, card: Card, matrix: FilterMatrix, asymmetric: bool) -> KernelFilters:
    pointers = Pointer(FILTERS, INT8, True), Pointer(FILTER_SUMS, INT32, True)
    sizes = matrix.length, problem.group_inputs, problem.group_outputs, matrix.bundle
    return KernelFilters(*pointers, *sizes, asymmetric, card.runs_ptx)


def arranging_program(problem: QuantizedProblem, card: Card, matrix: FilterMatrix) -> Program:
    grid = grid_for(card, [problem.w.span[1], matrix.nbytes])
    filters_inner = 0 < problem.w.steps[0] < problem.w.steps[1]  # as in the right operand of a matrix product
    w = views.view_of(W, problem.w, grid)._replace(channels_inner=not filters_inner)
    rows, columns = (16, 128) if filters_inner else (2, 1024)
    arguments = {
        "grid": grid,
        "w": w,
        "axes": kernel_axes([Axis(window, window) for window in problem.w.shape[2:]], "zeros", grid),
        "filters": kernel_filters(problem, card, matrix, asymmetric=False),
        "OUTPUTS": matrix.rows,
        "TAPS": problem.taps,
        "ROWS": rows,
        "COLUMNS": min(columns, triton.next_power_of_2(matrix.length)),
    }
    return Program(kernel=_arrange_filters, arguments=arguments, count=ceil_div(matrix.rows, rows), warps=4)


@triton.jit
def _arrange_filters(
    grid: Grid,
    w: View,
    axes: tl.tuple,
    filters: KernelFilters,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = begin(grid) * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in range(0, filters.length, COLUMNS):
        column = as_index(first, grid) + tl.arange(0, COLUMNS)[None, :]
        is_own = _is_own(filters, row, column, TAPS) & (row < OUTPUTS)
        tap = split_tap(column // (filters.bundle * filters.group_inputs), axes)
        codes = views.load(w, views.offsets_at(w, row, tap, column % filters.group_inputs), is_own)
        weights = tl.where(is_own, lowered(codes, codes.dtype), 0)
        exists = (row < OUTPUTS) & (column < filters.length)
        tl.store(filters.start + row * filters.length + column, weights.to(tl.int8), mask=exists)
        total += weights
    tl.store(filters.sums + row, tl.sum(total, 1, keep_dims=True), mask=row < OUTPUTS)


@triton.jit
def _is_own(filters: KernelFilters, channel: tl.tensor, column: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """Whether that filter has a weight in that column."""
    same_group = column // filters.group_inputs % filters.bundle == channel // filters.group_outputs % filters.bundle
    return same_group & (column < TAPS * filters.bundle * filters.group_inputs)


@triton.jit
def dealt(column: tl.tensor) -> tl.tensor:
    """The filter to multiply in each column of a tile, which has a multiple of 32.

    Tensor cores give a thread 2 of every 8 columns. In this order its 8 are neighbours in memory, and move together.
    """
    return column // 32 * 32 + column // 2 % 4 * 8 + column // 8 % 4 * 2 + column % 2


@triton.jit
def collected(sums: tl.tensor) -> tl.tensor:
    """A tile of dealt filters, in the order of the channels. No value leaves its register."""
    return sums.reshape(sums.shape[0], sums.shape[1] // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(sums.shape)


@triton.jit
def load_weights(layer: Layer, filters: KernelFilters, channel: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Channels past the last repeat it, which needs no mask."""
    row = tl.minimum(channel, layer.epilogue.outputs - 1).to(tl.int64)
    return tl.load(filters.start + row * filters.length + column)


@triton.jit
def zero_point_weights(layer: Layer, filters: KernelFilters, channel: tl.tensor, column: tl.tensor) -> tl.tensor:
    """That part of the matrix, if each weight were its filter's zero point."""
    zero_point = lowered(load_w_zero_point(layer.epilogue, channel), layer.w.start.dtype.element_ty)
    return tl.where(_is_own(filters, channel, column, layer.taps), zero_point, 0).to(tl.int8)


@triton.jit
def load_corrections(layer: Layer, filters: KernelFilters, channel: tl.tensor) -> tl.tensor:
    """What the zero points add to each channel's products; see codes.py."""
    x_zero_point = lowered(tl.load(layer.epilogue.integers + X_ZERO_POINT), layer.x.start.dtype.element_ty)
    corrections = -x_zero_point * tl.load(filters.sums + channel, mask=channel < layer.epilogue.outputs, other=0)
    if filters.asymmetric:
        w_zero_point = lowered(load_w_zero_point(layer.epilogue, channel), layer.w.start.dtype.element_ty)
        corrections += layer.taps * filters.group_inputs * w_zero_point * (x_zero_point + 1)
    return corrections
