"""Places in a call's memory. What they hold has the type of the sums, unless it says otherwise."""

from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import round_up
from dnnkit.ops.matmul.cpu.blocking import WIDEST
from dnnkit.ops.rnn.problem import Operand, RnnProblem

WORKSPACE = -1  # its address follows those of the call's arrays


class Area(NamedTuple):
    slot: int
    offset: int
    pitch: int  # from one row to the next, in bytes
    whole: bool = True  # whether it has a row for every step, and not only for those of one stretch

    def at(self, addresses: Sequence[int], row: int = 0) -> int:
        return addresses[self.slot] + self.offset + row * self.pitch * self.whole

    def moved(self, nbytes: int) -> "Area":
        return self._replace(offset=self.offset + nbytes)


NOWHERE = Area(WORKSPACE, 0, 0)


def row_pitch(width: int, dtype: DType) -> int:
    """A whole vector may be read or written at any column."""
    return odd_lines((width + WIDEST) * dtype.size)


def in_place(problem: RnnProblem, sequence: Operand) -> Area | None:
    """The caller's own array, if it has the form of our rows. It has no padding, so those must be whole vectors."""
    spec, size = sequence.spec, problem.dtype.accumulator.size
    (steps, batch, width), (along_steps, along_batch, along_width) = spec.shape, spec.strides
    pitch = along_batch if batch > 1 else along_steps
    is_even = pitch >= width * size and (steps == 1 or along_steps == batch * pitch)
    has_vectors = spec.dtype.size == along_width == size and width % WIDEST == problem.hidden % WIDEST == 0
    return Area(sequence.slot, 0, pitch) if is_even and has_vectors and not problem.ragged else None


class Room:
    """Hands out areas, one after another."""

    def __init__(self, slot: int = WORKSPACE) -> None:
        self._slot, self.nbytes = slot, 0

    def take(self, rows: int, pitch: int, *, whole: bool = True) -> Area:
        area = Area(self._slot, self.nbytes, pitch, whole)
        self.nbytes += round_up(rows * pitch, CACHE_LINE)
        return area
