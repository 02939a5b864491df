"""What a conversion between real numbers and codes computes, without its data."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dnnkit.core import checks, operands
from dnnkit.core.command_lines import changed, layout_flag, listed
from dnnkit.core.dtypes import FLOAT32, INT32, UINT8, DType, as_dtype
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.loops import Loop, merged
from dnnkit.core.operands import Given
from dnnkit.core.parameters import scales, zero_points
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.codes import CODES

CODE_TYPES = (*CODES, INT32)

X, OUT, PARAMETERS = range(3)  # the places of their strides in a Loop


class Scaling(NamedTuple):
    """The checked parameters of a call: one of each, or one for each index along the axis."""

    scales: np.ndarray  # of the problem's `arithmetic` type
    zero_points: np.ndarray  # int32


@dataclass(frozen=True, kw_only=True)
class QuantizeProblem:
    x: ArraySpec  # real numbers to quantize, or codes to dequantize
    out: ArraySpec
    axis: int | None

    @classmethod
    def parse_quantize(cls, *, x: Given, out: Given = None, dtype: Any, axis: Any = None) -> Self:
        return cls._fitted("x", operands.operand("x", x), out, as_dtype("dtype", dtype, CODE_TYPES), axis)

    @classmethod
    def parse_dequantize(cls, *, q: Given, out: Given = None, axis: Any = None) -> Self:
        return cls._fitted("q", operands.operand("q", q, CODE_TYPES), out, FLOAT32, axis)

    @classmethod
    def _fitted(cls, name: str, x: ArraySpec, out: Given, result: DType, axis: Any) -> Self:
        if axis is not None:
            if not x.shape:
                raise InvalidArgument(f"axis must be None, since {name} has no dimensions; got {axis!r}")
            axis = checks.integer("axis", axis, -len(x.shape), len(x.shape) - 1) % len(x.shape)
        return cls(x=x, out=operands.result(out, replace(x, dtype=result)), axis=axis)

    @property
    def quantizes(self) -> bool:
        return self.out.dtype.is_integer

    @property
    def code_type(self) -> DType:
        return self.out.dtype if self.quantizes else self.x.dtype

    @property
    def arithmetic(self) -> DType:
        """The type of the scales, and of the division or the product."""
        return self.x.dtype.accumulator if self.quantizes else FLOAT32

    @property
    def channels(self) -> int:
        """How many scales there are."""
        return 1 if self.axis is None else self.x.shape[self.axis]

    @property
    def loops(self) -> list[Loop]:
        """Over every element, in the order of `out`. Strides are in bytes, but those of the parameters are 0 or 1."""
        x, out = self.x, self.out
        return merged(Loop(x.shape[d], (x.strides[d], out.strides[d], int(d == self.axis))) for d in out.order)

    @property
    def operations(self) -> int:
        return 2 * self.x.size

    @property
    def bytes_moved(self) -> int:
        return self.x.nbytes + self.out.nbytes

    def parameters(self, *, scale: Any, zero_point: Any) -> Scaling:
        lengths = {} if self.axis is None else {self.channels: f"indices along axis {self.axis}"}
        checked = (
            scales("scale", scale, lengths, self.arithmetic),
            zero_points("zero_point", zero_point, self.code_type, lengths),
        )
        return Scaling(*(each if len(each) == self.channels else each.repeat(self.channels) for each in checked))

    def command_line(self) -> str:
        if self.quantizes:
            name, types = "quantize", [("dtype", self.x.dtype, FLOAT32), ("y-dtype", self.out.dtype, UINT8)]
        else:
            name, types = "dequantize", [("x-dtype", self.x.dtype, UINT8)]
        flags = [
            ("input", listed(self.x.shape) or "''", None),
            ("axis", self.axis, None),
            *types,
            layout_flag(self.x),
            ("device", str(self.x.device), "cpu"),
        ]
        return " ".join([name, *changed(flags)])
