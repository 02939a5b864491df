"""The product of a few rows and a matrix, or of a matrix and one column."""

from dataclasses import replace

from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.core.loops import Loop
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu.variant import Variant, on_arrays
from dnnkit.ops.matmul.gpu import packing, rows
from dnnkit.ops.matmul.gpu.operands import arrays_of
from dnnkit.ops.matmul.problem import OUT, A, B, MatmulProblem

MOST_ROWS = 8


def why_not(problem: MatmulProblem, settings: Settings) -> str | None:
    height, width = problem.matrices.rows.size, problem.matrices.columns.size
    if height > MOST_ROWS and width != 1:
        return f"needs at most {MOST_ROWS} rows or a single column, got {height} rows and {width} columns"
    return card_of(problem.out.device).why_not()


def candidates(problem: MatmulProblem, settings: Settings) -> list[Candidate]:
    return packing.offered(problem, settings, _variants)


def _variants(problem: MatmulProblem, card: Card, settings: Settings) -> list[Variant]:
    if problem.matrices.columns.size != 1:
        return rows.variants(problem, card, settings)
    a, b, bias, out = arrays_of(problem)
    return [on_arrays(each, problem, b, a, bias, out) for each in rows.variants(_transposed(problem), card, settings)]


def _transposed(problem: MatmulProblem) -> MatmulProblem:
    """The single column becomes a single row, and its one value of bias serves every column."""
    batch, rows, columns, terms = problem.matrices

    def view(spec: ArraySpec, slot: int, *inner: Loop) -> ArraySpec:
        shape, strides = zip(*((loop.size, loop.strides[slot]) for loop in (*batch, *inner)))
        return replace(spec, shape=shape, strides=strides, packed=False)

    return replace(
        problem,
        a=view(problem.b, B, columns, terms),
        b=view(problem.a, A, terms, rows),
        bias=problem.bias and replace(problem.bias, shape=(rows.size,), strides=(0,)),
        out=view(problem.out, OUT, columns, rows),
    )
