"""Winograd's minimal filtering, for unit strides and short windows, along one to three axes.

Tiles of the image and the filters are evaluated at a few points. At each point the channels make one matrix product,
and the results are interpolated back. F(4x4, 3x3) so multiplies 36 times where the window would 144 times. The gradient
of the weights evaluates x and dy, and interpolates the window. Values at the points keep the type of the sums and are
multiplied in full, so the products bound the speed of deep layers, and memory that of the rest.
"""

import math
from dataclasses import replace

from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.backends.gpu.steps import Array
from dnnkit.core.geometry import Axis
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu import directions, products
from dnnkit.ops.conv.gpu.data_gradient.phases import longest_phase
from dnnkit.ops.conv.gpu.layer import Phase, arrays_of
from dnnkit.ops.conv.gpu.pieces import in_pieces
from dnnkit.ops.conv.gpu.transforms import points
from dnnkit.ops.conv.gpu.transforms.points import Tiles
from dnnkit.ops.conv.gpu.transforms.toom_cook import matrices
from dnnkit.ops.conv.gpu.variant import Recipe, Variant
from dnnkit.ops.conv.gradient_problems import DataGradientProblem, plain_epilogue
from dnnkit.ops.conv.problem import ConvProblem

LONGEST_WINDOW = 7
MOST_POINTS = 64  # that a thread's registers hold

Spans = tuple[int, ...]  # the inputs of a tile along each axis, and so its points

_BY_POINT = (1, 0, 2)  # the order of transformed filters, whose dimensions are filter, point, channel


def why_not(problem: directions.AnyDirection, settings: Settings) -> str | None:
    axes, each = directions.forward_of(problem).axes, ""
    if isinstance(problem, DataGradientProblem) and any(axis.stride > 1 for axis in axes):
        axes, each = tuple(map(longest_phase, axes)), " in each phase of the stride"
    window = tuple(axis.window for axis in axes)
    if any(axis.stride > 1 and axis.window > 1 for axis in axes):
        return f"needs unit stride, got {tuple(axis.stride for axis in axes)}"
    if not 2 <= max(window) <= LONGEST_WINDOW:
        return f"needs a window of 2 to {LONGEST_WINDOW} taps along its longest axis{each}, got {window}"
    if sum(taps > 5 for taps in window) > 1:
        return f"needs at most 5 taps along all axes but one{each}, got {window}"
    if not _choices(axes):
        return f"needs at most {MOST_POINTS} points for a tile, and a window of {window}{each} takes more"
    return card_of(problem.out.device).why_not()


def candidates(problem: directions.AnyDirection, settings: Settings) -> list[Candidate]:
    in_full = replace(settings, tf32=False)
    return directions.candidates(problem, in_full, forward=_forward_variants, weights=_weights_variants)


def _forward_variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    choices = _choices(problem.axes, sums_in_float64=card.has_float64_tensor_cores)
    return [_forward(problem, spans, card, settings) for spans in choices]


def _weights_variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    fills_tensor_cores = min(problem.group_inputs, problem.group_outputs) >= 16
    choices = _choices(problem.axes, sums_in_float64=card.has_float64_tensor_cores and fills_tensor_cores)
    return [_weights(problem, spans, card, settings) for spans in choices]


def _choices(axes: tuple[Axis, ...], *, sums_in_float64: bool = False) -> list[Spans]:
    """Small tiles, and large ones. Those of 3 taps stop at 6 points, since 8 save little and compile slowly."""

    def small_and_large(window: int) -> tuple[int, int]:
        return (1, 1) if window == 1 else (4, 6) if window <= 3 else (6, 8) if window <= 5 else (8, 8)

    found = set(zip(*(small_and_large(axis.window) for axis in axes)))
    # 8 points on two axes magnify the errors of the sums 20 times, which is too much for float32.
    return sorted(s for s in found if math.prod(s) <= MOST_POINTS and (s.count(8) < 2 or sums_in_float64))


def _name(problem: ConvProblem, spans: Spans) -> str:
    return f"F({'x'.join(map(str, _sides(problem, spans)))})"


def _forward(problem: ConvProblem, spans: Spans, card: Card, settings: Settings) -> Variant:
    recipe, (x, w, *others) = Recipe(problem, settings), arrays_of(problem)
    tiles = _window_tiles(problem, spans)
    filters = recipe.form(tiles, _filters_shape(problem, spans), problem.dtype.accumulator, _BY_POINT)
    recipe.add(points.spreading(w.spec, filters.spec, tiles, card), w, filters, makes_form=True)

    def solve(piece: ConvProblem, room: Settings) -> Variant:
        part, (x, w, bias, residual, out) = Recipe(piece, room), arrays_of(piece)
        inputs = _add_points(part, piece, x, _image_tiles(piece, spans), card)
        results = _reserve_points(part, out, tiles := _output_tiles(piece, spans))
        product = _product(replace(piece, epilogue=plain_epilogue(piece.dtype)), inputs, filters, results)
        part.add(products.product(product, card, part.settings), inputs, w, None, None, results)
        collecting = points.collecting(results.spec, piece.bias, piece.residual, piece.out, tiles, piece.epilogue, card)
        part.add(collecting, results, None, bias, residual, out)
        return part.variant("piece")

    recipe.add(in_pieces(problem, recipe.settings, solve, grain=_grain(problem, spans)), x, filters, *others)
    return recipe.variant(_name(problem, spans))


