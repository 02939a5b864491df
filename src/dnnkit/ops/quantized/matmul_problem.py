"""An integer matrix product, without its data, and the convolution that computes it.

The rows of `a` are pixels, its columns are channels, and each column of `b` is a filter of one tap. Batch dimensions
along which `b` stays the same add pixels. The others are loops around the convolution.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dnnkit.core.command_lines import activation_flag
from dnnkit.core.dtypes import ALL_DTYPES, INT8, UINT8, as_dtype
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.forking import cached_property
from dnnkit.core.loops import Loop, merged
from dnnkit.core.spec import ArraySpec, channels_last_order, check_type, required
from dnnkit.ops.codes import CODES
from dnnkit.ops.matmul.shapes import ProductArrays, check_operands, outer_strides, result_shape
from dnnkit.ops.quantized.problem import Quantization, QuantizedProblem, Wording

A, B, BIAS, RESIDUAL, OUT = range(5)  # the places of the arrays in a call, and of their strides in a Loop

_PIXEL_DIMENSIONS = 4  # the most that a convolution has: the batch and three spatial ones
_OTHER_NAMES = {
    "a_scale": "x_scale",
    "a_zero_point": "x_zero_point",
    "b_scale": "w_scale",
    "b_zero_point": "w_zero_point",
}


@dataclass(frozen=True, kw_only=True)
class QuantizedMatmulProblem(ProductArrays):
    residual: ArraySpec | None
    conv: QuantizedProblem  # over views of its arrays
    loops: tuple[Loop, ...]  # each of their steps is one `conv`

    @classmethod
    def parse(
        cls,
        *,
        a: ArraySpec | None,
        b: ArraySpec | None,
        bias: ArraySpec | None = None,
        residual: ArraySpec | None = None,
        out: ArraySpec | None = None,
        y_dtype: Any = None,
        activation: Any = None,
        accumulate: Any = "int32",
    ) -> Self:
        """Check the arguments of `dk.quantized_matmul`, but for scales and zero points."""
        a, b = required("a", a), required("b", b)
        check_type("a", a, CODES)
        check_type("b", b, CODES)
        if isinstance(accumulate, str) and accumulate == "int16" and (a.dtype, b.dtype) != CODES:
            raise InvalidArgument(f'accumulate="int16" is defined for uint8 a and int8 b, got {a.dtype} and {b.dtype}')
        shape = result_shape(a.shape, b.shape)
        result = a.dtype if y_dtype is None else as_dtype("y_dtype", y_dtype, ALL_DTYPES.values())
        out = out or ArraySpec.dense(shape, tuple(range(len(shape))), result, a.device)
        check_operands(a, b, shape, bias, residual=residual, out=out)

        views, loops = _as_convolution(a, b, bias, residual, out)
        conv = QuantizedProblem.parse(**views, y_dtype=y_dtype, activation=activation, accumulate=accumulate)
        return cls(a=a, b=b, bias=bias, residual=residual, out=out, conv=conv, loops=loops)

    @property
    def convolutions(self) -> int:
        return math.prod(loop.size for loop in self.loops)

    @cached_property
    def offsets(self) -> list[list[int]]:
        """For each convolution, the bytes from the start of each array to the start of its view."""
        offsets = np.zeros((1, OUT + 1), np.int64)
        for loop in self.loops:
            offsets = (offsets[:, None] + np.outer(np.arange(loop.size), loop.strides)).reshape(-1, OUT + 1)
        return offsets.tolist()

    @property
    def bytes_moved(self) -> int:
        return sum(spec.nbytes for spec in (self.a, self.b, self.bias, self.residual, self.out) if spec is not None)

    def parameters(self, **given: Any) -> Quantization:
        """Those of `a` and `b` may come under either of their names, and an error uses the name that was given."""
        names = {}
        for name, other in _OTHER_NAMES.items():
            value, other_value = given.pop(name, None), given.get(other)
            if value is not None and other_value is not None:
                raise InvalidArgument(f"{name} and {other} are two names of one argument, and both were given")
            if value is None and other_value is None and name != "b_zero_point":
                raise InvalidArgument(f"{name} must be given")
            names[other] = name if other_value is None else other
            if other_value is None:
                given[other] = 0 if value is None else value
        wording = Wording(f"b of shape {self.b.shape}", channels="columns", **names)
        return self.conv.parameters(**given, wording=wording)

    def command_line(self) -> str:
        flags = self.flags(
            ("x-dtype", self.a.dtype, UINT8),
            ("w-dtype", self.b.dtype, INT8),
            ("y-dtype", self.out.dtype, self.a.dtype),
            ("accumulate", self.conv.accumulate, "int32"),
            ("bias", self.bias and self.bias.dtype, None),
            ("residual", self.residual and self.residual.dtype, None),
            activation_flag(self.conv.epilogue.activation),
        )
        return " ".join(["quantized_matmul", *flags])


def filter_strides(b: ArraySpec, spatial_rank: int) -> tuple[int, ...]:
    """Those of one matrix of `b` as the weights of a convolution."""
    row, column = b.strides[-2:] if len(b.shape) > 1 else (*b.strides, 0)
    return column, row, *(0,) * spatial_rank


def _as_convolution(
    a: ArraySpec, b: ArraySpec, bias: ArraySpec | None, residual: ArraySpec | None, out: ArraySpec
) -> tuple[dict[str, Any], tuple[Loop, ...]]:
    """The arrays of the convolution by name, and the loops around it."""
    has_columns = len(b.shape) > 1
    outer = len(out.shape) - has_columns  # the dimensions of the result that are not its columns
    terms, columns = max(a.shape[-1], 1), max(b.shape[-1] if has_columns else 1, 1)
    if not (a.size and b.size):  # A convolution has no empty channels, so one element stands in for each operand.
        a, b = (ArraySpec(s.shape, (0,) * len(s.shape), s.dtype, s.device) for s in (a, b))

    absent = (0,) * outer
    strides = *outer_strides(a, b, out), absent, residual.strides if residual else absent, out.strides
    every = [Loop(size, each) for size, each in zip(out.shape[:outer], zip(*strides))] if out.size else []
    pixels = merged(loop for loop in every if not loop.strides[B])
    loops = (*merged(loop for loop in every if loop.strides[B]), *pixels[:-_PIXEL_DIMENSIONS])
    images, *spatial = [Loop(1, (0,) * (OUT + 1))] * (2 - len(pixels)) + pixels[-_PIXEL_DIMENSIONS:]

    def view(place: int, spec: ArraySpec, shape: tuple[int, ...], steps: tuple[int, ...]) -> ArraySpec:
        aligned = spec.aligned and (spec.device.kind == "cpu" or not any(loop.strides[place] % 16 for loop in loops))
        return replace(spec, shape=shape, strides=steps, aligned=aligned)

    def image(place: int, spec: ArraySpec, channels: int, stride: int) -> ArraySpec:
        dimensions = [(loop.size, loop.strides[place]) for loop in (images, *spatial)]
        return view(place, spec, *zip(dimensions[0], (channels, stride), *dimensions[1:]))

    def result(place: int, spec: ArraySpec) -> ArraySpec:
        return image(place, spec, columns, spec.strides[-1] if has_columns else 0)

    filters = (columns, terms, *(1 for _ in spatial))
    if b.packed:  # Each of its matrices is packed again, as filters.
        w = ArraySpec.dense(filters, channels_last_order(len(filters)), b.dtype, b.device)
        w = replace(w, packed=True, outlier_bits=b.outlier_bits)
    else:
        w = view(B, b, filters, filter_strides(b, len(spatial)))
    views = {
        "x": image(A, a, terms, a.strides[-1]),
        "w": w,
        "bias": bias and replace(bias, shape=(columns,)),
        "residual": residual and result(RESIDUAL, residual),
        "out": result(OUT, out),
    }
    return views, loops
