"""Integer convolution in two launches: one stores the whole im2col matrix, and one multiplies it."""

from dnnkit.backends.gpu.card import card_of
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.gpu_candidates import why_not as why_not
from dnnkit.ops.quantized.gpu import gather, plain
from dnnkit.ops.quantized.gpu.variant import as_candidate
from dnnkit.ops.quantized.problem import QuantizedProblem


def candidates(problem: QuantizedProblem, settings: Settings) -> list[Candidate]:
    card = card_of(problem.out.device)
    kernel = gather if problem.accumulate == "int32" else plain
    return [as_candidate(each, problem, card, settings) for each in kernel.variants(problem, card, stored=True)]
