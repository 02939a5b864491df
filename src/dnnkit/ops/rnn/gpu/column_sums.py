"""The gradients of the biases and the peepholes: sums down the columns of a matrix, in a fixed order.

A program takes one sector's width of every row, with many rows in flight. The wait for memory is the bound.
"""

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.grid import Grid, begin
from dnnkit.backends.gpu.steps import Array, Step
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.rnn.gpu.slots import FORWARD_ROWS, Call, Slots

_SECTOR_BYTES = 32
_ROWS = tl.constexpr(512)


def summing(call: Call, matrix: Array, targets: list[Array]) -> Variant:
    """Each target is contiguous, and gets the same sums."""
    columns, width = matrix.spec.shape[1], _SECTOR_BYTES // matrix.spec.dtype.size

    def steps() -> list[Step]:
        slots = Slots(call)
        arguments = {
            "matrix": slots.pointer(matrix),
            "row_step": slots.steps(matrix)[0],
            "rows": slots.given(FORWARD_ROWS),
            "columns": slots.extent(columns),
            "targets": tuple(map(slots.pointer, targets)),
            "COLUMNS": width,
        }
        return slots.launch(_sum_columns, arguments, count=ceil_div(columns, width), warps=8)

    return Variant("column sums", cost.pass_seconds(call.card, 2 * matrix.spec.nbytes), steps)


@triton.jit
def _sum_columns(
    grid: Grid,
    matrix: tl.tensor,
    row_step: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    targets: tl.tuple,
    COLUMNS: tl.constexpr,
) -> None:
    column = begin(grid) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((_ROWS, COLUMNS), tl.float64 if matrix.dtype.element_ty == tl.float64 else tl.float32)
    for first in range(0, rows, _ROWS):
        row = first + tl.arange(0, _ROWS)[:, None]
        mask = (row < rows) & (column[None, :] < columns)
        sums += tl.load(matrix + row * row_step + column[None, :], mask=mask, other=0.0).to(sums.dtype)
    total = tl.sum(sums, 0).to(matrix.dtype.element_ty)
    for index in tl.static_range(len(targets)):
        tl.store(targets[index] + column, total, mask=column < columns)
