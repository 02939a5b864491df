"""The products that lie outside the loop over time, each on a whole block of steps."""

import functools
from dataclasses import replace
from typing import Any

from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.steps import Array
from dnnkit.core.dtypes import UINT8
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu.variant import Recipe, Variant, cheapest
from dnnkit.ops.matmul.gpu import gemm, gemv, rows, tiles
from dnnkit.ops.matmul.gpu.operands import Varying
from dnnkit.ops.matmul.problem import MatmulProblem
from dnnkit.ops.rnn.gpu.slots import FORWARD_ROWS, Call


def planes(table: Array, direction: int, taken: range) -> Array:
    """Some planes of a table, as a matrix."""
    part = table.sliced(None, range(direction, direction + 1), taken)
    return part.seen_as((part.spec.shape[0], len(taken) * part.spec.shape[3]), (part.spec.steps[0], 1))


def transposed(matrix: Array) -> Array:
    return matrix.seen_as(matrix.spec.shape[::-1], matrix.spec.steps[::-1])


def in_parts(matrix: Array, count: int = 1) -> Array:
    """With dimensions row, part, feature."""
    (height, width), (row_step, _) = matrix.spec.shape, matrix.spec.steps
    return matrix.seen_as((height, count, width // count), (row_step, width // count, 1))


def as_matrix(call: Call, sequence: Array, layer: int) -> Array | None:
    """A layer's input, or its gradient, if it lies as the tables' rows do and nothing drops out of it."""
    problem, (_, batch, features) = call.problem, sequence.spec.shape
    by_time, by_sequence, by_feature = sequence.spec.steps
    if problem.ragged or call.block < problem.steps or (problem.drops and layer):
        return None
    if min(problem.steps, batch) > 1 and by_time != batch * by_sequence:
        return None
    return sequence.seen_as((problem.steps * batch, features), (by_sequence or by_time, by_feature))


def product(
    call: Call, taken: int, a: Array, b: Array, out: Array, *, steps_are: str, direction: int = 0, adds: bool = False
) -> Variant:
    """`taken` bytes of scratch are in use. The block's steps are the product's "rows" or its "terms"."""
    epilogue = Epilogue.parse(None, (1, int(adds)), a.spec.dtype, has_out=True)
    fields: dict[str, Any] = {"a": a.spec, "b": replace(b.spec, packed=False), "bias": None, "out": out.spec}
    problem = MatmulProblem(**fields, epilogue=epilogue)
    if call.problem.ragged or call.block < call.problem.steps:
        problem = Varying(**fields, epilogue=epilogue, dimension=steps_are, place=FORWARD_ROWS + direction)
    recipe = Recipe(problem, call.settings)
    recipe.scratch((taken,), UINT8)
    if out.spec.size:
        recipe.add(_best(problem, call.card, recipe.settings), a, b, None, out)
    return recipe.variant("product")


@functools.lru_cache(maxsize=64)  # Every tile of the time loop is costed with the same products.
def _best(problem: MatmulProblem, card: Card, settings: Settings) -> Variant:
    found = (tiles if isinstance(problem, Varying) else gemm).variants(problem, card, settings)
    if problem.matrices.rows.size <= gemv.MOST_ROWS:
        found += rows.variants(problem, card, settings)
    return cheapest(found, settings)
