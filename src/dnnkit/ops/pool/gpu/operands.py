"""A pooling's arrays as the kernels built on blocks.py see them."""

import math
from collections.abc import Sequence
from typing import Any

from dnnkit.backends.gpu.blend import blend_of
from dnnkit.backends.gpu.blocks import Blocks, Layout, Reach
from dnnkit.backends.gpu.card import Card
from dnnkit.ops.pool.problem import PoolProblem

OUT, SOURCE, INDICES = range(3)  # their places in the layout


def layout_of(problem: PoolProblem, card: Card) -> Layout:
    specs = problem.out, problem.source, problem.indices
    return Layout([spec for spec in specs if spec], range(2, len(problem.image.shape)), card)


def slots(problem: PoolProblem) -> tuple[int, int]:
    """Those of out and of the indices. The source's is 0."""
    return (2, 1) if problem.backward and problem.indices else (1, 2)


def arguments(problem: PoolProblem, blocks: Blocks, source: Sequence[Reach]) -> dict[str, Any]:
    """`cells` gives the flat index of each cell of the image, and counts the cropped ones as outside."""
    out, indices = slots(problem)
    image, pooled = (blocks.own, source) if problem.backward else (source, blocks.own)
    plane = [math.prod(each.size for each in problem.axes[axis + 1 :]) for axis in range(len(problem.axes))]
    return {
        "source": blocks.patch(SOURCE, 0, source),
        "out": blocks.patch(OUT, out, blocks.own),
        "indices": blocks.patch(INDICES, indices, pooled) if problem.indices else None,
        "cells": blocks.numbering(plane, [reach._replace(end=each.end) for reach, each in zip(image, problem.axes)]),
        "blend": blend_of(problem.epilogue, problem.out.dtype),
    }
