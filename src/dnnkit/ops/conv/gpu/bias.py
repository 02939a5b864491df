"""The gradient of a bias, which is that of a depthwise weight whose input is 1 everywhere."""

from dataclasses import replace

from dnnkit.backends.gpu.card import card_of
from dnnkit.backends.gpu.steps import Array, in_slots
from dnnkit.core.geometry import Axis
from dnnkit.core.loops import Loop, merged
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu.binding import as_candidate
from dnnkit.ops.conv.gpu.variant import on_arrays
from dnnkit.ops.conv.gpu.weight_gradient import plain
from dnnkit.ops.conv.gradient_problems import BiasGradientProblem
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.gpu_candidates import why_not as why_not


def candidates(problem: BiasGradientProblem, settings: Settings) -> list[Candidate]:
    card, layer = card_of(problem.out.device), _as_layer(problem)
    dy, dbias = in_slots((layer.out, layer.w))
    variants = plain.variants(layer, card, settings, ones=True)
    found = [on_arrays(each, layer, dy, dbias, None, None, dy) for each in variants]
    return [as_candidate(each, problem, card, settings) for each in found]


def _as_layer(problem: BiasGradientProblem) -> ConvProblem:
    """With as few spatial axes as the strides allow, since each costs a division for every pixel."""
    dy, channels = problem.dy, problem.dy.shape[1]
    loops = merged(Loop(size, (stride,)) for d, (size, stride) in enumerate(zip(dy.shape, dy.strides)) if d != 1)
    if not dy.size:
        loops = [Loop(0, (0,)), Loop(1, (0,))]
    outer, *inner = [Loop(1, (0,))] * (2 - len(loops)) + loops
    image = replace(
        dy,
        shape=(outer.size, channels, *(loop.size for loop in inner)),
        strides=(outer.strides[0], dy.strides[1], *(loop.strides[0] for loop in inner)),
    )
    w = Array(problem.out, 1).seen_as((channels, 1, *[1] * len(inner)), (*problem.out.steps, 0, *[0] * len(inner)))
    return ConvProblem(
        x=image,
        w=w.spec,
        bias=None,
        residual=None,
        out=image,
        axes=tuple(Axis(loop.size) for loop in inner),
        groups=channels,
        padding_mode="zeros",
        epilogue=problem.epilogue,
    )
