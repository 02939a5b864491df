"""From an algorithm's variants to its candidates, in whichever direction a problem asks for."""

import functools
from dataclasses import replace

from dnnkit.backends.gpu.card import card_of
from dnnkit.backends.gpu.steps import in_slots
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu import copying, plain
from dnnkit.ops.conv.gpu.binding import as_candidate
from dnnkit.ops.conv.gpu.data_gradient import folding, phases
from dnnkit.ops.conv.gpu.variant import Variants, on_arrays
from dnnkit.ops.conv.gpu.weight_gradient import plain as plain_weights
from dnnkit.ops.conv.gradient_problems import DataGradientProblem, WeightGradientProblem
from dnnkit.ops.conv.problem import ConvProblem

AnyDirection = ConvProblem | DataGradientProblem | WeightGradientProblem


def forward_of(problem: AnyDirection) -> ConvProblem:
    return problem if isinstance(problem, ConvProblem) else problem.forward


def candidates(
    problem: AnyDirection,
    settings: Settings,
    *,
    forward: Variants,
    weights: Variants,
    data: folding.DataVariants | None = None,
    copies: bool = False,
) -> list[Candidate]:
    """The gradient of the data takes `forward` on each phase, unless `data` is given.

    With `copies`, those two directions are also offered on channels-last copies of their images.
    """
    card, layer = card_of(problem.out.device), forward_of(problem)
    if isinstance(problem, WeightGradientProblem):
        layer = replace(layer, epilogue=problem.epilogue)
        # With an empty batch there is nothing to multiply, and any kernel stores zeros.
        found = (weights if layer.pixels else plain_weights.variants)(layer, card, settings)
        dy, x, dw = in_slots((layer.out, layer.x, layer.w))  # the order of the call's arrays
        found = [on_arrays(each, layer, x, dw, None, None, dy) for each in found]
    elif not layer.pixels:
        found = plain.variants(layer, card)  # which the dispatcher never builds
    elif isinstance(problem, DataGradientProblem):
        kernels = functools.partial(
            folding.variants, with_zeros=data or functools.partial(phases.variants, forward=forward)
        )
        found = kernels(problem, card, settings) + (copying.data(problem, card, settings, kernels) if copies else [])
    else:
        found = forward(problem, card, settings) + (copying.forward(problem, card, settings, forward) if copies else [])
    return [as_candidate(each, problem, card, settings) for each in found]
