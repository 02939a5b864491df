"""Activations and their gradients on a GPU: one pass whose speed is that of memory."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import elementwise
from dnnkit.backends.gpu.activation import activate, kernel_activation, slope, slope_from_output
from dnnkit.backends.gpu.blend import blend_of, widened
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.ops import gpu_candidates
from dnnkit.ops.activation.problem import ActivationProblem
from dnnkit.ops.gpu_candidates import Variant


class Numbers(NamedTuple):
    activation: Any
    propagate_nan: Any
    from_output: Any
    has_flats: Any


def variants(problem: ActivationProblem, card: Card) -> list[Variant]:
    return gpu_candidates.tilings(_programs, problem, card)


why_not, candidates = gpu_candidates.why_not, functools.partial(gpu_candidates.candidates, variants)


def _programs(problem: ActivationProblem, card: Card, tiling: elementwise.Tiling) -> list[Program]:
    *inputs, out = problem.arrays
    activation = kernel_activation(problem.activation, problem.epilogue.power_floor, out.dtype)
    numbers = Numbers(activation, problem.propagate_nan, problem.from_output, problem.activation.has_flats)
    function = _backward if problem.dy else _forward
    return [elementwise.program(card, tiling, function, numbers, inputs, out, blend_of(problem.epilogue, out.dtype))]


@triton.jit
def _forward(tiles: tl.tuple, numbers: Numbers) -> tl.tensor:
    x = widened(tiles[0])
    return activate(x if numbers.propagate_nan else tl.where(x == x, x, 0.0), numbers.activation)


@triton.jit
def _backward(tiles: tl.tuple, numbers: Numbers) -> tl.tensor:
    dy, x = widened(tiles[0]), widened(tiles[1])
    factor = slope_from_output(x, numbers.activation) if numbers.from_output else slope(x, numbers.activation)
    return tl.where(factor == 0, 0.0, dy * factor) if numbers.has_flats else dy * factor
