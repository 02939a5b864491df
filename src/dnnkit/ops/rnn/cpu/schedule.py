"""Which sequences are live at each step, so that no work is spent on padding.

The sequences are ranked by length, the longest first, so those live at a step are the first few. Between the caller's
arrays and ours they become *rows*: the live sequences of step 0, then those of step 1, and so on.
"""

from typing import NamedTuple

import numpy as np

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I64, Value
from dnnkit.core.arrays import numpy_address


class Stretch(NamedTuple):
    """Consecutive steps, and their rows."""

    first_step: int
    steps: int
    first_row: int
    rows: int


class Schedule:
    """`order` and `lengths` are the addresses of each rank's sequence and length."""

    def __init__(self, steps: int, lengths: np.ndarray) -> None:
        self._order = np.argsort(-lengths, kind="stable").astype(np.int64)
        self._lengths = lengths[self._order]
        self.order, self.lengths = numpy_address(self._order), numpy_address(self._lengths)
        self.whole = Stretch(0, steps, 0, int(lengths.sum()))
        self._stretches: dict[int, list[Stretch]] = {}

    @classmethod
    def full(cls, steps: int, batch: int) -> "Schedule":
        return cls(steps, np.full(batch, steps, np.int64))

    def stretches(self, steps: int) -> list[Stretch]:
        """Of so many steps each, but for the last."""
        if 0 < self.whole.steps <= steps:
            return [self.whole]
        if steps not in self._stretches:
            self._stretches[steps] = self._cut(steps)
        return self._stretches[steps]

    def _cut(self, steps: int) -> list[Stretch]:
        starts = [*range(0, self.whole.steps, steps), self.whole.steps]
        rows = [int(np.minimum(self._lengths, step).sum()) for step in starts]
        return [
            Stretch(starts[n], starts[n + 1] - starts[n], rows[n], rows[n + 1] - rows[n]) for n in range(len(rows) - 1)
        ]


class StepRows(NamedTuple):
    first: Value  # counted from the first row of the stretch
    live: Value


def step_rows(b: KernelBuilder, lengths: Value, first_step: Value, step: Value) -> StepRows:
    first, live = b.variable(0), b.variable(0)
    with b.loop(b.argument("batch")) as rank:
        length = b.load(I64, lengths + 8 * rank)
        first.set(first.get() + (b.clamp(length, first_step, step) - first_step))
        live.set(live.get() + b.convert(length > step, I64))
    return StepRows(first.get(), live.get())
