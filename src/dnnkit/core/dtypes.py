"""The element types, independent of any array library."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class DType:
    name: str  # as NumPy and PyTorch both spell it
    size: int  # in bytes
    tolerance: float  # the promised relative L2 error against float64

    def __repr__(self) -> str:
        return self.name

    @property
    def accumulator(self) -> "DType":
        """The type that sums are kept in."""
        return FLOAT64 if self.size == 8 else FLOAT32

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bfloat16":
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self.name)

    @property
    def torch(self) -> Any:
        import torch

        return getattr(torch, self.name)


FLOAT16 = DType("float16", 2, 2 * 2.0**-10)
BFLOAT16 = DType("bfloat16", 2, 2 * 2.0**-7)
FLOAT32 = DType("float32", 4, 2e-5)
FLOAT64 = DType("float64", 8, 1e-12)

DTYPES = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)}
