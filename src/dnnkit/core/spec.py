"""An array without its data: shape, strides, type and device."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Self

from dnnkit.core.dtypes import DType
from dnnkit.core.errors import InvalidArgument

MOST_ELEMENTS = 2**44  # in one array
MOST_DIMENSIONS = 64  # as in NumPy


@dataclass(frozen=True, slots=True)
class Device:
    kind: Literal["cpu", "gpu"]
    index: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"


CPU = Device("cpu")


@dataclass(frozen=True, slots=True)
class ArraySpec:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes; 0 for a dimension of size 1, whose stride never matters
    dtype: DType
    device: Device = CPU
    aligned: bool = True  # on a GPU, whether it starts on a multiple of 16 bytes
    packed: bool = False  # whether it comes from dk.pack
    outlier_bits: int | None = None  # as given to dk.pack

    @classmethod
    def dense(cls, shape: tuple[int, ...], order: tuple[int, ...], dtype: DType, device: Device = CPU) -> Self:
        """An array without gaps, whose dimensions lie in `order`, outermost first."""
        strides = dense_strides(shape, order, dtype.size)
        return cls(shape, tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides)), dtype, device)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides in elements."""
        return tuple(stride // self.dtype.size for stride in self.strides)

    @property
    def span(self) -> tuple[int, int]:
        """The first byte and the one past the last, counted from the first element."""
        if self.size == 0:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.dtype.size

    def is_unit_stride(self, dimension: int) -> bool:
        return self.shape[dimension] == 1 or self.strides[dimension] == self.dtype.size

    @property
    def has_gaps(self) -> bool:
        first, last = self.span
        return last - first > self.nbytes

    @property
    def is_channels_last(self) -> bool:
        """Whether it is channels-last without gaps."""
        return self.strides == self.dense(self.shape, channels_last_order(len(self.shape)), self.dtype).strides

    @property
    def order(self) -> tuple[int, ...]:
        """Its dimensions from the outermost to the innermost; channels-last where the strides allow that."""
        rank = len(self.shape)
        moving = sorted((d for d in range(rank) if self.strides[d]), key=lambda d: -abs(self.strides[d]))
        for order in (channels_last_order(rank), tuple(range(rank))):
            if [d for d in order if d in moving] == moving:
                return order
        return (*(d for d in range(rank) if d not in moving), *moving)


def required(name: str, spec: ArraySpec | None) -> ArraySpec:
    if spec is None:
        raise InvalidArgument(f"{name} must be an array, got None")
    return spec


def check_type(name: str, spec: ArraySpec | None, allowed: Collection[DType]) -> None:
    if spec is not None and spec.dtype not in allowed:
        raise InvalidArgument(f"{name} has type {spec.dtype}, and must be one of {', '.join(map(str, allowed))}")


def check_size(name: str, shape: tuple[int, ...]) -> None:
    """An empty dimension counts as 1, since the others still make the strides."""
    if len(shape) > MOST_DIMENSIONS:
        raise InvalidArgument(f"{name} has {len(shape)} dimensions, which is over the limit of {MOST_DIMENSIONS}")
    if math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
        raise InvalidArgument(f"{name} has shape {shape}, which is over the limit of 2**44 elements")


def broadcast_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    """None if they do not broadcast together. NumPy's own function stops at 32 dimensions."""
    pairs = list(itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    return tuple(second if first == 1 else first for first, second in pairs)


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1) if rank > 1 else tuple(range(rank))


def dense_strides(shape: tuple[int, ...], order: tuple[int, ...], innermost: int) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), innermost
    for dimension in reversed(order):
        strides[dimension] = stride
        stride *= max(shape[dimension], 1)
    return tuple(strides)
