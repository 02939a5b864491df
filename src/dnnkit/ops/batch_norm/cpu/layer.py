"""What kernels are compiled for, and how their tasks divide the elements.

A task is a block of channels and a part of their elements: some rows, and a piece of the run in each. Blocks and parts
follow from the shape alone, so sums are added in one order at every thread count.
"""

from typing import NamedTuple, Self

from dnnkit.backends.cpu import targets
from dnnkit.backends.cpu.epilogue import EpilogueForm, epilogue_arguments
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.loops import Loop
from dnnkit.ops.batch_norm.problem import LIKE_X, BatchNormProblem

MOST_LOOPS = 4  # over channels, and over rows
WIDEST = 16  # lanes

_LONGEST_PIECE = 4096  # which bounds the terms of a float32 sum
_WIDEST_BLOCK = 2048  # channels; whole rows suit the prefetcher, but their coefficients must stay near
_TASK = 32768  # elements
_LEAST_ROWS = 128  # of a part across channels, beside which its partial sums cost little


class Operand(NamedTuple):
    slot: int
    dtype: DType
    dense: bool  # along the columns, or if it has a value a channel, along the channels


class Layer(NamedTuple):
    target: targets.Target
    arithmetic: DType
    operands: dict[str, Operand]  # by role
    across: bool
    row_loops: int
    mask_in_bytes: bool
    epilogue: EpilogueForm
    measures: bool
    recomputes: bool
    constant: bool

    @classmethod
    def of(cls, problem: BatchNormProblem) -> Self:
        walk, operands = problem.walk, {}
        for role, spec in problem.operands.items():
            loop = walk.columns if role in LIKE_X else walk.channels[0]
            dense = role == "mask" or loop.size == 1 or walk.stride(loop, role) == spec.dtype.size
            operands[role] = Operand(problem.slots.index(role), spec.dtype, dense)
        return cls(
            target=targets.current(problem.arithmetic),
            arithmetic=problem.arithmetic,
            operands=operands,
            across=walk.across,
            row_loops=1 if len(walk.rows) == 1 else MOST_LOOPS,
            mask_in_bytes=walk.mask_in_bytes,
            epilogue=EpilogueForm.of(problem.epilogue),
            measures=problem.measures,
            recomputes=problem.recomputes,
            constant=problem.constant,
        )

    @property
    def lanes(self) -> int:
        """At least a byte of the mask."""
        return max(self.target.lanes(self.arithmetic), 8)


class Tiling(NamedTuple):
    block: int  # channels
    rows: int
    piece: int
    blocks: int
    parts: int

    @classmethod
    def of(cls, problem: BatchNormProblem, *, whole_channels: bool) -> Self:
        """With `whole_channels`, a task will take all of its block's parts."""
        walk, channels = problem.walk, problem.walk.channels[0].size
        piece = min(round_up(even_share(walk.run.size, _LONGEST_PIECE), 64), walk.run.size)
        if walk.across:
            fitting = 2 * _TASK // max(problem.count, 1) // WIDEST * WIDEST if whole_channels else _WIDEST_BLOCK
            block = round_up(even_share(max(channels, 1), min(max(fitting, WIDEST), _WIDEST_BLOCK)), WIDEST)
            rows = even_share(max(walk.row_count, 1), max(_TASK // block, _LEAST_ROWS))
        else:
            rows = even_share(walk.row_count, max(min(2 * _LONGEST_PIECE // piece, 64), 1))
            block = even_share(
                max(channels, 1), min(_TASK // (problem.count if whole_channels else rows * piece), _WIDEST_BLOCK)
            )
        parts = ceil_div(walk.row_count, rows) * ceil_div(walk.run.size, piece)
        return cls(block, rows, piece, ceil_div(channels, block) * walk.outer_channels, parts)

    @property
    def pitch(self) -> int:
        """The values in a table that has one for each channel of a block."""
        return round_up(self.block, WIDEST)


def layer_arguments(problem: BatchNormProblem, tiling: Tiling) -> dict[str, float]:
    walk, single = problem.walk, Loop(1, (0,) * len(problem.operands))
    loops = {"run": walk.run}
    for name, some in (("channels", walk.channels), ("rows", walk.rows)):
        loops |= {f"{name}{n}": loop for n, loop in enumerate([*some, *[single] * MOST_LOOPS][:MOST_LOOPS])}
    arguments: dict[str, float] = {"rows": walk.row_count, "tiling.pitch": tiling.pitch}
    for name, loop in loops.items():
        arguments |= {name: loop.size, **{f"{name}.{role}": stride for role, stride in zip(walk.roles, loop.strides)}}
    arguments |= {f"tiling.{name}": value for name, value in tiling._asdict().items()}
    arguments |= dict(zip(("window.low", "window.high", "window.leak"), problem.epilogue.activation.window or ()))
    return arguments | epilogue_arguments(problem.epilogue)
