"""Convolution with few inputs to each output: depthwise, and small groups."""

from dnnkit.backends.gpu.card import card_of
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu import plain, small_groups
from dnnkit.ops.conv.gpu.variant import reading_weights_in_place
from dnnkit.ops.conv.problem import ConvProblem


def why_not(problem: ConvProblem, settings: Settings) -> str | None:
    return card_of(problem.out.device).why_not()


def candidates(problem: ConvProblem, settings: Settings) -> list[Candidate]:
    card = card_of(problem.out.device)
    variants = [*plain.variants(problem, card), *small_groups.variants(problem, card)]
    return [reading_weights_in_place(each, problem, card, settings) for each in variants]
