"""A sliding window, as a kernel is specialised on it."""

from typing import NamedTuple

from dnnkit.backends.cpu.values import Index


class Window(NamedTuple):
    """The part of an axis that does not depend on the image."""

    taps: int
    stride: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def span(self, outputs: Index) -> Index:
        """The cells from the first that so many outputs read to the last."""
        return (outputs - 1) * self.stride + self.extent
