"""Cutting a 2-D output into strips, for the kernels that walk down an image.

A program owns some columns, counted through the whole batch so that narrow images fill a tile, over a strip of
rows. Tall strips spread the cost of starting, and short ones make enough programs to fill the card. The height is a
run-time argument, so choosing it compiles nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.grid import Grid
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.ops.conv.gpu.layer import Layer
from dnnkit.ops.conv.problem import ConvProblem

_MOST_ROWS = 64


class Strips(NamedTuple):
    number: Any  # in the height of an image
    rows: Any  # in each


def strips_of(problem: ConvProblem, grid: Grid, rows: int) -> Strips:
    return Strips(grid.integer(ceil_div(problem.axes[0].output, rows)), grid.integer(rows))


def strip_count(problem: ConvProblem, columns: int, rows: int) -> int:
    height, width = problem.axes
    return ceil_div(height.output, rows) * ceil_div(problem.batch * width.output, columns)


def open_rows(problem: ConvProblem) -> int:
    """How many output rows one input row can reach."""
    return ceil_div(problem.axes[-2].window, problem.axes[-2].stride)


def loads_in_a_step(problem: ConvProblem) -> int:
    """Of x: the rows of one stride, under each column of the window."""
    return problem.axes[0].stride * problem.axes[1].window


def best_rows(problem: ConvProblem, seconds: Callable[[int], float]) -> int:
    return min(sorted({even_share(problem.axes[0].output, most) for most in range(1, _MOST_ROWS + 1)}), key=seconds)


@triton.jit
def place(strip: tl.tensor, layer: Layer, strips: Strips, COLUMNS: tl.constexpr) -> tl.tuple:
    """The image and the column of each of a strip's lanes, then its first row and the one past its last."""
    column = strip // strips.number * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    first = strip % strips.number * strips.rows
    end = tl.minimum(first + strips.rows, layer.axes[0].output)
    return column // layer.axes[1].output, column % layer.axes[1].output, first, end
