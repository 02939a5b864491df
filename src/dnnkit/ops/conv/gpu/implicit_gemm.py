"""Convolution as a matrix product with the im2col matrix, which is never stored."""

from dnnkit.backends.gpu.card import Card
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu import copying, directions, filters, gather, hopper, stem
from dnnkit.ops.conv.gpu.data_gradient import phases
from dnnkit.ops.conv.gpu.data_gradient import stem as stem_data
from dnnkit.ops.conv.gpu.layer import flattened
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.gpu.weight_gradient import gather as gather_weights
from dnnkit.ops.conv.gpu.weight_gradient import hopper as hopper_weights
from dnnkit.ops.conv.gpu.weight_gradient import stem as stem_weights
from dnnkit.ops.conv.gradient_problems import DataGradientProblem
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.gpu_candidates import why_not as why_not


def candidates(problem: directions.AnyDirection, settings: Settings) -> list[Candidate]:
    return directions.candidates(problem, settings, forward=_forward, weights=_weights, data=_data, copies=True)


def _forward(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    found = _reading_weights_in_place(problem, card, settings)
    if not (problem.w.packed or filters.lie_well(problem.w)):
        found += filters.copying(problem, card, settings, _reading_weights_in_place)
    return found


def _reading_weights_in_place(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    problem = flattened(problem)
    found = [*gather.variants(problem, card, settings), *hopper.variants(problem, card), *stem.variants(problem, card)]
    return found + gather.split_variants(problem, card, settings)


def _data(problem: DataGradientProblem, card: Card, settings: Settings) -> list[Variant]:
    return [*phases.variants(problem, card, settings, _forward), *stem_data.variants(problem, card)]


def _weights(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    found = _reading_images_in_place(problem, card, settings)
    return found + copying.weights(problem, card, settings, _reading_images_in_place)


def _reading_images_in_place(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    flat = flattened(problem)
    found = [*gather_weights.variants(flat, card, settings), *hopper_weights.variants(flat, card, settings)]
    return found + stem_weights.variants(problem, card, settings)
