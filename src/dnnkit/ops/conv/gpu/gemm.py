"""Convolution as a matrix product with the im2col matrix, which is stored a piece at a time.

Writing and reading that matrix bounds the speed. In return the product gets whole vectors and needs no padding,
whatever the layout, the channels and the padding mode of the image. The gradient of the data can also go the other way,
through col2im.
"""

from dataclasses import replace

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.steps import Array
from dnnkit.backends.gpu.walk import Walk, begin_tile, pixel_of, walk_of
from dnnkit.backends.gpu.window import split_tap, under_tap
from dnnkit.core.integers import round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import channels_last_order, dense_strides
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu import directions, filters, products
from dnnkit.ops.conv.gpu.boxes import DEPTH
from dnnkit.ops.conv.gpu.data_gradient import columns, phases
from dnnkit.ops.conv.gpu.layer import Layer, Phase, W, X, arrays_of, layer_arguments, read_forwards
from dnnkit.ops.conv.gpu.pieces import in_pieces
from dnnkit.ops.conv.gpu.variant import Recipe, Variant
from dnnkit.ops.conv.gpu.weight_gradient.splits import merging
from dnnkit.ops.conv.gradient_problems import DataGradientProblem, plain_epilogue
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.gpu_candidates import why_not as why_not

_NAME = "patches"


def candidates(problem: directions.AnyDirection, settings: Settings) -> list[Candidate]:
    return directions.candidates(problem, settings, forward=_forward, weights=_weights, data=_data)


def _data(problem: DataGradientProblem, card: Card, settings: Settings) -> list[Variant]:
    return [*phases.variants(problem, card, settings, _forward), *columns.variants(problem, card, settings)]


def _forward(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    recipe, (x, w, *others) = Recipe(problem, settings), arrays_of(problem)
    matrix = recipe.form((_NAME, isinstance(problem, Phase)), _matrix_shape(problem), problem.dtype)
    recipe.add(filters.arranging(problem, card, matrix.spec), matrix, w, makes_form=True)

    def solve(piece: ConvProblem, room: Settings) -> Variant:
        part, arrays = Recipe(piece, room), arrays_of(piece)
        patches = _add_patches(part, piece, card)
        product = products.pointwise(read_forwards(piece), patches.spec, matrix.spec, piece.out)
        part.add(products.product(product, card, part.settings), patches, *arrays[W:])
        return part.variant(_NAME)

    recipe.add(in_pieces(problem, recipe.settings, solve), x, matrix, *others)
    return [recipe.variant(_NAME)]


def _weights(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    recipe, (x, dw, *others) = Recipe(problem, settings), arrays_of(problem)
    sums = recipe.scratch(_matrix_shape(problem), problem.dtype.accumulator)

    def solve(piece: ConvProblem, room: Settings) -> Variant:
        part, arrays = Recipe(piece, room), arrays_of(piece)
        patches = _add_patches(part, piece, card)
        product = products.pointwise(piece, patches.spec, sums.spec, piece.out)
        part.add(products.product_over_pixels(product, card, part.settings), patches, *arrays[W:])
        return part.variant(_NAME)

    unblended = replace(problem, epilogue=plain_epilogue(problem.dtype))
    recipe.add(in_pieces(unblended, recipe.settings, solve, adds=True), x, sums, *others)
    steps = dense_strides(dw.spec.shape, channels_last_order(len(dw.spec.shape)), 1)
    filled = sums.seen_as(dw.spec.shape, (_pitch(problem), *steps[1:]))
    recipe.add(merging(problem, card, filled.spec), filled, dw)
    return [recipe.variant(_NAME)]


def _pitch(problem: ConvProblem) -> int:
    """The columns of a group: whole vectors, or whole steps of the product where that adds little."""
    used = problem.taps * problem.group_inputs
    steps = round_up(used, DEPTH)
    return (
        steps
        if problem.dtype.size == 2 and 2 * steps <= 3 * used
        else round_up(used, VECTOR_BYTES // problem.dtype.size)
    )


def _matrix_shape(problem: ConvProblem) -> tuple[int, ...]:
    return problem.out_channels, _pitch(problem), *[1] * len(problem.axes)


def _add_patches(recipe: Recipe, problem: ConvProblem, card: Card) -> Array:
    """Give the im2col matrix, as an image like the output."""
    shape = problem.batch, problem.groups * _pitch(problem), *problem.out.shape[2:]
    patches = recipe.scratch(shape, problem.dtype)

    def program() -> Program:
        arguments = layer_arguments(problem, card, by_group=True, reach=patches.spec.size)
        arguments["layer"] = arguments["layer"]._replace(w=None, residual=None, out=None, epilogue=None)
        walk, count = walk_of(shape, arguments["grid"])
        arguments |= {"walk": walk, "patches": Pointer(W, problem.dtype, aligned=True)}
        return Program(kernel=_patches, arguments=arguments, count=count, warps=4)

    in_vectors = views.vector_length(problem.x, problem.group_inputs) * problem.dtype.size == VECTOR_BYTES
    seconds = cost.pass_seconds(
        card, problem.x.nbytes + patches.spec.size * (problem.dtype.size + 2 * (not in_vectors))
    )
    recipe.add(Variant.on((problem.x, patches.spec), _NAME, seconds, program), Array(problem.x, X), patches)
    return patches


@triton.jit
def _patches(grid: Grid, layer: Layer, walk: Walk, patches: tl.tensor) -> None:
    PITCH: tl.constexpr = walk.channels // layer.groups
    image, position, column, live = begin_tile(grid, walk)
    group, within = column // PITCH, column % PITCH
    tap, used = split_tap(within // layer.group_inputs, layer.axes), within < layer.taps * layer.group_inputs
    cells, inside = under_tap(layer.x, layer.axes, image, position, tap, live & used)
    channel = group * layer.group_inputs + within % layer.group_inputs
    inputs = views.load(layer.x, cells + channel * layer.x.channel_step, inside)
    tl.store(patches + pixel_of(image, position, walk) * walk.channels + column, inputs, mask=live)
