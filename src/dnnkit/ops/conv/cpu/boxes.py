"""Cutting the output into boxes of pixels: some images, or some planes, some rows, or a part of one row."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.ops.conv.cpu.layer import AXES, DIMENSIONS, Layer


class Box(NamedTuple):
    """One entry for each of DIMENSIONS."""

    first: tuple[Index, ...]
    size: tuple[Index, ...]

    @classmethod
    def numbered(cls, b: KernelBuilder, number: Value) -> Self:
        """A box of the grid that `Grid.arguments` describes."""
        outputs, sizes, counts = (
            [b.argument(f"{kind}.{name}") for name in DIMENSIONS] for kind in ("outputs", "box", "boxes")
        )
        return cls.in_grid(b, number, outputs, sizes, counts)

    @classmethod
    def in_grid(
        cls, b: KernelBuilder, number: Value, outputs: Sequence[Value], sizes: Sequence[Value], counts: Sequence[Value]
    ) -> Self:
        first = tuple(place * size for place, size in zip(unravel(number, counts), sizes))
        return cls(first, tuple(b.at_most(end - start, size) for start, end, size in zip(first, outputs, sizes)))

    def with_all_phases(self, b: KernelBuilder, layer: Layer) -> "Box":
        """The cells of the output that these coarse outputs stand for."""
        first, size = list(self.first), list(self.size)
        for axis, (name, phases) in enumerate(zip(AXES, layer.phases), 1):
            if phases.stride > 1:
                first[axis] *= phases.stride
                size[axis] = b.at_most(b.argument(f"cells.{name}") - first[axis], size[axis] * phases.stride)
        return Box(tuple(first), tuple(size))

    @property
    def pixels(self) -> Index:
        images, depth, rows, columns = self.size
        return images * depth * rows * columns


def unravel(number: Value, counts: Sequence[Index]) -> list[Value]:
    """Its digits, where the last count varies fastest."""
    digits = []
    for count in reversed(counts[1:]):
        above = number // count
        digits.append(number - above * count)
        number = above
    return [number, *reversed(digits)]


class Grid(NamedTuple):
    outputs: tuple[int, ...]
    box: tuple[int, ...]

    @classmethod
    def cut(cls, outputs: Sequence[int], fits: Callable[[Sequence[int]], bool]) -> Self:
        """The largest boxes that fit, or single pixels. A box grows outwards only once it holds whole inner ones."""
        box = [1] * len(outputs)
        for index in reversed(range(len(outputs))):
            fitting, too_many = 1, max(outputs[index], 1) + 1
            while too_many - fitting > 1:
                box[index] = (fitting + too_many) // 2
                fitting, too_many = (box[index], too_many) if fits(box) else (fitting, box[index])
            box[index] = even_share(max(outputs[index], 1), fitting)
            if fitting < outputs[index]:
                break
        return cls(tuple(outputs), tuple(box))

    @property
    def counts(self) -> list[int]:
        return [ceil_div(outputs, size) for outputs, size in zip(self.outputs, self.box)]

    @property
    def boxes(self) -> int:
        return math.prod(self.counts)

    @property
    def pixels(self) -> int:
        """In a whole box."""
        return math.prod(self.box)

    def arguments(self) -> dict[str, int]:
        sizes = {f"box.{name}": size for name, size in zip(DIMENSIONS, self.box)}
        return sizes | {f"boxes.{name}": count for name, count in zip(DIMENSIONS, self.counts)}
