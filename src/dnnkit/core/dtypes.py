"""The element types, independent of any array library."""

import contextlib
import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnkit.core.errors import InvalidArgument
from dnnkit.core.forking import import_module


@functools.cache
def _numpy_bfloat16() -> np.dtype[Any]:
    return np.dtype(import_module("ml_dtypes").bfloat16)


@dataclass(frozen=True, slots=True)
class DType:
    name: str  # as NumPy and PyTorch both spell it
    size: int  # in bytes
    tolerance: float  # the promised relative L2 error against float64; 0 for integers

    def __repr__(self) -> str:
        return self.name

    @property
    def accumulator(self) -> "DType":
        """The type that sums are kept in."""
        return INT32 if self.is_integer else FLOAT64 if self.size == 8 else FLOAT32

    @property
    def is_integer(self) -> bool:
        return "int" in self.name or self.name == "bool"

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest value of an integer type."""
        if self.name == "bool":
            return 0, 1
        lowest = 0 if self.name.startswith("u") else -(1 << 8 * self.size - 1)
        return lowest, lowest + (1 << 8 * self.size) - 1

    @property
    def lowest(self) -> float:
        """The lowest finite value."""
        if self.is_integer:
            return self.limits[0]
        return -(2 - 2.0**-7) * 2.0**127 if self.name == "bfloat16" else float(np.finfo(self.name).min)

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_bfloat16() if self.name == "bfloat16" else np.dtype(self.name)

    @property
    def torch(self) -> Any:
        import torch

        return getattr(torch, self.name)


FLOAT16 = DType("float16", 2, 2 * 2.0**-10)
BFLOAT16 = DType("bfloat16", 2, 2 * 2.0**-7)
FLOAT32 = DType("float32", 4, 2e-5)
FLOAT64 = DType("float64", 8, 1e-12)
UINT8, INT8, INT32 = DType("uint8", 1, 0), DType("int8", 1, 0), DType("int32", 4, 0)
INT16 = DType("int16", 2, 0)  # only inside kernels
INT64, BOOLEAN = DType("int64", 8, 0), DType("bool", 1, 0)  # only for indices and masks

DTYPES = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)}  # those of every primitive
ALL_DTYPES = DTYPES | {dtype.name: dtype for dtype in (UINT8, INT8, INT32)}
ARRAY_DTYPES = ALL_DTYPES | {dtype.name: dtype for dtype in (INT64, BOOLEAN)}


def as_dtype(name: str, value: Any, allowed: Collection[DType]) -> DType:
    """A type as callers spell it: by name, or as NumPy's or PyTorch's."""
    spelling = value.__name__ if isinstance(value, type) and value not in (int, float) else str(value)
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        spelling = str(np.dtype(value)) if isinstance(value, str) else spelling
    dtype = ARRAY_DTYPES.get(spelling.removeprefix("torch."))
    if dtype is None or dtype not in allowed:
        raise InvalidArgument(f"{name} must be one of {', '.join(map(str, allowed))}; got {value!r}")
    return dtype
