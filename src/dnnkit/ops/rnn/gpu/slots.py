"""Describing a launch: the arrays that it takes, and the numbers that change from one launch to the next."""

import math
from typing import Any, NamedTuple

from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Given, Pointer, Scalar
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.steps import Array, Step
from dnnkit.core.settings import Settings
from dnnkit.ops.rnn.problem import Operand, RnnProblem

# These follow a launch's addresses.
(
    ORDER,  # the address of the timeline's numbers
    SEED,
    LEAST_KEPT,
    SCALE,
    LONGEST,  # the steps of the longest sequence
    FIRST,  # the block's first step
    END,
    FORWARD_ROWS,  # that the block has in that direction
    REVERSE_ROWS,
    STEP,
) = range(-10, 0)


class Call(NamedTuple):
    """What all launches of a call share."""

    problem: RnnProblem
    card: Card
    settings: Settings
    grid: Grid
    block: int  # the most steps that are done together


def array_of(operand: Operand | None) -> Any:
    return operand and Array(operand.spec, operand.slot)


class Slots:
    """Collects the arrays of one launch."""

    def __init__(self, call: Call) -> None:
        self._call, self._arrays = call, list[Array | None]()

    def pointer(self, array: Array) -> Pointer:
        self._arrays.append(array)
        return Pointer(len(self._arrays) - 1, array.spec.dtype, array.spec.aligned)

    def given(self, place: int) -> Given:
        return Given(place, wide=self._call.grid.wide)

    def integer(self, value: int) -> Scalar:
        return self._call.grid.integer(value)

    def extent(self, value: int) -> Scalar:
        """A size or a stride, with what it says about whole vectors."""
        return self._call.grid.integer(value, math.gcd(value, VECTOR_BYTES // self._call.problem.dtype.size))

    def steps(self, array: Array) -> list[Any]:
        """The last is compiled in if it is 1."""
        *outer, inner = array.spec.steps
        return [*map(self.extent, outer), 1 if array.spec.is_unit_stride(-1) else self.integer(inner)]

    def launch(self, kernel: Any, arguments: dict[str, Any], **options: Any) -> list[Step]:
        program = Program(kernel=kernel, arguments={"grid": self._call.grid} | arguments, **options)
        return [Step(program, tuple(self._arrays))] if program.count else []
