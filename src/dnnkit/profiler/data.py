"""Test data on the host."""

import numpy as np

from dnnkit.core.arrays import allocator
from dnnkit.core.spec import ArraySpec

# Drawing is slow, so large arrays repeat. The period is prime: no stride, and so no wrong offset, is a multiple of it.
PERIOD = 1_048_573


def empty(spec: ArraySpec) -> np.ndarray:
    """A NumPy array laid out as `spec` says, which starts on a cache line."""
    return allocator(None, spec, spec.order)()


def normal(spec: ArraySpec, random: np.random.Generator, deviation: float = 1.0) -> np.ndarray:
    array = empty(spec)
    memory = array.transpose(spec.order).reshape(-1)
    period = random.normal(0, deviation, min(spec.size, PERIOD)).astype(array.dtype)
    for start in range(0, spec.size, PERIOD):
        memory[start : start + PERIOD] = period[: spec.size - start]
    return array
