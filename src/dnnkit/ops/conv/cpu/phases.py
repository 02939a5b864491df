"""The data gradient along a strided axis, where only some taps reach each cell.

Cells that lie a stride apart share their taps: they are one phase. Every phase is a convolution of stride 1 over dy,
and one coarse window holds the taps of them all. So a box of dy is read once, and no zero is multiplied.
"""

import math
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import Index, Value


class PhaseTaps(NamedTuple):
    """Those of one phase, in the flipped window."""

    length: Index
    first: Index
    first_coarse: Index  # the tap of the coarse window that it falls on


class Phases(NamedTuple):
    """Tap t reaches phase r if `stride` divides r - shift + t * dilation. The quotient is its coarse tap."""

    taps: int
    stride: int = 1
    dilation: int = 1
    shift: int = 0

    @property
    def coarse_taps(self) -> int:
        return (self.stride - 1 - self.shift + (self.taps - 1) * self.dilation) // self.stride + 1

    @property
    def step(self) -> int:
        """From one tap of a phase to its next."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def coarse_step(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    def coarse_tap(self, phase: int, tap: int) -> int | None:
        coarse, rest = divmod(phase - self.shift + tap * self.dilation, self.stride)
        return None if rest else coarse

    def taps_of(self, b: Builder, phase: Value) -> PhaseTaps:
        if self.stride == 1:
            return PhaseTaps(self.taps, 0, 0)
        common, wanted = self.stride // self.step, (self.stride + self.shift) - phase
        first = wanted // common * pow(self.coarse_step, -1, self.step) % self.step
        count = b.select((wanted % common).equals(0), (self.taps + self.step - 1 - first) // self.step, 0)
        return PhaseTaps(count, first, (phase + first * self.dilation - self.shift) // self.stride)

    def cells_of(self, phase: Index, cells: Index) -> Index:
        """How many of the first `cells` belong to that phase."""
        return (cells - phase + (self.stride - 1)) // self.stride
