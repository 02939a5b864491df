"""Dropout with a given mask, which is also its gradient: one pass whose speed is that of memory."""

import triton
import triton.language as tl

from dnnkit.backends.gpu import elementwise
from dnnkit.backends.gpu.arguments import Word
from dnnkit.backends.gpu.blend import widened
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.ops.dropout.problem import DropoutProblem


def program(problem: DropoutProblem, card: Card, tiling: elementwise.Tiling) -> Program:
    """Its slots are the problem's arrays, and then the scale."""
    return elementwise.program(card, tiling, _masked, Word(3), (problem.x, problem.mask), problem.out)


@triton.jit
def kept_and_scaled(x: tl.tensor, kept: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`scale` holds the bits of a float64. It selects, so a dropped infinity gives 0."""
    x = widened(x)
    return tl.where(kept, x * scale.to(tl.float64, bitcast=True).to(x.dtype), 0.0)


@triton.jit
def _masked(tiles: tl.tuple, scale: tl.tensor) -> tl.tensor:
    return kept_and_scaled(tiles[0], (tiles[1] != 0) & (scale != 0), scale)
