"""The gradient of the data as a product that gives the im2col matrix, which col2im then adds up.

The lanes of the product are the channels under every tap, so an image of three channels fills them, where a phase
would fill three. The matrix's trip through memory bounds the speed. It has the type of the sums.
"""

import math
from dataclasses import replace

from dnnkit.backends.gpu import cost
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.steps import Array
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu import copying, products
from dnnkit.ops.conv.gpu.data_gradient.phases import arrays_of
from dnnkit.ops.conv.gpu.pieces import MOST_PIECES, piece_bytes
from dnnkit.ops.conv.gpu.variant import Recipe, Variant
from dnnkit.ops.conv.gradient_problems import DataGradientProblem, plain_epilogue
from dnnkit.ops.im2col.gpu import gather
from dnnkit.ops.im2col.gpu.layer import layer_arguments
from dnnkit.ops.im2col.problem import Col2imProblem, Patches

_NAME = "columns"


def variants(problem: DataGradientProblem, card: Card, settings: Settings) -> list[Variant]:
    """For zero padding. The pieces are whole images, since the windows of smaller ones would overlap."""
    layer, (dy, w, bias, _, dx) = problem.forward, arrays_of(problem)
    if layer.groups > 1 or bias or problem.epilogue != plain_epilogue(layer.dtype):
        return []
    recipe, rank = Recipe(layer, settings), len(layer.axes)
    copy = recipe.form(_NAME, w.spec.shape, layer.dtype, (*range(1, rank + 2), 0))
    recipe.add(copying.copy(w.spec, copy.spec, card), w, copy, makes_form=True)
    rows = layer.in_channels * layer.taps
    matrix = copy.seen_as((rows, layer.out_channels, *[1] * rank), (layer.out_channels, 1, *[0] * rank))

    image_bytes = rows * math.prod(dy.spec.shape[2:]) * layer.dtype.accumulator.size
    together = min(piece_bytes(recipe.settings) // image_bytes, layer.batch)
    if together * MOST_PIECES < layer.batch:
        return []
    pieces = {}
    for first in range(0, layer.batch, together):
        images = range(layer.batch)[first : first + together]
        source, target = dy.sliced(images), dx.sliced(images)
        if (specs := (source.spec, target.spec)) not in pieces:
            pieces[specs] = _piece(problem, card, recipe.settings, source, matrix, target)
        recipe.add(pieces[specs], source, matrix, target)
    return [recipe.variant(_NAME)]


def _piece(
    problem: DataGradientProblem, card: Card, settings: Settings, dy: Array, matrix: Array, dx: Array
) -> Variant:
    """Takes those three arrays."""
    layer, rows = problem.forward, matrix.spec.shape[0]
    recipe, (batch, _, *sizes) = Recipe(layer, settings), dy.spec.shape
    planes = recipe.scratch((batch, rows, *sizes), layer.dtype.accumulator, tuple(range(len(sizes) + 2)))
    product = products.pointwise(replace(layer, epilogue=problem.epilogue), dy.spec, matrix.spec, planes.spec)
    arrays = Array(dy.spec, 0), Array(matrix.spec, 1), None, None, planes
    recipe.add(products.product(product, card, recipe.settings), *arrays)

    patches = Patches(dx.spec.shape, layer.axes, 1, "unfold")
    columns = planes.seen_as(patches.columns_shape, (rows * patches.positions, patches.positions, 1))
    summing = Col2imProblem(patches, dx.spec, columns.spec)

    def program() -> Program:
        return gather.program(summing, layer_arguments(summing, card))[1]

    seconds = cost.pass_seconds(card, 1.5 * (columns.spec.nbytes + dx.spec.nbytes))
    recipe.add(Variant.on((columns.spec, dx.spec), "col2im", seconds, program), columns, Array(dx.spec, 2))
    return recipe.variant(_NAME)
