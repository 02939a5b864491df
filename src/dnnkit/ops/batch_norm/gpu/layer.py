"""The arguments that the kernels share, and how their programs divide the elements.

A tile's columns follow the innermost loop, and its rows are reduced. Across channels, a block is one tile's width of
them. Otherwise it is one channel, and its tiles cover the run as well as the rows.
"""

import math
from typing import Any, NamedTuple, Self

import triton

from dnnkit.backends.gpu.activation import KernelActivation, kernel_activation
from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer, Scalar
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, grid_for
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.ops.batch_norm.problem import PER_ELEMENT, BatchNormProblem, Numbers


class Operand(NamedTuple):
    start: Any
    steps: Any  # for each loop over the channels; then, if it is shaped like x, over the run and the rows
    present: Any


class Operands(NamedTuple):
    x: Operand
    residual: Operand
    y: Operand
    dy: Operand
    dx: Operand
    dresidual: Operand
    mask: Operand  # its steps are in bytes if `mask_in_bytes`, and otherwise in bits
    scale: Operand
    shift: Operand
    given_mean: Operand
    given_variance: Operand
    mean: Operand
    mean_low: Operand
    variance: Operand
    inv_std: Operand
    running_mean: Operand
    running_variance: Operand
    dscale: Operand
    dshift: Operand


class Layer(NamedTuple):
    arrays: Operands
    activation: KernelActivation
    channel_sizes: Any  # of each loop, from the inside out
    row_sizes: Any
    columns: Any
    rows: Any
    channels: Any
    blocks: Any
    tiles: Any  # of a block
    own_share: Any  # 1 over the elements of a channel
    across: Any
    mask_in_bytes: Any
    recomputes: Any
    constant: Any
    rereads: Any  # whether the pass that stores follows one that sums
    ROWS: Any
    COLUMNS: Any
    STAGES: Any  # of the pipeline in a loop that sums
    FOLD: Any  # the rows of a tile that one thread holds, at the least


class KernelNumbers(NamedTuple):
    eps: Any
    momentum: Any
    correction: Any
    share: Any  # 1 over the elements of a channel in every process, or 0 if there are none

    @classmethod
    def of(cls, numbers: Numbers) -> Self:
        values = (
            numbers.eps,
            numbers.momentum,
            numbers.correction,
            1 / numbers.population if numbers.population else 0.0,
        )
        return cls(*(Scalar("fp64", value) for value in values))


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    blocks: int
    tiles: int
    stages: int

    @classmethod
    def of(cls, problem: BatchNormProblem, warps: int, lanes: int, widest: int, stages: int = 1) -> Self:
        """`lanes` is the elements of a tile in each thread, and `widest` the most columns across channels."""
        walk, elements = problem.walk, 32 * warps * lanes
        size, tallest = max(walk.columns.size, 1), triton.next_power_of_2(max(walk.row_count, 1))
        most = min(max(widest if walk.across else 256, elements // tallest), elements)
        widths = [1 << power for power in range(most.bit_length() - 1, 2, -1)]
        # A narrow tile splits the memory's sectors, so 32 columns may overhang the array by any amount.
        fitting = (each for each in widths if round_up(size, each) <= 1.32 * size or each <= min(32, 2 * size - 1))
        columns = next(fitting, 8)
        rows, spread = elements // columns, ceil_div(walk.columns.size, columns)
        channels = spread if walk.across else walk.channels[0].size
        tiles = ceil_div(walk.row_count, rows) * (1 if walk.across else spread)
        return cls(rows, columns, warps, channels * walk.outer_channels, tiles, stages)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


def layer_arguments(problem: BatchNormProblem, tiling: Tiling, card: Card) -> dict[str, Any]:
    walk, specs = problem.walk, problem.operands
    spans = [(spec.span[1] - spec.span[0]) // spec.dtype.size for spec in specs.values()]
    bits = 0 if walk.mask_in_bytes else 8 * specs["mask"].size
    channels = walk.channels[0].size * walk.outer_channels
    grid = grid_for(card, [*spans, bits, problem.x.size, 4 * channels * max(tiling.tiles, 1)])
    epilogue, tile_bytes = problem.epilogue, tiling.rows * tiling.columns * problem.x.dtype.size
    layer = Layer(
        arrays=Operands(*(_operand(problem, role, grid) for role in Operands._fields)),
        activation=kernel_activation(epilogue.activation, epilogue.power_floor, problem.arithmetic),
        channel_sizes=tuple(grid.integer(loop.size) for loop in walk.channels),
        row_sizes=tuple(grid.integer(loop.size) for loop in walk.rows),
        columns=grid.integer(walk.columns.size, math.gcd(walk.columns.size, VECTOR_BYTES // problem.x.dtype.size)),
        rows=grid.integer(walk.row_count),
        channels=grid.integer(channels),
        blocks=grid.integer(tiling.blocks),
        tiles=grid.integer(tiling.tiles),
        own_share=Scalar("fp64", 1 / max(problem.count, 1)),
        across=walk.across,
        mask_in_bytes=walk.mask_in_bytes,
        recomputes=problem.recomputes,
        constant=problem.constant,
        rereads=problem.bytes_read_again > 0,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        STAGES=tiling.stages,
        FOLD=min(tiling.rows, max(tile_bytes // (32 * tiling.warps * VECTOR_BYTES), 1)),
    )
    return {"grid": grid, "layer": layer}


def _operand(problem: BatchNormProblem, role: str, grid: Grid) -> Operand:
    if role not in problem.operands:
        return Operand(0, 0, False)
    walk, spec = problem.walk, problem.operands[role]
    loops = [*walk.channels, *([] if walk.across else [walk.run]), *walk.rows] if role in PER_ELEMENT else walk.channels
    unit = 8 if role == "mask" and walk.mask_in_bytes else spec.dtype.size
    steps = [walk.stride(loop, role) // unit for loop in loops]
    column, multiple = 0 if walk.across else len(walk.channels), 1
    dense = column < len(loops) and (role == "mask" or steps[column] == 1 or walk.columns.size == 1)
    if dense and role != "mask" and spec.aligned:
        multiple = math.gcd(VECTOR_BYTES // spec.dtype.size, walk.columns.size, *steps[:column], *steps[column + 1 :])
    arguments = tuple(1 if dense and n == column else grid.integer(step, multiple) for n, step in enumerate(steps))
    return Operand(Pointer(problem.slots.index(role), spec.dtype, spec.aligned), arguments, True)
