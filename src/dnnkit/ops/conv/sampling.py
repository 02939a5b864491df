"""What each direction should give, at as much of its result as is affordable."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, affordable, sample_indices, sample_positions
from dnnkit.ops.conv import gradient_reference, reference
from dnnkit.ops.conv.gradient_problems import BiasGradientProblem, DataGradientProblem, WeightGradientProblem
from dnnkit.ops.conv.problem import ConvProblem

FEWEST_PLANES = 4  # for a gradient that sums over the batch; a plane is one channel of every image


def conv(problem: ConvProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    return at_pixels(problem, problem.out.shape, lambda pixels: reference.conv_at(problem, pixels, *arrays), effort)


def data_gradient(problem: DataGradientProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    def solve(pixels: np.ndarray) -> np.ndarray:
        return gradient_reference.data_gradient_at(problem, pixels, *arrays)

    return at_pixels(problem.forward, problem.out.shape, solve, effort)


def at_pixels(
    forward: ConvProblem, shape: tuple[int, ...], solve: Callable[[np.ndarray], np.ndarray], effort: float
) -> Expectation:
    """Every channel of some pixels of an image of that shape, which is `forward`'s input or its output."""
    batch, channels, *image = shape
    moves = forward.taps * (forward.in_channels + forward.out_channels - channels) + channels
    pixels = sample_positions((batch, *image), affordable(2 * forward.w.size + COST_OF_A_MOVE * moves, effort), effort)
    return Expectation((pixels[0], slice(None), *pixels[1:]), solve(pixels))


def weight_gradient(
    problem: WeightGradientProblem, arrays: Sequence[Any], parameters: None, effort: float
) -> Expectation:
    """Every tap, for some pairs of an output and an input."""
    forward = problem.forward
    planes = max(FEWEST_PLANES, affordable(COST_OF_A_MOVE * forward.pixels * forward.taps, effort))
    inputs = sample_indices(forward.group_inputs, planes if forward.groups == 1 else math.isqrt(planes))
    groups = sample_indices(forward.groups, planes // len(inputs))
    outputs = sample_indices(forward.group_outputs, 2 * planes // len(groups))
    expected = gradient_reference.weight_gradient_at(problem, (groups, outputs, inputs), *arrays)
    return Expectation(((groups[:, None] * forward.group_outputs + outputs)[..., None], inputs), expected)


def transposed_weight_gradient(
    problem: WeightGradientProblem, arrays: Sequence[Any], parameters: None, effort: float
) -> Expectation:
    dy, x, out = arrays
    return weight_gradient(problem, (x, dy, out), parameters, effort)


def bias_gradient(problem: BiasGradientProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    (dy, out), count = arrays, problem.out.size
    channels = sample_indices(count, max(FEWEST_PLANES, affordable(COST_OF_A_MOVE * dy[:, :1].size, effort)))
    old = None if out is None else out[channels]
    return Expectation((channels,), gradient_reference.bias_gradient(problem, dy[:, channels], old))
