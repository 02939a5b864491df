"""Arrays that exist only while a model runs. Each owns a place in the arena, or is a view of one that does."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dnnkit.core.dtypes import UINT8
from dnnkit.core.spec import ArraySpec, dense_strides
from dnnkit.onnx.elements import check_runs

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """In elements, within the owner."""

    offset: int
    strides: Shape


class Tensor:
    """Its layout is worked out when asked for, since an owner may yet move into the result of a Concat."""

    def __init__(self, shape: Sequence[int], dtype: Any, order: Sequence[int] | None = None) -> None:
        self.shape, self.dtype = tuple(map(int, shape)), np.dtype(dtype)
        check_runs(self.dtype)
        self.sources: frozenset[str] = frozenset()  # the model's inputs that its values follow from
        self.may_move = True
        self._parent: Tensor | None = None
        dense = Layout(0, dense_strides(self.shape, tuple(range(self.ndim) if order is None else order), 1))
        self._derive: Callable[[Any], Layout] = lambda _: dense

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _lineage(self) -> list["Tensor"]:
        """From itself to its owner."""
        found = [self]
        while parent := found[-1]._parent:
            found.append(parent)
        return found

    @property
    def owner(self) -> "Tensor":
        return self._lineage[-1]

    @property
    def layout(self) -> Layout:
        layout: Any = None
        for tensor in reversed(self._lineage):
            layout = tensor._derive(layout)
        return Layout(*layout)

    @property
    def order(self) -> Shape:
        """Its dimensions in memory, outermost first."""
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.layout.strides))
        return ArraySpec(self.shape, strides, UINT8).order

    @property
    def is_contiguous(self) -> bool:
        dense = dense_strides(self.shape, tuple(range(self.ndim)), 1)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.layout.strides, dense))

    def move_into(self, part: "Tensor") -> bool:
        """Have whatever writes this tensor write that view instead, if it can."""
        if self._parent or not self.may_move or self.order != part.order:
            return False
        self._parent, self._derive = part, lambda layout: layout
        return True

    def transpose(self, order: Sequence[int]) -> "Tensor":
        return self._view([self.shape[d] for d in order], lambda at: (at.offset, tuple(at.strides[d] for d in order)))

    def __getitem__(self, cuts: tuple[slice, ...]) -> "Tensor":
        """Each step is positive."""
        ranges = [range(size)[cut] for size, cut in zip(self.shape, (*cuts, *[slice(None)] * self.ndim))]

        def derive(at: Layout) -> tuple[int, Shape]:
            start = sum(each.start * stride for each, stride in zip(ranges, at.strides) if each)
            return at.offset + start, tuple(s * (each.step if each[1:] else 1) for each, s in zip(ranges, at.strides))

        return self._view([len(each) for each in ranges], derive)

    def broadcast_to(self, shape: Shape) -> "Tensor":
        new = (0,) * (len(shape) - self.ndim)
        return self._view(shape, lambda at: (at.offset, (*new, *(s * (n > 1) for s, n in zip(at.strides, self.shape)))))

    def viewed_as(self, shape: Shape) -> "Tensor | None":
        """A reshape, unless that takes a copy."""
        if _reshaped(self.shape, self.layout.strides, shape) is None:
            return None
        if _reshaped(self.shape, (-1,) * self.ndim, shape) is None:  # It joins dimensions, so they must stay adjacent.
            self.owner.may_move = False
        return self._view(shape, lambda at: (at.offset, _reshaped(self.shape, at.strides, shape)))

    def _view(self, shape: Sequence[int], derive: Callable[[Layout], tuple[int, Any]]) -> "Tensor":
        view = Tensor(shape, self.dtype)
        view.sources, view._parent, view._derive = self.sources, self, lambda at: Layout(*derive(at))
        return view


def _reshaped(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides of the new shape. From the innermost, each new dimension takes a factor of a run of old ones."""
    if 0 in shape:
        return (0,) * len(new_shape)
    old = [(size, stride) for size, stride in zip(shape, strides) if size > 1]
    found, left, step = [], 1, 1
    for size in reversed(new_shape):
        while left % size:
            more, stride = old.pop()
            if left > 1 and stride != left * step:
                return None
            left, step = left * more, step if left > 1 else stride
        found.append(step)
        left, step = left // size, step * size
    return tuple(reversed(found))
