"""Copying the weights into a matrix: a row for each filter, in which the input channel changes fastest.

Loads follow the rows whatever the source's layout, so a contiguous source is bound by sectors that are mostly unused.
"""

from dataclasses import replace

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.walk import Walk, begin_tile, walk_of
from dnnkit.backends.gpu.window import split_tap
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu.layer import Layer, Phase, X, arrays_of, layer_arguments, read_forwards, weight_offsets
from dnnkit.ops.conv.gpu.variant import Recipe, Variant, Variants
from dnnkit.ops.conv.problem import ConvProblem


def lie_well(w: ArraySpec) -> bool:
    """Whether a copy would load no faster."""
    vector = VECTOR_BYTES // w.dtype.size
    return w.aligned and w.is_unit_stride(1) and (views.vector_length(w) == vector or w.shape[1] % vector != 0)


def copying(problem: ConvProblem, card: Card, settings: Settings, variants: Variants) -> list[Variant]:
    """Those variants, on a channels-last copy of the weights that each call makes."""
    shape = (problem.out_channels, problem.group_inputs, *problem.w.shape[2:])
    x, w, *others = arrays_of(problem)
    copied = replace(read_forwards(problem), w=Recipe(problem, settings).scratch(shape, problem.dtype).spec)
    found = []
    for variant in variants(copied, card, settings):
        recipe = Recipe(problem, settings)
        copy = recipe.scratch(shape, problem.dtype)
        recipe.add(arranging(problem, card, copy.spec), copy, w)
        recipe.add(variant, x, copy, *others)
        found.append(recipe.variant(f"{variant.name} copied weights"))
    return found


def arranging(problem: ConvProblem, card: Card, matrix: ArraySpec) -> Variant:
    """Takes the matrix and w. Rows that are longer than a filter end in zeros."""

    def program() -> Program:
        arguments = layer_arguments(problem, card, reach=matrix.size)
        w = arguments["layer"].w._replace(channels_inner=not isinstance(problem, Phase))
        arguments["layer"] = arguments["layer"]._replace(x=None, w=w, residual=None, out=None, epilogue=None)
        walk, count = walk_of((matrix.shape[0], matrix.size // matrix.shape[0], 1), arguments["grid"], lanes=1024)
        arguments |= {"walk": walk, "matrix": Pointer(X, matrix.dtype, aligned=True)}
        return Program(kernel=_arrange, arguments=arguments, count=count, warps=4)

    return Variant.on((matrix, problem.w), "filters", cost.copy_seconds(card, matrix), program)


@triton.jit
def _arrange(grid: Grid, layer: Layer, walk: Walk, matrix: tl.tensor) -> None:
    row, _, column, live = begin_tile(grid, walk)
    tap, depth = split_tap(column // layer.group_inputs, layer.axes), column % layer.group_inputs
    offsets = weight_offsets(layer, row // layer.group_outputs, row % layer.group_outputs, tap, depth)
    weights = views.load(layer.w, offsets, live & (column < layer.taps * layer.group_inputs))
    tl.store(matrix + row * walk.channels + column, weights, mask=live)
