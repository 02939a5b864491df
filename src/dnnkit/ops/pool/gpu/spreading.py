"""The gradient of global pooling, which spreads one value over each plane. Writing `dx` bounds the speed."""

import math

import triton
import triton.language as tl

from dnnkit.backends.gpu import elementwise
from dnnkit.backends.gpu.arguments import real
from dnnkit.backends.gpu.blend import blend_of, widened
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.core.spec import dense_strides
from dnnkit.ops.pool.gpu import reductions
from dnnkit.ops.pool.problem import PoolProblem


def programs(problem: PoolProblem, card: Card, tiling: elementwise.Tiling) -> list[Program]:
    """An axis of one cell has stride 0, so `dy` and the indices already repeat over the plane."""
    dy, dx, plane = problem.pooled, problem.image, problem.image.shape[2:]
    blend, weight = blend_of(problem.epilogue, dx.dtype), real(1 / math.prod(plane), dx.dtype)
    if problem.indices is None:
        return [elementwise.program(card, tiling, _shared_out, weight, [dy], dx, blend)]
    cells = 0, 0, *dense_strides(plane, tuple(range(len(plane))), 1)
    return [elementwise.program(card, tiling, _routed, None, [dy, problem.indices, cells], dx, blend)]


@triton.jit
def _shared_out(tiles: tl.tuple, weight: tl.tensor) -> tl.tensor:
    return widened(tiles[0]) * weight


@triton.jit
def _routed(tiles: tl.tuple, _: None) -> tl.tensor:
    dy, chosen, cell = tiles
    return tl.where(reductions.narrowed(chosen, cell) == cell, widened(dy), 0.0)
