"""Both conversions on a GPU, in one pass whose speed is that of memory.

A program converts a tile whose columns are neighbours in `out`. If they are not neighbours in `x`, its rows are, so
both the loads and the stores use whole cache lines.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, launch
from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer
from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.backends.gpu.codes import to_codes
from dnnkit.backends.gpu.grid import Grid, begin, grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.table import Table
from dnnkit.core.dtypes import INT32
from dnnkit.core.integers import ceil_div
from dnnkit.core.loops import Loop
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, OpenKernel, Run
from dnnkit.ops.gpu_candidates import why_not as why_not
from dnnkit.ops.quantize.problem import OUT, PARAMETERS, QuantizeProblem, Scaling, X

_TILE = 2048  # elements: 16 for each thread, which is one vector of bytes
_SCALES, _ZERO_POINTS = 2, 3  # their slots, after those of the arrays
_ONCE = Loop(1, (0, 0, 0))


class KernelLoop(NamedTuple):
    """Steps are in elements."""

    size: Any
    x_step: Any
    out_step: Any
    is_axis: Any


def candidates(problem: QuantizeProblem, settings: Settings) -> list[Candidate]:
    card = card_of(problem.out.device)

    def build() -> OpenKernel:
        queue = launch.prepare(program(problem, card), card, call=problem.command_line(), debug=settings.debug)

        def bind(scaling: Scaling) -> Run:
            table = Table(np.concatenate([scaling.scales.view(np.int32), scaling.zero_points]), card)

            def run(arrays: Sequence[Any], addresses: list[int]) -> None:
                scales = table.address()
                queue([*addresses, scales, scales + scaling.scales.nbytes])

            return run

        return OpenKernel(bind, 0)

    return [Candidate("tiles", cost.pass_seconds(card, problem.bytes_moved), 0, build)]


def program(problem: QuantizeProblem, card: Card) -> Program:
    x, out = problem.x, problem.out
    *others, columns = problem.loops or [_ONCE]
    rows, *outer = sorted(others, key=lambda loop: loop.strides[X]) or [_ONCE]
    outer = outer or [_ONCE]  # so that a batch of one needs no kernel of its own
    width = _tile_width(rows, columns) if others else _TILE
    count = ceil_div(columns.size, width) * ceil_div(rows.size, _TILE // width) * math.prod(o.size for o in outer)
    grid = grid_for(card, [x.span[1], out.span[1], count * _TILE])

    def described(loop: Loop, size_multiple: int = 1) -> KernelLoop:
        steps = loop.strides[X] // x.dtype.size, loop.strides[OUT] // out.dtype.size
        x_step, out_step = (1 if step == 1 else grid.integer(step, _multiple(step)) for step in steps)
        return KernelLoop(grid.integer(loop.size, size_multiple), x_step, out_step, bool(loop.strides[PARAMETERS]))

    arguments = {
        "grid": grid,
        "x": Pointer(X, x.dtype, x.aligned),
        "out": Pointer(OUT, out.dtype, out.aligned),
        "scales": Pointer(_SCALES, problem.arithmetic, False),
        "zero_points": Pointer(_ZERO_POINTS, INT32, False),
        "columns": described(columns, _multiple(columns.size) if others else 1),
        "rows": described(rows),
        "outer": tuple(map(described, outer)),
        "ROWS": _TILE // width,
        "COLUMNS": width,
    }
    return Program(kernel=_convert, arguments=arguments, count=count, warps=4)


def _tile_width(rows: Loop, columns: Loop) -> int:
    least_rows = 32 if 0 < rows.strides[X] < columns.strides[X] else 8
    return min(triton.next_power_of_2(columns.size), _TILE // min(triton.next_power_of_2(rows.size), least_rows))


def _multiple(value: int) -> int:
    """A divisor to promise the compiler. There are few to choose from, since each is another kernel."""
    return next(divisor for divisor in (VECTOR_BYTES, 4, 1) if value % divisor == 0)


@triton.jit
def _convert(
    grid: Grid,
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    columns: KernelLoop,
    rows: KernelLoop,
    outer: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rest = begin(grid)
    column_blocks, row_blocks = tl.cdiv(columns.size, COLUMNS), tl.cdiv(rows.size, ROWS)
    first_column = rest % column_blocks * COLUMNS
    rest //= column_blocks
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    row = rest % row_blocks * ROWS + tl.arange(0, ROWS)[:, None]
    rest //= row_blocks

    channel = 0
    for depth in tl.static_range(len(outer)):
        index = rest % outer[depth].size
        rest //= outer[depth].size
        x += index * outer[depth].x_step
        out += index * outer[depth].out_step
        if outer[depth].is_axis:
            channel = index
    if columns.is_axis:
        channel = tl.minimum(column, columns.size - 1)
    elif rows.is_axis:
        channel = tl.minimum(row, rows.size - 1)
    scale, zero_point = tl.load(scales + channel), tl.load(zero_points + channel)

    source = x + row * rows.x_step + column * columns.x_step
    target = out + row * rows.out_step + column * columns.out_step
    live = (row < rows.size) & (rest == 0)
    if first_column + COLUMNS <= columns.size:  # With no mask on the columns, any length moves as vectors.
        _convert_tile(source, target, scale, zero_point, live)
    else:
        _convert_tile(source, target, scale, zero_point, live & (column < columns.size))


@triton.jit
def _convert_tile(
    source: tl.tensor, target: tl.tensor, scale: tl.tensor, zero_point: tl.tensor, mask: tl.tensor
) -> None:
    values = tl.load(source, mask=mask)
    if values.dtype.is_int():
        result = (values.to(tl.int64 if values.dtype == tl.int32 else tl.int32) - zero_point).to(tl.float32) * scale
    elif values.dtype == tl.float64:
        result = to_codes(values / scale, zero_point, target.dtype.element_ty, False)
    else:  # Triton's `/` on float32 is approximate.
        scaled = tl.div_rn(*tl.broadcast(values.to(tl.float32), scale))
        result = to_codes(scaled, zero_point, target.dtype.element_ty, False)
    tl.store(target, result, mask=mask)
