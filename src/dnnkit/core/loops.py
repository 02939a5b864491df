"""Walking several strided arrays together, in as few nested loops as their strides allow."""

from collections.abc import Iterable
from typing import NamedTuple


class Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each array


def merged(loops: Iterable[Loop]) -> list[Loop]:
    """The same walk, outermost loop first. Loops of one step go, and a loop that continues the next joins it."""
    kept: list[Loop] = []
    for loop in loops:
        if loop.size == 1:
            continue
        if kept and kept[-1].strides == tuple(loop.size * stride for stride in loop.strides):
            loop = Loop(kept.pop().size * loop.size, loop.strides)
        kept.append(loop)
    return kept
