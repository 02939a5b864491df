"""The transform of 3x3 and 1x3 windows, in the form that `packing.py` takes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import Value
from dnnkit.backends.cpu.window import Window
from dnnkit.ops.conv.cpu.combinations import combine
from dnnkit.ops.conv.cpu.winograd_scheme import Scheme


class Tile(NamedTuple):
    points: int

    @classmethod
    def of(cls, side: int, window: Sequence[int]) -> Self:
        return cls((side + 2) ** (2 if window[1] > 1 else 1))


def weights(b: Builder, side: int, window: Sequence[Sequence[Value]]) -> Iterator[tuple[int, int, Value]]:
    matrix = Scheme(Window(3, 1, 1), side).of_weights()
    for x, column in enumerate(zip(*(combine(b, matrix, row) for row in window))):
        for y, value in enumerate(combine(b, matrix, column) if len(window) > 1 else column):
            yield y, x, value
