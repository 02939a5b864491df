"""Convolution with few inputs to each output: depthwise, and small groups."""

from dnnkit.backends.gpu.card import Card
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu import copying, depthwise, directions, plain, small_groups
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.gpu.weight_gradient import depthwise as depthwise_weights
from dnnkit.ops.conv.gpu.weight_gradient import plain as plain_weights
from dnnkit.ops.conv.gpu.weight_gradient import small_groups as small_groups_weights
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.gpu_candidates import why_not as why_not


def candidates(problem: directions.AnyDirection, settings: Settings) -> list[Candidate]:
    return directions.candidates(problem, settings, forward=_forward, weights=_weights, copies=True)


def _forward(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    return [*plain.variants(problem, card), *small_groups.variants(problem, card), *depthwise.variants(problem, card)]


def _weights(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    return [
        *plain_weights.variants(problem, card, settings),
        *_channels_last_weights(problem, card, settings),
        *copying.weights(problem, card, settings, _channels_last_weights),
    ]


def _channels_last_weights(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    return [
        *small_groups_weights.variants(problem, card, settings),
        *depthwise_weights.variants(problem, card, settings),
    ]
