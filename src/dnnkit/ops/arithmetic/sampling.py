"""Values to check arithmetic on, and what it should give on a sample of a large result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch import data
from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, expect_on_slices
from dnnkit.ops.arithmetic import reference
from dnnkit.ops.arithmetic.codings import Coding
from dnnkit.ops.arithmetic.problem import ArithmeticProblem, PairProblem, QuantizedAddProblem
from dnnkit.ops.codes import tolerated_steps


def draw_a(problem: ArithmeticProblem, random: np.random.Generator) -> np.ndarray:
    return _drawn(problem.a, random, positive=problem.operation == "power")


def draw_b(problem: ArithmeticProblem, random: np.random.Generator) -> np.ndarray:
    return _drawn(problem.b, random, positive=problem.operation == "divide" and not problem.b.dtype.is_integer)


def _drawn(spec: ArraySpec, random: np.random.Generator, *, positive: bool) -> np.ndarray:
    values = data.typical(spec, random)
    return 0.5 + np.abs(values) if positive else values


def expect(problem: ArithmeticProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    return _on_slices(reference.arithmetic, problem, arrays, effort)


def expect_codes(
    problem: QuantizedAddProblem, arrays: Sequence[Any], codings: Sequence[Coding], effort: float
) -> Expectation:
    expectation = _on_slices(functools.partial(reference.quantized_add, codings=codings), problem, arrays, effort)
    return replace(expectation, tolerance=tolerated_steps(problem.epilogue.activation))


def _on_slices(
    solve: Callable[..., np.ndarray], problem: PairProblem, arrays: Sequence[Any], effort: float
) -> Expectation:
    a, b = np.broadcast_arrays(*arrays[:2])
    return expect_on_slices(solve, problem, (a, b, None), range(a.ndim), 20 * COST_OF_A_MOVE, effort)
