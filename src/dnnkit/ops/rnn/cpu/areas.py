"""Places in a call's workspace or reserve. What they hold has the type of the sums, unless it says otherwise."""

from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.memory import odd_lines
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import round_up
from dnnkit.ops.matmul.cpu.blocking import WIDEST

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


class Room:
    """Hands out areas, one after another."""

    def __init__(self, slot: int = WORKSPACE) -> None:
        self._slot, self.nbytes = slot, 0

    def take(self, rows: int, pitch: int, *, whole: bool = True) -> Area:
        area = Area(self._slot, self.nbytes, pitch, whole)
        self.nbytes += round_up(rows * pitch, CACHE_LINE)
        return area
