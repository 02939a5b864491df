"""What the CPU's forward kernels keep for the backward ones. Its layout is the same at every instruction set."""

from typing import NamedTuple

from dnnkit.core.integers import round_up
from dnnkit.ops.matmul.cpu.blocking import WIDEST
from dnnkit.ops.rnn.cpu.areas import NOWHERE, Area, Room, in_place, row_pitch
from dnnkit.ops.rnn.problem import RnnProblem

# The values that a step keeps for each hidden unit. "reset_first" is the GRU that is not linear_before_reset.
KEPT = {"relu": 1, "tanh": 1, "lstm": 5, "peephole_lstm": 5, "gru": 4, "reset_first": 3}


class PassReserve(NamedTuple):
    previous: Area  # the h that each row started from
    reset: Area  # r * h, where that is what meets the weights
    gates: Area  # within a step: for each 16 hidden units, for each live sequence, 16 of each kept value


class Reserve(NamedTuple):
    inputs: list[Area]  # of each layer, after any dropout
    passes: list[PassReserve]
    nbytes: int


def cell_of(problem: RnnProblem, number: int) -> str:
    """The kind of step that a pass takes."""
    if problem.passes[number].peepholes:
        return "peephole_lstm"
    return problem.cell if problem.linear_before_reset else "reset_first"


def layout(problem: RnnProblem, slot: int) -> Reserve:
    room, rows, sums = Room(slot), problem.steps * problem.batch, problem.dtype.accumulator
    inputs = [in_place(problem, problem.x) or room.take(rows, row_pitch(problem.inputs(0), sums))]
    inputs += [room.take(rows, row_pitch(problem.inputs(layer), sums)) for layer in range(1, problem.layers)]
    pitch, kept = row_pitch(problem.hidden, sums), KEPT[cell_of(problem, 0)] * round_up(problem.hidden, WIDEST)
    passes = [
        PassReserve(
            previous=room.take(rows, pitch),
            reset=NOWHERE if problem.linear_before_reset else room.take(rows, pitch),
            gates=room.take(rows, kept * sums.size),
        )
        for _ in problem.passes
    ]
    return Reserve(inputs, passes, room.nbytes)


def reserve_bytes(problem: RnnProblem) -> int:
    return layout(problem, 0).nbytes
