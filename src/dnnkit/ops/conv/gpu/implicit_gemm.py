"""Convolution as a matrix product whose left operand, the im2col matrix, is never stored."""

from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu import gather, hopper, stem
from dnnkit.ops.conv.gpu.layer import flattened
from dnnkit.ops.conv.gpu.variant import Variant, copying_weights, reading_weights_in_place, with_channels_last_weights
from dnnkit.ops.conv.problem import ConvProblem


def why_not(problem: ConvProblem, settings: Settings) -> str | None:
    return card_of(problem.out.device).why_not()


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    card = card_of(problem.out.device)
    found = [reading_weights_in_place(each, problem, card, settings) for each in _variants(problem, card, settings)]
    if not (problem.w.is_channels_last and problem.w.aligned):
        faster = _variants(with_channels_last_weights(problem), card, settings)
        found += [copying_weights(each, problem, card, settings) for each in faster]
    return found


def _variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    problem = flattened(problem)
    return [*gather.variants(problem, card, settings), *hopper.variants(problem, card), *stem.variants(problem, card)]
