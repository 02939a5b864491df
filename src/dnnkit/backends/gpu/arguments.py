"""A kernel's arguments, described without any array.

An argument is a Pointer, a Scalar, a TensorMap, a tuple (named or not) of arguments, or a constant. Constants are
compiled in, and the rest reach the kernel at run time. Triton specialises on nothing else, so it cannot recompile
because a size happens to be 1 or a multiple of 16.

A tuple that mixes tuples with other arguments must end in a constant. Otherwise Triton 3.6 forgets the constants of
the inner tuples on entering a loop, and reads them as None.
Assigning a tuple to a variable turns its constants into tensors. `len` fails on a tuple with None or a string within.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dnnkit.core.dtypes import UINT8, DType

TRITON_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
TRITON_TYPES |= {"uint8": "u8", "int8": "i8", "int32": "i32", "int64": "i64", "bool": "u8"}

VECTOR_BYTES = 16  # the widest load


@dataclass(frozen=True, slots=True)
class Pointer:
    slot: int  # which of the call's addresses it takes
    dtype: DType
    aligned: bool  # to VECTOR_BYTES

    @property
    def type(self) -> str:
        return f"*{TRITON_TYPES[self.dtype.name]}"

    @property
    def multiple(self) -> int:
        return VECTOR_BYTES if self.aligned else self.dtype.size


@dataclass(frozen=True, slots=True)
class Word(Pointer):
    """64 bits that may differ on every call, such as a seed. They travel in a slot, as an address does."""

    dtype: DType = UINT8
    aligned: bool = False

    @property
    def type(self) -> str:
        return "u64"


@dataclass(frozen=True, slots=True)
class Given(Word):
    """A count or an index that may differ on every launch, as wide as its grid's integers."""

    wide: bool = False

    @property
    def type(self) -> str:
        return "i64" if self.wide else "i32"


@dataclass(frozen=True, slots=True)
class Scalar:
    type: str  # i32, i64, fp32 or fp64
    value: float
    multiple: int = 1  # a divisor that the compiler may rely on


@dataclass(frozen=True, slots=True)
class TensorMap:
    """An array as Hopper's copy engine sees it, outermost dimension first.

    One copy moves a box of it. Outside the array a copy reads zeros and writes nothing. The kernel knows only the
    box's last extent and its number of rows, so boxes of other proportions need no new kernel.
    """

    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes; the last is the size of an element
    box: tuple[int, ...]  # the elements that one copy moves along each dimension
    spacing: tuple[int, ...]  # the distances between them
    type: str  # as Gluon spells it
    multiple: int = 1


Runtime = Pointer | Scalar | TensorMap


def real(value: float, dtype: DType) -> Scalar:
    """A run-time number in the type that sums of `dtype` are kept in."""
    return Scalar(TRITON_TYPES[dtype.accumulator.name], value)


def leaves(argument: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Everything within nested tuples, in order, each with the indices that lead to it."""
    if isinstance(argument, tuple):
        for index, part in enumerate(argument):
            yield from leaves(part, (*path, index))
    else:
        yield path, argument


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    """The same nest of tuples, with `function` applied to everything within."""
    if not isinstance(argument, tuple):
        return function(argument)
    parts = [map_leaves(function, part) for part in argument]
    return type(argument)(*parts) if hasattr(argument, "_fields") else tuple(parts)
