"""What a matrix product computes, without its data."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from dnnkit.core.command_lines import activation_flag, listed
from dnnkit.core.dtypes import DTYPES, DType
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.forking import cached_property
from dnnkit.core.loops import Loop, merged
from dnnkit.core.spec import ArraySpec, check_type, required
from dnnkit.ops.matmul.shapes import ProductArrays, check_operands, outer_strides, result_shape

A, B, BIAS, OUT = range(4)  # the places of the arrays in a call, and of their strides in a Loop


class Matrices(NamedTuple):
    """A problem as loops around one product of two matrices. A vector is a matrix of one row or one column.

    Every Loop has a stride in bytes for each array of the call, which is 0 where the array does not move.
    """

    batch: tuple[Loop, ...]  # outermost first; `b` stays the same along the last ones, if along any
    rows: Loop  # the longest run of them that shares `b`, even across batch dimensions
    columns: Loop
    terms: Loop  # of each sum; there may be none

    @property
    def products(self) -> int:
        return math.prod(loop.size for loop in self.batch)


@dataclass(frozen=True, kw_only=True)
class MatmulProblem(ProductArrays):
    """Its bias has the operands' type, or that of their sums."""

    epilogue: Epilogue

    @classmethod
    def parse(
        cls,
        *,
        a: ArraySpec | None,
        b: ArraySpec | None,
        bias: ArraySpec | None = None,
        out: ArraySpec | None = None,
        activation: Any = None,
        blend: Any = None,
    ) -> Self:
        """Check the arguments of `dk.matmul`."""
        a, b = required("a", a), required("b", b)
        check_type("a", a, DTYPES.values())
        for name, spec in (("b", b), ("bias", bias), ("out", out)):
            if spec is not None and spec.dtype not in (a.dtype, a.dtype.accumulator if name == "bias" else a.dtype):
                raise InvalidArgument(f"{name} has type {spec.dtype}, but a has type {a.dtype}")
        epilogue = Epilogue.parse(activation, blend, a.dtype, has_out=out is not None)
        shape = result_shape(a.shape, b.shape)
        check_operands(a, b, shape, bias, out=out)
        out = out or ArraySpec.dense(shape, tuple(range(len(shape))), a.dtype, a.device)
        return cls(a=a, b=b, bias=bias, out=out, epilogue=epilogue)

    @property
    def dtype(self) -> DType:
        return self.a.dtype

    @property
    def w(self) -> ArraySpec:
        """`b`, as the code that is shared with convolution calls it."""
        return self.b

    @cached_property
    def matrices(self) -> Matrices:
        a, b, out = self.a, self.b, self.out
        of_a, of_b = outer_strides(a, b, out)
        outer = [Loop(size, (i, j, 0, k)) for size, i, j, k in zip(out.shape, of_a, of_b, out.strides)]
        outer.sort(key=lambda loop: -abs(loop.strides[OUT]))
        sharing = merged(loop for loop in outer if not loop.strides[B])
        rows = max(reversed(sharing), key=lambda loop: loop.size, default=_ONCE)
        batch = (*merged(loop for loop in outer if loop.strides[B]), *(loop for loop in sharing if loop is not rows))
        columns = _ONCE
        if len(b.shape) > 1:
            columns = Loop(b.shape[-1], (0, b.strides[-1], self.bias.strides[0] if self.bias else 0, out.strides[-1]))
        return Matrices(batch, rows, columns, Loop(a.shape[-1], (a.strides[-1], b.strides[-2:][0], 0, 0)))

    @property
    def bytes_moved(self) -> int:
        inputs = sum(spec.nbytes for spec in (self.a, self.b, self.bias) if spec is not None)
        return inputs + self.out.nbytes * (2 if self.epilogue.beta else 1)

    def command_line(self) -> str:
        flags = self.flags(
            ("dtype", self.dtype.name, "float32"),
            activation_flag(self.epilogue.activation),
            ("blend", listed((self.epilogue.alpha, self.epilogue.beta)), "1.0,0.0"),
        )
        switches = {
            "--transposed-input": _is_transposed(self.a),
            "--transposed-weight": _is_transposed(self.b) and not self.b.packed,
            "--bias": self.bias is not None,
        }
        return " ".join(["matmul", *flags, *(switch for switch, is_on in switches.items() if is_on)])


_ONCE = Loop(1, (0,) * (OUT + 1))


def _is_transposed(matrices: ArraySpec) -> bool:
    """Whether a column lies closer together than a row."""
    return len(matrices.shape) > 1 and 0 < abs(matrices.strides[-2]) < abs(matrices.strides[-1])
