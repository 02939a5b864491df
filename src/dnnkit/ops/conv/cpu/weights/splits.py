"""Cutting the sum over pixels in a way that depends on the problem alone: into splits, and those into stretches."""

from collections.abc import Iterator
from typing import NamedTuple

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Value
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.cpu.weights.parts import Part

_TASKS = 48  # that splits are to make, with the parts
_LONGEST_STRETCH = 128  # in boxes. Its sums are then added to the split's, so no chain of roundings is long.


class Stretch(NamedTuple):
    first: Value
    boxes: Value
    adds: Value  # whether the split has sums already


def stretches(b: KernelBuilder, split: Value, first: Value, boxes: Value) -> Iterator[Stretch]:
    """Of that split's share of so many boxes, from `first` on."""
    start, end = (first + number * boxes // b.argument("splits") for number in (split, split + 1))
    with b.loop(end - start, _LONGEST_STRETCH) as done:
        yield Stretch(start + done, b.at_most(end - start - done, _LONGEST_STRETCH), first + done > 0)


def splits_of(parts: int, boxes: int, affordable: int) -> int:
    return min(ceil_div(_TASKS, parts), boxes, affordable)


def with_tasks_for(threads: int, splits: int, part: Part) -> Part:
    """Parts shrink if the tasks would be too few to share out evenly."""
    return part if part.parts * splits % threads == 0 else part.at_least(ceil_div(4 * threads, splits))
