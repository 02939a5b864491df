"""Convolution as a product of spectra, by overlap-save.

The padded image is cut into tiles that overlap by a window. A tile's circular correlation with the filter is right
wherever the window does not wrap around, and a stride keeps only some of those cells. The work hardly grows with the
window, so this wins for long ones. The trips of the tiles through memory bound the speed, or for deep layers the
products. Tiles and spectra have the type of the sums.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import triton

from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.backends.gpu.steps import Array
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec, dense_strides
from dnnkit.dispatch.algorithm import Candidate
from dnnkit.ops.conv.gpu import directions
from dnnkit.ops.conv.gpu.layer import Phase, arrays_of, cells_reached
from dnnkit.ops.conv.gpu.pieces import in_pieces
from dnnkit.ops.conv.gpu.transforms import spectra, tiles
from dnnkit.ops.conv.gpu.transforms.spectra import Matrices, Product
from dnnkit.ops.conv.gpu.transforms.tiles import Cut
from dnnkit.ops.conv.gpu.variant import Recipe, Variant, Variants
from dnnkit.ops.conv.gradient_problems import plain_epilogue
from dnnkit.ops.conv.problem import ConvProblem

MOST_FILTER_CELLS = 1 << 28  # in the tiles of all filters together, which are transformed whole

Lengths = tuple[int, ...]  # of a tile


def why_not(problem: directions.AnyDirection, settings: Settings) -> str | None:
    layer = directions.forward_of(problem)
    if (cells := _filter_cells(layer, _choices(layer)[0])) > MOST_FILTER_CELLS:
        return f"needs the filters, each padded to a tile, to have at most {MOST_FILTER_CELLS} cells, got {cells}"
    return card_of(problem.out.device).why_not()


def candidates(problem: directions.AnyDirection, settings: Settings) -> list[Candidate]:
    return directions.candidates(problem, settings, forward=_for_each_tile(_forward), weights=_for_each_tile(_weights))


def _for_each_tile(variant: Callable[[ConvProblem, Lengths, Card, Settings], Variant]) -> Variants:
    def variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
        smallest, *others = _choices(problem)
        allowed = [smallest, *(each for each in others if _filter_cells(problem, each) <= MOST_FILTER_CELLS)]
        return [variant(problem, lengths, card, settings) for lengths in allowed]

    return variants


def _choices(problem: ConvProblem) -> list[Lengths]:
    """Tiles of a few times the overlap, the smallest first. None is much longer than the image."""

    def length(axis: Axis, times: int) -> int:
        whole = triton.next_power_of_2(cells_reached(axis))
        whole = whole * 3 // 4 if whole * 3 // 4 >= cells_reached(axis) else whole
        return min(triton.next_power_of_2(max(times * (axis.extent - 1), 1)), whole)

    return sorted({tuple(length(axis, times) for axis in problem.axes) for times in (2, 4, 8)})


def _filter_cells(problem: ConvProblem, lengths: Lengths) -> int:
    return math.prod((*problem.w.shape[:2], *lengths))


def _name(lengths: Lengths) -> str:
    return f"tiles {'x'.join(map(str, lengths))}"


def _forward(problem: ConvProblem, lengths: Lengths, card: Card, settings: Settings) -> Variant:
    recipe, (x, w, *others) = Recipe(problem, settings), arrays_of(problem)
    backwards, inputs, outputs = isinstance(problem, Phase), problem.group_inputs, problem.group_outputs
    cuts = tuple(_window_cuts(problem, flips=backwards))
    filters = recipe.form(cuts, _spectra_shape(w.spec, cuts, lengths), problem.dtype.accumulator, _in_order(lengths))
    recipe.add(_analysing(problem, w.spec, cuts, lengths, card), w, filters, makes_form=True)
    by_filter = Matrices(inputs * outputs, 1, outputs) if backwards else Matrices(inputs * outputs, inputs, 1)

    def solve(piece: ConvProblem, room: Settings) -> Variant:
        part, (x, w, bias, residual, out) = Recipe(piece, room), arrays_of(piece)
        signals = _add_spectra(part, piece, x, _image_cuts(piece, lengths), lengths, card)
        cuts = _output_cuts(piece, lengths)
        results = part.scratch(_spectra_shape(piece.out, cuts, lengths), signals.spec.dtype, _in_order(lengths))
        product = Product(
            groups=piece.groups,
            rows=signals.spec.shape[0] // piece.in_channels,
            columns=outputs,
            depth=inputs,
            left=Matrices(inputs, piece.in_channels, 1),
            right=by_filter,
            out=Matrices(outputs, piece.out_channels, 1),
            scale=1 / math.prod(lengths),
        )
        part.add(spectra.multiplying(product, (signals.spec, filters.spec, results.spec), card), signals, w, results)
        _add_synthesis(part, piece, results, (bias, residual, out), cuts, lengths, card)
        return part.variant(_name(lengths))

    recipe.add(in_pieces(problem, recipe.settings, solve, grain=_kept(problem, lengths)), x, filters, *others)
    return recipe.variant(_name(lengths))


def _weights(problem: ConvProblem, lengths: Lengths, card: Card, settings: Settings) -> Variant:
    """The correlation of x with dy, summed over the tiles, holds the gradient at the cells of the window."""
    recipe, (x, dw, *others) = Recipe(problem, settings), arrays_of(problem)
    inputs, outputs, cuts = problem.group_inputs, problem.group_outputs, _window_cuts(problem)
    sums = recipe.scratch(_spectra_shape(dw.spec, cuts, lengths), problem.dtype.accumulator, _in_order(lengths))

    def solve(piece: ConvProblem, room: Settings) -> Variant:
        part, (x, w, _, _, dy) = Recipe(piece, room), arrays_of(piece)
        signals = _add_spectra(part, piece, x, _image_cuts(piece, lengths), lengths, card)
        gradients = _add_spectra(part, piece, dy, _output_cuts(piece, lengths), lengths, card)
        product = Product(
            groups=piece.groups,
            rows=inputs,
            columns=outputs,
            depth=signals.spec.shape[0] // piece.in_channels,
            left=Matrices(inputs, 1, piece.in_channels),
            right=Matrices(outputs, 1, piece.out_channels),
            out=Matrices(inputs * outputs, 1, inputs),
            scale=1 / math.prod(lengths),
            adds=piece.epilogue.beta != 0,
            sums_tiles=True,
        )
        part.add(spectra.multiplying(product, (signals.spec, gradients.spec, sums.spec), card), signals, gradients, w)
        return part.variant(_name(lengths))

    unblended = replace(problem, epilogue=plain_epilogue(problem.dtype))
    recipe.add(in_pieces(unblended, recipe.settings, solve, grain=_kept(problem, lengths), adds=True), x, sums, *others)
    _add_synthesis(recipe, problem, sums, (None, None, dw), cuts, lengths, card)
    return recipe.variant(_name(lengths))


def _kept(problem: ConvProblem, lengths: Lengths) -> list[int]:
    """The outputs of one tile."""
    return [(length - axis.extent) // axis.stride + 1 for axis, length in zip(problem.axes, lengths)]


def _image_cuts(problem: ConvProblem, lengths: Lengths) -> list[Cut]:
    return [
        Cut(axis, kept * axis.stride, (kept - 1) * axis.stride + axis.extent)
        for axis, kept in zip(problem.axes, _kept(problem, lengths))
    ]


def _output_cuts(problem: ConvProblem, lengths: Lengths) -> list[Cut]:
    return [
        Cut(Axis(axis.output), kept, kept, axis.stride) for axis, kept in zip(problem.axes, _kept(problem, lengths))
    ]


def _window_cuts(problem: ConvProblem, *, flips: bool = False) -> list[Cut]:
    return [Cut(Axis(axis.window), axis.window, axis.window, axis.dilation, flips) for axis in problem.axes]


def _counts(cuts: Sequence[Cut]) -> list[int]:
    """The tiles along each axis."""
    return [ceil_div(cut.axis.output * cut.axis.stride, cut.hop) for cut in cuts]


def _spectra_shape(image: ArraySpec, cuts: Sequence[Cut], lengths: Lengths) -> tuple[int, ...]:
    """The first dimension counts images, then tiles, and then channels."""
    return math.prod((*image.shape[:2], *_counts(cuts))), *spectra.spectrum_shape(lengths)


def _in_order(lengths: Lengths) -> tuple[int, ...]:
    return tuple(range(len(lengths) + 2))


def _reserve_tiles(recipe: Recipe, image: ArraySpec, cuts: Sequence[Cut], lengths: Lengths) -> tuple[Array, Array]:
    """As tiles.py sees them, and then as spectra.py does."""
    rank = len(lengths)
    order = (0, *range(2, 2 + rank), 1, *range(2 + rank, 2 + 2 * rank))
    cells = recipe.scratch((*image.shape[:2], *_counts(cuts), *lengths), image.dtype.accumulator, order)
    shape = cells.spec.size // math.prod(lengths), *lengths
    return cells, cells.seen_as(shape, dense_strides(shape, tuple(range(len(shape))), 1))


def _analysing(problem: ConvProblem, image: ArraySpec, cuts: Sequence[Cut], lengths: Lengths, card: Card) -> Variant:
    """Takes the image and its spectra."""
    recipe = Recipe(problem, Settings())
    cells, flat = _reserve_tiles(recipe, image, cuts, lengths)
    spec = ArraySpec.dense(_spectra_shape(image, cuts, lengths), _in_order(lengths), flat.spec.dtype, image.device)
    recipe.add(tiles.cutting(image, cells.spec, cuts, card, problem.padding_mode), Array(image, 0), cells)
    recipe.add(spectra.transforming(flat.spec, spec, card), flat, Array(spec, 1))
    return recipe.variant("analysis")


def _add_spectra(
    recipe: Recipe, problem: ConvProblem, image: Array, cuts: Sequence[Cut], lengths: Lengths, card: Card
) -> Array:
    found = recipe.scratch(_spectra_shape(image.spec, cuts, lengths), problem.dtype.accumulator, _in_order(lengths))
    recipe.add(_analysing(problem, image.spec, cuts, lengths, card), image, found)
    return found


def _add_synthesis(
    recipe: Recipe,
    problem: ConvProblem,
    results: Array,
    arrays: tuple[Array | None, Array | None, Array],
    cuts: Sequence[Cut],
    lengths: Lengths,
    card: Card,
) -> None:
    """From spectra through the epilogue. `arrays` are the bias, the residual and the output."""
    out = arrays[-1]
    cells, flat = _reserve_tiles(recipe, out.spec, cuts, lengths)
    recipe.add(spectra.transforming(flat.spec, results.spec, card, inverse=True), flat, results)
    specs = cells.spec, problem.bias, problem.residual, out.spec
    recipe.add(tiles.pasting(*specs, cuts, problem.epilogue, card), cells, None, *arrays)
