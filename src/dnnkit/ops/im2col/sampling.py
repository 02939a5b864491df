"""What im2col and col2im should give, for as many whole images as are affordable."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnkit.dispatch.verify import COST_OF_A_MOVE, Expectation, affordable, sample_indices
from dnnkit.ops.im2col import reference
from dnnkit.ops.im2col.problem import Col2imProblem, Im2colProblem, Patches


def im2col(problem: Im2colProblem, arrays: Sequence[Any], pad_value: np.ndarray, effort: float) -> Expectation:
    part, images, in_columns = _some_images(problem.patches, effort)
    expected = reference.im2col(replace(problem, patches=part), arrays[0][images], None, pad_value)
    return Expectation(in_columns, expected, tolerance=0)


def col2im(problem: Col2imProblem, arrays: Sequence[Any], parameters: None, effort: float) -> Expectation:
    part, images, in_columns = _some_images(problem.patches, effort)
    return Expectation((images,), reference.col2im(replace(problem, patches=part), arrays[0][in_columns]))


def _some_images(patches: Patches, effort: float) -> tuple[Patches, np.ndarray, tuple[Any, ...]]:
    """Their patches, and where they lie in the batch and in the columns."""
    cost_of_an_image = COST_OF_A_MOVE * patches.positions * patches.taps * patches.channels
    images = sample_indices(patches.batch, affordable(cost_of_an_image, effort))
    rows = np.add.outer(images * patches.positions, np.arange(patches.positions)).reshape(-1)
    part = replace(patches, image_shape=(len(images), *patches.image_shape[1:]))
    return part, images, (slice(None), rows) if patches.order == "gemm" else (images,)
