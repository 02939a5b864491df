"""The product by tiles, on the tensor cores where the type has any."""

from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.matmul.gpu import hopper, packing, tiles
from dnnkit.ops.matmul.problem import MatmulProblem


def why_not(problem: MatmulProblem, settings: Settings) -> str | None:
    return card_of(problem.out.device).why_not()


def candidates(problem: MatmulProblem, settings: Settings) -> list[Candidate]:
    return packing.offered(problem, settings, variants)


def variants(problem: MatmulProblem, card: Card, settings: Settings) -> list[Variant]:
    return [*tiles.variants(problem, card, settings), *hopper.variants(problem, card, settings)]
