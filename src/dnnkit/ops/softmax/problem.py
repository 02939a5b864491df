"""What a softmax or its gradient computes, without its data."""

import math
from dataclasses import dataclass
from typing import Any, Self

from dnnkit.core import checks, operands
from dnnkit.core.command_lines import array_line, changed, listed
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.loops import Loop, merged
from dnnkit.core.operands import Given
from dnnkit.core.spec import ArraySpec


@dataclass(frozen=True, kw_only=True)
class SoftmaxProblem:
    """A kernel's arrays are x and out, or going backward dy, y and out. `out` may be exactly the first.

    A *row* is the elements that are normalized together.
    """

    arrays: tuple[ArraySpec, ...]
    axes: tuple[int, ...]  # ascending
    log: bool
    epilogue: Epilogue

    @classmethod
    def parse(cls, *, x: Given, out: Given = None, axis: Any, blend: Any, log: bool) -> Self:
        return cls._fitted((operands.operand("x", x),), out, axis, blend, log)

    @classmethod
    def parse_backward(cls, *, dy: Given, y: Given, out: Given = None, axis: Any, blend: Any, log: bool) -> Self:
        dy = operands.operand("dy", dy)
        return cls._fitted((dy, operands.companion("y", y, "dy", dy)), out, axis, blend, log)

    @classmethod
    def _fitted(cls, inputs: tuple[ArraySpec, ...], out: Given, axis: Any, blend: Any, log: bool) -> Self:
        first = inputs[0]
        epilogue = Epilogue.parse(None, blend, first.dtype, has_out=out is not None)
        arrays = (*inputs, operands.result(out, first))
        return cls(arrays=arrays, axes=_axes(axis, first.shape), log=log, epilogue=epilogue)

    @property
    def out(self) -> ArraySpec:
        return self.arrays[-1]

    @property
    def backward(self) -> bool:
        return len(self.arrays) == 3

    @property
    def row_size(self) -> int:
        return math.prod(self.out.shape[axis] for axis in self.axes)

    def loops(self, *, within_rows: bool) -> list[Loop]:
        """Over the elements of a row, or over the rows; outermost first in `out`, and with strides in bytes."""
        chosen = [d for d in self.out.order if (d in self.axes) == within_rows]
        return merged(Loop(self.out.shape[d], tuple(array.strides[d] for array in self.arrays)) for d in chosen)

    @property
    def operations(self) -> int:
        return 4 * self.out.size

    @property
    def bytes_moved(self) -> int:
        return self.out.nbytes * (len(self.arrays) + bool(self.epilogue.beta))

    def command_line(self) -> str:
        name = "log_" * self.log + "softmax" + "_backward" * self.backward
        return array_line(name, self.arrays[0], changed([("axis", listed(self.axes) or "0", "1")]), self.epilogue)


def _axes(axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """An array without dimensions takes axis 0 or -1, as in PyTorch, and is one row of one element."""
    given, rank = list(axis) if checks.is_sequence(axis) else [axis], max(len(shape), 1)
    if not given or not all(map(checks.is_integer, given)):
        raise InvalidArgument(f"axis must be an integer or a tuple of them, got {axis!r}")
    if not all(-rank <= each < rank for each in given):
        raise InvalidArgument(f"axis must be from {-rank} to {rank - 1} for shape {shape}, got {axis!r}")
    axes = sorted({int(each) % rank for each in given})
    if len(axes) < len(given):
        raise InvalidArgument(f"axis names a dimension twice: {axis!r}")
    return tuple(axes) if shape else ()
