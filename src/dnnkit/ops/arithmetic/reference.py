"""Arithmetic on two arrays, and the addition of codes, in plain NumPy."""

from collections.abc import Callable, Sequence

import numpy as np

from dnnkit.ops.arithmetic.codings import Coding
from dnnkit.ops.arithmetic.problem import ArithmeticProblem, PairProblem, QuantizedAddProblem
from dnnkit.ops.codes import to_codes


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b  # NumPy gives 0 for a divisor of 0, and wraps the lowest integer over -1.


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NumPy takes a square root for an exponent of 0.5, which differs from C at -0 and at minus infinity."""
    base = np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), a)
    return np.power(base.astype(np.float64), b.astype(np.float64)).astype(a.dtype)


_OPERATIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "power": _power,
    "prelu": lambda a, b: np.where(a > 0, a, a * b),
}


def arithmetic(problem: ArithmeticProblem, a: np.ndarray, b: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    operation, dtype = _OPERATIONS[problem.operation], problem.out.dtype
    with np.errstate(all="ignore"):
        if dtype.is_integer:
            return operation(a, b)
        return _activated(problem, operation(a.astype(dtype.accumulator.numpy), b.astype(dtype.accumulator.numpy)))


def quantized_add(
    problem: QuantizedAddProblem, a: np.ndarray, b: np.ndarray, out: np.ndarray | None, codings: Sequence[Coding]
) -> np.ndarray:
    *inputs, result = codings
    with np.errstate(all="ignore"):
        a, b = ((codes.astype(np.float32) - each.zero_point) * each.scale for codes, each in zip((a, b), inputs))
        return to_codes(_activated(problem, a + b) / result.scale, result.zero_point, problem.out.dtype)


def _activated(problem: PairProblem, x: np.ndarray) -> np.ndarray:
    return problem.epilogue.reference(x.astype(np.float64), None).astype(x.dtype)
