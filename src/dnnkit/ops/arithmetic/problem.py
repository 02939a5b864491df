"""What arithmetic on two arrays computes, without its data."""

from dataclasses import dataclass, replace
from typing import Any, Self

from dnnkit.core import checks, operands
from dnnkit.core.command_lines import activation_flag, array_line, changed, listed
from dnnkit.core.dtypes import BOOLEAN, FLOAT32, UINT8, DType, as_dtype
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.operands import Given
from dnnkit.core.parameters import scales, zero_points
from dnnkit.core.spec import ArraySpec, broadcast_shape
from dnnkit.ops.any_type import EVERY_TYPE, typed_line, with_type
from dnnkit.ops.arithmetic.codings import Coding
from dnnkit.ops.codes import CODES

INTEGER_OPERATIONS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
OPERATIONS = (*INTEGER_OPERATIONS, "power", "prelu")
NUMBERS = tuple(dtype for dtype in EVERY_TYPE if dtype != BOOLEAN)


@dataclass(frozen=True, kw_only=True)
class PairProblem:
    """Two arrays that broadcast to the shape of `out`, which may be exactly one of them."""

    a: ArraySpec
    b: ArraySpec
    out: ArraySpec
    epilogue: Epilogue  # only its activation

    @property
    def arrays(self) -> tuple[ArraySpec, ArraySpec, ArraySpec]:
        """a, b and out, all with the shape of the result."""
        return _broadcast(self.a, self.out.shape), _broadcast(self.b, self.out.shape), self.out

    @property
    def out_order(self) -> tuple[int, ...]:
        return self.out.order

    @property
    def operations(self) -> int:
        return self.out.size

    @property
    def bytes_moved(self) -> int:
        return self.a.nbytes + self.b.nbytes + self.out.nbytes

    @property
    def _words(self) -> list[str]:
        a_shape, b_shape = (listed(each.shape) or "1" for each in (self.a, self.b))
        return changed([("other", b_shape, a_shape), activation_flag(self.epilogue.activation)])


@dataclass(frozen=True, kw_only=True)
class ArithmeticProblem(PairProblem):
    operation: str

    @classmethod
    def parse(cls, *, a: Given, b: Given, out: Given = None, operation: Any, activation: Any = None) -> Self:
        a = operands.operand("a", a, NUMBERS)
        b = operands.operand("b", b, NUMBERS)
        if b.dtype != a.dtype:
            raise InvalidArgument(f"a and b must have one type, got {a.dtype} and {b.dtype}")
        operation = checks.one_of("operation", operation, OPERATIONS)
        epilogue = Epilogue.parse(activation, None, a.dtype, has_out=False)
        if a.dtype.is_integer and operation not in INTEGER_OPERATIONS:
            raise InvalidArgument(f"operation {operation} needs a floating type, got {a.dtype}")
        if a.dtype.is_integer and epilogue.activation.name != "identity":
            raise InvalidArgument(f"activation {epilogue.activation.name} needs a floating type, got {a.dtype}")
        return cls(a=a, b=b, out=_result(out, a, b, a.dtype), epilogue=epilogue, operation=operation)

    def command_line(self) -> str:
        return typed_line("arithmetic", self.a, ["--operation", self.operation, *self._words])


@dataclass(frozen=True, kw_only=True)
class QuantizedAddProblem(PairProblem):
    @classmethod
    def parse(cls, *, a: Given, b: Given, out: Given = None, y_dtype: Any = None, activation: Any = None) -> Self:
        a, b = operands.operand("a", a, CODES), operands.operand("b", b, CODES)
        if y_dtype is None:
            dtype = operands.operand("out", out, CODES).dtype if out else a.dtype
        else:
            dtype = as_dtype("y_dtype", y_dtype, CODES)
        epilogue = Epilogue.parse(activation, None, FLOAT32, has_out=False)
        return cls(a=a, b=b, out=_result(out, a, b, dtype), epilogue=epilogue)

    def parameters(self, **given: Any) -> list[Coding]:
        """Those of a, b and out."""

        def coding(name: str, dtype: DType) -> Coding:
            scale, zero_point = f"{name}_scale", f"{name}_zero_point"
            return Coding(scales(scale, given[scale])[0], int(zero_points(zero_point, given[zero_point], dtype)[0]))

        return [coding("a", self.a.dtype), coding("b", self.b.dtype), coding("y", self.out.dtype)]

    def command_line(self) -> str:
        types = changed((f"{name}-dtype", spec.dtype, UINT8) for name, spec in zip("aby", self.arrays))
        return array_line("quantized_add", with_type(self.a, FLOAT32), [*self._words, *types])


def _broadcast(x: ArraySpec, shape: tuple[int, ...]) -> ArraySpec:
    return replace(x, shape=shape, strides=(0,) * (len(shape) - len(x.shape)) + x.strides)


def _result(out: Given, a: ArraySpec, b: ArraySpec, dtype: DType) -> ArraySpec:
    if (shape := broadcast_shape(a.shape, b.shape)) is None:
        raise InvalidArgument(f"a and b do not broadcast together: their shapes are {a.shape} and {b.shape}")
    larger = b if b.size > a.size else a
    return operands.result(out, with_type(_broadcast(larger, shape), dtype))
