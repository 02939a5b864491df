"""The loops in which kernels visit the elements, and the layout of the mask that follows from them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from dnnkit.core.integers import round_up
from dnnkit.core.loops import Loop, merged


class Walk(NamedTuple):
    """A channel is an index into the kept dimensions. Loops are listed from the inside out, and none is missing.

    Vectors lie `across` channels, as in a channels-last array, or else along a run of one channel's elements.
    """

    roles: tuple[str, ...]  # whose strides each loop has
    across: bool
    channels: list[Loop]
    run: Loop  # of one step, if across
    rows: list[Loop]  # the other reduced loops

    @classmethod
    def of(
        cls, shape: Sequence[int], axes: Collection[int], order: Sequence[int], strides: Mapping[str, Sequence[int]]
    ) -> Self:
        """`order` has the dimensions, outermost first, and `strides` has one for each dimension of each array."""
        single = Loop(1, (0,) * len(strides))

        def loops(*, reduced: bool) -> list[Loop]:
            chosen = (d for d in order if (d in axes) == reduced)
            return merged(Loop(shape[d], tuple(each[d] for each in strides.values())) for d in chosen)[::-1] or [single]

        channels, rows = loops(reduced=False), loops(reduced=True)
        if any(shape[axis] == 0 for axis in axes):
            return cls(tuple(strides), True, channels, single, [single._replace(size=0)])
        if next((d for d in reversed(order) if shape[d] > 1), None) not in axes:
            return cls(tuple(strides), True, channels, single, rows)
        return cls(tuple(strides), False, channels, rows[0], rows[1:] or [single])

    @property
    def columns(self) -> Loop:
        """The loop that vectors follow."""
        return self.channels[0] if self.across else self.run

    @property
    def row_count(self) -> int:
        return math.prod(loop.size for loop in self.rows)

    @property
    def outer_channels(self) -> int:
        return math.prod(loop.size for loop in self.channels[1:])

    @property
    def mask_in_bytes(self) -> bool:
        """Whether each run of columns starts on a byte of the mask. Backward may have had to cut the runs shorter."""
        others = [*self.channels[self.across :], *self.rows]
        return "mask" not in self.roles or all(self.stride(loop, "mask") % 8 == 0 for loop in others)

    def stride(self, loop: Loop, role: str) -> int:
        return loop.strides[self.roles.index(role)]


def mask_strides(shape: Sequence[int], axes: Collection[int], order: Sequence[int], walk: Walk) -> tuple[int, ...]:
    """In bits. Each run of columns starts on a byte, so no two of the forward pass's tasks write the same one."""
    inwards = [d for d in reversed(order) if shape[d] > 1]
    strides, stride = [0] * len(shape), 1
    for d in inwards:
        if (d in axes) != walk.across and stride < walk.columns.size:
            strides[d], stride = stride, stride * shape[d]
    stride = round_up(stride, 8)
    for d in inwards:
        if not strides[d]:
            strides[d], stride = stride, stride * shape[d]
    return tuple(strides)


def mask_bytes(shape: Sequence[int], strides: Sequence[int]) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides)) // 8 + 1 if all(shape) else 0
