"""Integer convolution with few inputs to each output: depthwise, and small groups."""

from dnnkit.backends.gpu.card import card_of
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.gpu_candidates import why_not as why_not
from dnnkit.ops.quantized.gpu import plain, small_groups
from dnnkit.ops.quantized.gpu.variant import as_candidate
from dnnkit.ops.quantized.problem import QuantizedProblem


def candidates(problem: QuantizedProblem, settings: Settings) -> list[Candidate]:
    card = card_of(problem.out.device)
    variants = plain.variants(problem, card)
    if problem.accumulate == "int32":
        variants += small_groups.variants(problem, card)
    return [as_candidate(each, problem, card, settings) for each in variants]
