"""One layer's loop over time, forward or backward. layer.py has the kernels' side.

Every step is a product with w_hh and then a cell. The product's other factor is a row of the table `factors`, which the
step before has written: the old h, or going backward the gradients of the gates' sums. A GRU that resets first has two
products in a step, which are its *phases*.
"""

from dataclasses import dataclass, replace
from typing import Any

from dnnkit.backends.gpu.steps import Array
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.rnn.gpu.slots import Call, array_of


@dataclass(frozen=True, kw_only=True)
class Sweep:
    call: Call
    layer: int
    directions: range
    backward: bool
    gates: Array
    factors: Array
    carried: Array  # a table of one step: h and c, or their gradients, in the accumulator's type
    sequence: Array  # y, or dy
    restarts: bool = False  # whether that holds only the block's steps
    initial: tuple[Array | None, Array | None]  # h0 and c0, or dh and dc, of this layer
    final: tuple[Array | None, Array | None]

    @property
    def phases(self) -> range:
        return range(1 if self.call.problem.linear_before_reset else 2)

    @property
    def steps(self) -> int:
        """Going backward, one more gives the gradients of the initial states."""
        return self.call.block + self.backward

    def gates_in(self, phase: int) -> range:
        """Those whose rows of w_hh are in the product."""
        return range(self.call.problem.gates) if len(self.phases) == 1 else (range(2), range(2, 3))[phase]

    def shape(self, phase: int = 0) -> tuple[int, int]:
        """How many sums the product has for each unit, and their terms."""
        gates, hidden = len(self.gates_in(phase)), self.call.problem.hidden
        return (1, gates * hidden) if self.backward else (gates, hidden)

    def weights(self, name: str) -> list[Any]:
        """An Array or None for each direction."""
        passes = self.call.problem.passes[self.layer * self.call.problem.directions :]
        return [array_of(getattr(passes[direction], name)) for direction in self.directions]

    def launched_together(self, most: int = 2) -> list["Sweep"]:
        """Both directions share a kernel if their weights are laid out alike."""

        def layouts(name: str) -> set[ArraySpec | None]:
            return {each and replace(each.spec, packed=False) for each in self.weights(name)}

        if most > 1 and all(len(layouts(name)) == 1 for name in ("w_hh", "b_ih", "b_hh", "peepholes")):
            return [self]
        return [replace(self, directions=range(direction, direction + 1)) for direction in self.directions]