def _weights(problem: ConvProblem, spans: Spans, card: Card, settings: Settings) -> Variant:
    recipe, (x, dw, *others) = Recipe(problem, settings), arrays_of(problem)
    sums = recipe.scratch(_filters_shape(problem, spans), problem.dtype.accumulator, _BY_POINT)

    def solve(piece: ConvProblem, room: Settings) -> Variant:
        part, (x, w, _, _, dy) = Recipe(piece, room), arrays_of(piece)
        inputs = _add_points(part, piece, x, _image_tiles(piece, spans), card)
        gradients = _add_points(part, piece, dy, _output_tiles(piece, spans), card)
        product = _product(piece, inputs, sums, gradients)
        part.add(products.product_over_pixels(product, card, part.settings), inputs, w, None, None, gradients)
        return part.variant("piece")

    unblended = replace(problem, epilogue=plain_epilogue(problem.dtype))
    recipe.add(in_pieces(unblended, recipe.settings, solve, grain=_grain(problem, spans), adds=True), x, sums, *others)
    collecting = points.collecting(
        sums.spec, None, None, dw.spec, _window_tiles(problem, spans), problem.epilogue, card
    )
    recipe.add(collecting, sums, None, None, None, dw)
    return recipe.variant(_name(problem, spans))


def _sides(problem: ConvProblem, spans: Spans) -> list[int]:
    """The outputs of a tile."""
    return [span - axis.window + 1 for axis, span in zip(problem.axes, spans)]


def _grain(problem: ConvProblem, spans: Spans) -> list[int]:
    return [side * axis.dilation for axis, side in zip(problem.axes, _sides(problem, spans))]


def _image_tiles(problem: ConvProblem, spans: Spans) -> tuple[Tiles, ...]:
    found = []
    for axis, span, side in zip(problem.axes, spans, _sides(problem, spans)):
        laps, rest = divmod(axis.output, side * axis.dilation)
        count = laps * axis.dilation + min(rest, axis.dilation)
        found.append(Tiles(axis, count, side, matrices(span, axis.window).inputs))
    return tuple(found)


def _output_tiles(problem: ConvProblem, spans: Spans) -> tuple[Tiles, ...]:
    return tuple(
        replace(tiles, axis=Axis(axis.output, dilation=axis.dilation), matrix=matrices(span, axis.window).outputs)
        for tiles, axis, span in zip(_image_tiles(problem, spans), problem.axes, spans)
    )


def _window_tiles(problem: ConvProblem, spans: Spans) -> tuple[Tiles, ...]:
    order = -1 if isinstance(problem, Phase) else 1
    return tuple(
        Tiles(Axis(axis.window), 1, axis.window, tuple(row[::order] for row in matrices(span, axis.window).window))
        for axis, span in zip(problem.axes, spans)
    )


def _filters_shape(problem: ConvProblem, spans: Spans) -> tuple[int, ...]:
    return problem.w.shape[0], math.prod(spans), problem.w.shape[1]


def _reserve_points(recipe: Recipe, image: Array, tiles: tuple[Tiles, ...]) -> Array:
    batch, channels, *_ = image.spec.shape
    shape = batch * math.prod(each.count for each in tiles), points.point_count(tiles), channels
    return recipe.scratch(shape, image.spec.dtype.accumulator, (0, 1, 2))


def _add_points(recipe: Recipe, problem: ConvProblem, image: Array, tiles: tuple[Tiles, ...], card: Card) -> Array:
    found = _reserve_points(recipe, image, tiles)
    recipe.add(points.spreading(image.spec, found.spec, tiles, card, problem.padding_mode), image, found)
    return found


def _product(problem: ConvProblem, inputs: Array, filters: Array, results: Array) -> ConvProblem:
    """A row of pixels, which are the tiles, with the groups of every point side by side."""

    def as_row(values: Array) -> ArraySpec:
        tiles, count, channels = values.spec.shape
        return values.seen_as((1, count * channels, tiles), (0, 1, count * channels)).spec

    rows, count, columns = filters.spec.shape
    w = filters.seen_as((count * rows, columns, 1), (columns, 1, 0)).spec
    batched = replace(problem, bias=None, residual=None, groups=count * problem.groups)
    return products.pointwise(batched, as_row(inputs), w, as_row(results))
