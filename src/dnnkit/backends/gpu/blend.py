"""A result's way out of a kernel that has no other epilogue: out = alpha * result + beta * out."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import nest
from dnnkit.backends.gpu.arguments import real
from dnnkit.backends.gpu.nest import Matrix
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.epilogue import Epilogue


class Blend(NamedTuple):
    alpha: Any
    beta: Any
    scales: Any  # whether alpha is other than 1
    reads: Any  # whether beta is other than 0


def blend_of(epilogue: Epilogue, dtype: DType) -> Blend:
    alpha, beta = (real(value, FLOAT32 if dtype.is_integer else dtype) for value in (epilogue.alpha, epilogue.beta))
    return Blend(alpha, beta, epilogue.alpha != 1, epilogue.beta != 0)


@triton.jit
def widened(stored: tl.tensor) -> tl.tensor:
    """In the type that sums are kept in."""
    return stored.to(tl.int32 if stored.dtype.is_int() else tl.float64 if stored.dtype == tl.float64 else tl.float32)


@triton.jit
def store_blended(
    blend: Blend, out: Matrix, offsets: tl.tensor, result: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr = None
) -> None:
    """`blend` may be None."""
    if blend is not None:
        if blend.scales:
            result *= blend.alpha
        if blend.reads:
            result += blend.beta * widened(nest.load(out, offsets, mask))
    nest.store(out, offsets, result, mask, POLICY)
