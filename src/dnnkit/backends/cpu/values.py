"""The types and values of generated code. Python's operators on a Value emit instructions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from dnnkit.backends.cpu.builder import Builder

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "bfloat": 16, "float": 32, "double": 64}


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def times(self, lanes: int) -> "Type":
        return Type(self.element, lanes)

    def of(self, element: "Type") -> "Type":
        """As many lanes of another element."""
        return Type(element.element, self.lanes)

    @property
    def bits(self) -> int:
        """Of one element."""
        return _BITS[self.element]

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "bfloat", "float", "double")

    @property
    def integer(self) -> "Type":
        """The integers of the same width."""
        return Type(f"i{self.bits}", self.lanes)


VOID, POINTER, BOOL = Type("void"), Type("ptr"), Type("i1")
I8, I16, I32, I64 = Type("i8"), Type("i16"), Type("i32"), Type("i64")
F16, BF16, F32, F64 = Type("half"), Type("bfloat"), Type("float"), Type("double")

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"  # an int is known while generating, so Python does its arithmetic


def _arithmetic(integer: str, floating: str = "", *, swap: bool = False) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        b = self.builder
        if self.type == POINTER:
            return b.emit(POINTER, f"getelementptr i8, {self}, {b.constant(I64, other)}")
        x, y = self, b.constant(self.type, other)
        if swap:
            x, y = y, x
        return b.emit(self.type, f"{floating if self.type.is_float else integer} {x}, {y.name}")

    return method


def _comparison(integer: str, floating: str) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        test = f"fcmp {floating}" if self.type.is_float else f"icmp {integer}"
        return self.builder.emit(self.type.of(BOOL), f"{test} {self}, {self.builder.constant(self.type, other).name}")

    return method


class Value:
    """A scalar or a vector. Pointers move by bytes, `//` and `%` are unsigned, and NaN fails every comparison."""

    __slots__ = ("builder", "name", "type")

    def __init__(self, builder: "Builder", type: Type, name: str) -> None:
        self.builder, self.type, self.name = builder, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs: use Builder.when or Builder.select")

    def __neg__(self) -> "Value":
        return self.builder.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    __add__ = _arithmetic("add", "fadd")
    __radd__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swap=True)
    __mul__ = _arithmetic("mul", "fmul")
    __rmul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("", "fdiv")
    __rtruediv__ = _arithmetic("", "fdiv", swap=True)
    __floordiv__ = _arithmetic("udiv")
    __rfloordiv__ = _arithmetic("udiv", swap=True)
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")

    __lt__ = _comparison("slt", "olt")
    __le__ = _comparison("sle", "ole")
    __gt__ = _comparison("sgt", "ogt")
    __ge__ = _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")
    differs = _comparison("ne", "une")
    in_range = _comparison("ult", "")  # 0 <= self < other
