"""Arithmetic on a GPU: one pass whose speed is that of memory, or for powers that of the float64 units."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import elementwise, maths
from dnnkit.backends.gpu.activation import activate, kernel_activation
from dnnkit.backends.gpu.blend import widened
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.ops import gpu_candidates
from dnnkit.ops.arithmetic.problem import ArithmeticProblem


class Numbers(NamedTuple):
    activation: Any  # None for integers
    operation: Any


def _programs(problem: ArithmeticProblem, card: Card, tiling: elementwise.Tiling) -> list[Program]:
    (*inputs, out), epilogue = problem.arrays, problem.epilogue
    if out.dtype.is_integer:
        function, activation = _on_integers, None
    else:
        function, activation = _on_floats, kernel_activation(epilogue.activation, epilogue.power_floor, out.dtype)
    return [elementwise.program(card, tiling, function, Numbers(activation, problem.operation), inputs, out)]


variants = functools.partial(gpu_candidates.tilings, _programs)
why_not, candidates = gpu_candidates.why_not, functools.partial(gpu_candidates.candidates, variants)


@triton.jit
def _on_floats(tiles: tl.tuple, numbers: Numbers) -> tl.tensor:
    a, b = widened(tiles[0]), widened(tiles[1])
    if numbers.operation == "divide":  # Triton's `/` on float32 is approximate.
        y = a / b if a.dtype == tl.float64 else tl.div_rn(a, b)
    elif numbers.operation == "power":
        y = _power(a.to(tl.float64), b.to(tl.float64)).to(a.dtype)
    elif numbers.operation == "prelu":
        y = tl.where(a > 0, a, a * b)
    else:
        y = _on_any(a, b, numbers.operation)
    return activate(y, numbers.activation)


@triton.jit
def _on_integers(tiles: tl.tuple, numbers: Numbers) -> tl.tensor:
    WHOLE: tl.constexpr = tl.int64 if tiles[0].dtype == tl.int64 else tl.int32
    a, b = tiles[0].to(WHOLE), tiles[1].to(WHOLE)
    if numbers.operation == "divide":
        y = tl.where(b == 0, 0, tl.where(b == -1, 0 - a, a // tl.where((b == 0) | (b == -1), 1, b)))
    else:
        y = _on_any(a, b, numbers.operation)
    return y


@triton.jit
def _on_any(a: tl.tensor, b: tl.tensor, OPERATION: tl.constexpr) -> tl.tensor:
    if OPERATION == "add":
        y = a + b
    elif OPERATION == "subtract":
        y = a - b
    elif OPERATION == "multiply":
        y = a * b
    elif OPERATION == "maximum":
        y = tl.where((a > b) | (a != a), a, b)
    else:
        tl.static_assert(OPERATION == "minimum")
        y = tl.where((a < b) | (a != a), a, b)
    return y


@triton.jit
def _power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """C's `pow`, as exp(y * log|x|). That magnifies the logarithm's rounding, so it takes float64."""
    magnitude = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, maths.exp(y * maths.log(tl.abs(x))))
    is_whole = tl.floor(y) == y
    flips = is_whole & (tl.floor(y * 0.5) != y * 0.5) & (x.to(tl.int64, bitcast=True) < 0)
    signed = magnitude * tl.where(flips, -1.0, 1.0)  # Triton negates by subtracting from 0, which gives no -0.
    return tl.where((x < 0) & (x > float("-inf")) & ~is_whole, float("nan"), signed)
