"""The form of a packed `b`: each column lies in one piece, as the tensor cores and a single row both read it best."""

from collections.abc import Callable
from dataclasses import replace

from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu.binding import as_candidate
from dnnkit.ops.conv.gpu.variant import Recipe, Variant
from dnnkit.ops.conv.gradient_problems import plain_epilogue
from dnnkit.ops.matmul.gpu.operands import arrays_of
from dnnkit.ops.matmul.gpu.splits import merging
from dnnkit.ops.matmul.problem import MatmulProblem

Variants = Callable[[MatmulProblem, Card, Settings], list[Variant]]


def offered(problem: MatmulProblem, settings: Settings, variants: Variants) -> list[Candidate]:
    """Those variants, on the form of `b` if it has one."""
    card, b = card_of(problem.out.device), problem.b
    if not b.packed or len(b.shape) == 1 or not b.size or b.is_unit_stride(-2):
        return [as_candidate(variant, problem, card, settings) for variant in variants(problem, card, settings)]

    (a, snapshot, bias, out), rank = arrays_of(problem), len(b.shape)
    layout = "columns", b.shape, b.dtype, (*range(rank - 2), rank - 1, rank - 2)
    columns = Recipe(problem, settings).form(*layout).spec
    copy = MatmulProblem(a=b, b=b, bias=None, out=columns, epilogue=plain_epilogue(b.dtype))
    found = []
    for variant in variants(replace(problem, b=columns), card, settings):
        recipe = Recipe(problem, settings)
        form = recipe.form(*layout)
        recipe.add(merging(copy, card, b), snapshot, None, None, form, makes_form=True)
        recipe.add(variant, a, form, bias, out)
        found.append(as_candidate(recipe.variant(variant.name), problem, card, settings))
    return found
