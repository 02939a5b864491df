"""What resampling along an axis computes, without its data."""

import math
from dataclasses import dataclass
from typing import Any, Self

from dnnkit.core import checks, operands
from dnnkit.core.command_lines import changed
from dnnkit.core.dtypes import INT32, INT64, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.operands import Given
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.any_type import EVERY_TYPE, carrier, typed_line

INDEX_TYPES = (INT64, INT32)

X, INDICES, WEIGHTS, OUT = range(4)  # their places among the arrays, and among the strides of a loop


@dataclass(frozen=True, kw_only=True)
class ResampleProblem:
    x: ArraySpec
    indices: ArraySpec
    weights: Given
    out: ArraySpec
    axis: int

    @classmethod
    def parse(cls, *, x: Given, indices: Given, weights: Given = None, out: Given = None, axis: Any) -> Self:
        x, indices = operands.operand("x", x, EVERY_TYPE), operands.operand("indices", indices, INDEX_TYPES)
        if not x.shape:
            raise InvalidArgument("x must have a dimension to resample, got shape ()")
        axis = checks.integer("axis", axis, -len(x.shape), len(x.shape) - 1) % len(x.shape)
        if len(indices.shape) != (2 if weights else 1):
            wanted = "[outputs, taps], given weights" if weights else "[outputs], without weights"
            raise InvalidArgument(f"indices must have the dimensions {wanted}; got shape {indices.shape}")
        if weights:
            if x.dtype.is_integer:
                raise InvalidArgument(f"weights need x to have a floating type, got {x.dtype}")
            operands.companion("weights", weights, "indices", indices, [x.dtype.accumulator])
        out = operands.result(out, x, (*x.shape[:axis], indices.shape[0], *x.shape[axis + 1 :]))
        if out.size and not x.shape[axis]:
            raise InvalidArgument(f"x has nothing to take along axis {axis}: its shape is {x.shape}")
        return cls(x=x, indices=indices, weights=weights, out=out, axis=axis)

    @property
    def taps(self) -> int:
        return math.prod(self.indices.shape[1:])

    @property
    def kernel_dtype(self) -> DType:
        return self.x.dtype if self.weights else carrier(self.x.dtype)

    @property
    def operations(self) -> int:
        return self.out.size * (2 * self.taps if self.weights else 1)

    @property
    def bytes_moved(self) -> int:
        tables = self.indices.nbytes + (self.weights.nbytes if self.weights else 0)
        return min(self.x.nbytes, self.out.nbytes * self.taps) + self.out.nbytes + tables

    def command_line(self) -> str:
        flags = [
            ("axis", self.axis, None),
            ("outputs", self.indices.shape[0], None),
            ("taps", self.taps if self.weights else None, None),
            ("index-dtype", self.indices.dtype, INT64),
        ]
        return typed_line("resample", self.x, changed(flags))
