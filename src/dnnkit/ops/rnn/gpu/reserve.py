"""What a layer keeps for each step of each sequence, and where training leaves that for the backward pass.

These are *tables* of dimensions row, direction, plane, unit. `timeline.py` says which row a step of a sequence has.
"""

from typing import NamedTuple

from dnnkit.backends.gpu.steps import Array
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import round_up
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.variant import ALIGNMENT
from dnnkit.ops.rnn.problem import RnnProblem


class Memory:
    """Lays dense arrays one after another in a slot."""

    def __init__(self, problem: RnnProblem, slot: int) -> None:
        self._problem, self._slot, self.size = problem, slot, 0

    def array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        spec = ArraySpec.dense(shape, tuple(range(len(shape))), dtype, self._problem.x.spec.device)
        start, self.size = self.size, round_up(self.size + spec.nbytes, ALIGNMENT)
        return Array(spec, self._slot, start)

    def table(self, steps: int, planes: int, dtype: DType) -> Array:
        problem = self._problem
        return self.array((steps * problem.batch, problem.directions, planes, problem.hidden), dtype)

    def sequence(self, steps: int, dtype: DType) -> Array:
        """Like y."""
        return self.array((steps, *self._problem.y.spec.shape[1:]), dtype)


class Tables(NamedTuple):
    # In the accumulator's type. It starts with the input's share of each gate. Training replaces that with an LSTM's
    # i, f, g, o and old c; a GRU's r, z, n, recurrent share of n and old h; or a plain cell's new h.
    gates: Array
    factors: Array  # what w_hh multiplies: the old h, and for a GRU that resets first also r * h


def tables(problem: RnnProblem, memory: Memory, steps: int) -> Tables:
    planes = 5 if problem.training and problem.gates > 1 else problem.gates
    gates = memory.table(steps, planes, problem.dtype.accumulator)
    return Tables(gates, memory.table(steps, 1 if problem.linear_before_reset else 2, problem.dtype))


class Reserve(NamedTuple):
    layers: list[Tables]
    outputs: list[Array]  # of each layer but the last, before dropout
    size: int


def reserve_of(problem: RnnProblem, slot: int) -> Reserve:
    memory = Memory(problem, slot)
    layers = [tables(problem, memory, problem.steps) for _ in range(problem.layers)]
    outputs = [memory.sequence(problem.steps, problem.dtype) for _ in layers[1:]]
    return Reserve(layers, outputs, memory.size)


def reserve_bytes(problem: RnnProblem) -> int:
    return reserve_of(problem, 0).size
