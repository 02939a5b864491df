"""LRN's arithmetic for one cell, once its window's sums are known."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import maths
from dnnkit.backends.gpu.arguments import real
from dnnkit.backends.gpu.card import Card
from dnnkit.ops.lrn.problem import LrnProblem

_MOST_QUICK_BETA = 4  # The hardware's logarithm is off by up to 2 ** -22, which beta multiplies.


class Numbers(NamedTuple):
    k: Any
    scale: Any
    exponent: Any
    coupling: Any  # of a cell's gradient to those of the cells whose windows hold it
    quick: Any  # whether to use NVIDIA's logarithm, which is one instruction in place of 30
    constant: Any  # whether the exponent is 0, which gives 1 even for an infinite base


def numbers_of(problem: LrnProblem, card: Card) -> Numbers:
    dtype = problem.x.dtype
    values = problem.k, problem.scale, -problem.beta, -2 * problem.scale * problem.beta
    quick = card.runs_ptx and dtype.size < 8 and abs(problem.beta) <= _MOST_QUICK_BETA
    return Numbers._make((*(real(value, dtype) for value in values), quick, problem.beta == 0))


@triton.jit
def factor(squares: tl.tensor, numbers: Numbers) -> tl.tensor:
    """base ** -beta."""
    base = numbers.k + numbers.scale * squares
    if numbers.constant:
        power = tl.zeros_like(base) + 1
    elif numbers.quick:
        logarithm = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [base], tl.float32, True, 1)
        power = tl.exp2(numbers.exponent * logarithm)
    else:
        power = maths.exp(numbers.exponent * maths.log(base))
    return power


@triton.jit
def gradients(dy: tl.tensor, x: tl.tensor, squares: tl.tensor, numbers: Numbers) -> tl.tuple:
    """A cell's own share of its gradient, and its term in those of its window."""
    direct, root = dy * factor(squares, numbers), tl.rsqrt(numbers.k + numbers.scale * squares)
    return direct, direct * (x * root) * root


@triton.jit
def gradient(direct: tl.tensor, x: tl.tensor, terms: tl.tensor, numbers: Numbers) -> tl.tensor:
    return direct + numbers.coupling * x * terms
