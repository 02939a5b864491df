"""The product by tiles, on the tensor cores where the type has any."""

from dnnkit.backends.gpu.card import Card
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.gpu_candidates import why_not as why_not
from dnnkit.ops.matmul.gpu import hopper, packing, tiles
from dnnkit.ops.matmul.problem import MatmulProblem


def candidates(problem: MatmulProblem, settings: Settings) -> list[Candidate]:
    return packing.offered(problem, settings, variants)


def variants(problem: MatmulProblem, card: Card, settings: Settings) -> list[Variant]:
    return [*tiles.variants(problem, card, settings), *hopper.variants(problem, card)]
