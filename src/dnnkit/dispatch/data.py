"""Test data on the host."""

import numpy as np

from dnnkit.core import checks
from dnnkit.core.arrays import aligned_bytes, allocator
from dnnkit.core.dtypes import INT16, DType
from dnnkit.core.spec import ArraySpec, Device, channels_last_order

LAYOUTS = ("channels_last", "contiguous")

# Drawing is slow, so large arrays repeat. The period is prime: no stride, and so no wrong offset, is a multiple of it.
PERIOD = 1_048_573


def empty(spec: ArraySpec) -> np.ndarray:
    """A NumPy array laid out as `spec` says, which starts on a cache line."""
    return strided(spec) if spec.has_gaps else allocator(None, spec, spec.order)()


def strided(spec: ArraySpec) -> np.ndarray:
    """With exactly its strides, and uninitialised. Gaps are never touched, so they take no memory."""
    low, high = spec.span
    return np.ndarray(spec.shape, spec.dtype.numpy, aligned_bytes(high - low), -low, spec.strides)


def laid_out(shape: tuple[int, ...], layout: str, dtype: DType, device: Device) -> ArraySpec:
    contiguous = checks.one_of("layout", layout, LAYOUTS) == "contiguous"
    return ArraySpec.dense(
        shape, tuple(range(len(shape))) if contiguous else channels_last_order(len(shape)), dtype, device
    )


def normal(spec: ArraySpec, random: np.random.Generator, deviation: float = 1.0) -> np.ndarray:
    return _repeated(spec, random.normal(0, deviation, min(spec.size, PERIOD)))


def codes(spec: ArraySpec, random: np.random.Generator, limits: tuple[int, int] | None = None) -> np.ndarray:
    """Integers from the lowest to the highest of `limits`, by default those of the type."""
    return _repeated(spec, random.integers(*(limits or spec.dtype.limits), min(spec.size, PERIOD), endpoint=True))


def typical(spec: ArraySpec, random: np.random.Generator) -> np.ndarray:
    return codes(spec, random, typical_limits(spec.dtype)) if spec.dtype.is_integer else normal(spec, random)


def typical_limits(dtype: DType) -> tuple[int, int]:
    """Every 8-bit code, or wider codes that float32 can tell apart."""
    return (INT16 if dtype.size > 2 else dtype).limits


def _repeated(spec: ArraySpec, values: np.ndarray) -> np.ndarray:
    array = allocator(None, spec, spec.order)()
    memory, period = array.transpose(spec.order).reshape(-1), values.astype(array.dtype)
    for start in range(0, spec.size, PERIOD):
        memory[start : start + PERIOD] = period[: spec.size - start]
    return array
