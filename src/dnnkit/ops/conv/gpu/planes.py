"""Pointwise layers on planar images. Each plane is one run of memory, so vectors can follow the pixels."""

import math
from typing import Any

from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.layer import IMAGES, flattened
from dnnkit.ops.conv.problem import ConvProblem


def merged(problem: ConvProblem) -> ConvProblem:
    """With one spatial axis, if that gives an image such vectors. Otherwise it is unchanged."""
    found = flattened(problem, keeps_batch=True)
    return found if widest(found) > 1 else problem


def vector_length(problem: ConvProblem, image: ArraySpec | None) -> int:
    """The pixels in one load."""
    if not (image and image.aligned and len(problem.axes) == 1 and image.steps[2] == 1 and problem.is_pointwise):
        return 1
    length = math.gcd(VECTOR_BYTES // image.dtype.size, image.shape[2], *image.steps[:2])
    return length if 2 * length * image.dtype.size >= VECTOR_BYTES else 1


def widest(problem: ConvProblem) -> int:
    return max(vector_length(problem, getattr(problem, name)) for name in IMAGES)


def suffix(problem: ConvProblem) -> str:
    """Of a variant's name."""
    return f" by {widest(problem)} pixels" if widest(problem) > 1 else ""


def promised(arguments: dict[str, Any], problem: ConvProblem) -> dict[str, Any]:
    """Those of `layer_arguments`, with the divisors from which Triton finds the vectors."""
    if (length := widest(problem)) == 1:
        return arguments
    integer, layer = arguments["grid"].integer, arguments["layer"]
    views = {
        name: getattr(layer, name)._replace(
            outer_step=integer(spec.steps[0], own), channel_step=integer(spec.steps[1], own), steps=(1,), vectors=True
        )
        for name in IMAGES
        if (own := vector_length(problem, spec := getattr(problem, name))) > 1
    }
    axis = layer.axes[0]._replace(output=integer(problem.axes[0].output, length), before=0)
    return arguments | {"layer": layer._replace(axes=(axis,), pixels=integer(problem.pixels, length), **views)}
