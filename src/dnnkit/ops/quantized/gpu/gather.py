"""A matrix product on int8 tensor cores, for any problem with exact sums.

A program multiplies a tile of pixels by a tile of filters, which belong to one group or to one bundle of small groups.
It gathers its rows of the im2col matrix from the image a block at a time, or reads them where they were stored. Wide
layers are bound by the tensor cores and the arithmetic between their steps; narrow ones by the gather, which reads
each input once for every tap.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import split_pixel
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.gpu.layer import Layer
from dnnkit.ops.quantized.gpu import codes, patches
from dnnkit.ops.quantized.gpu.epilogue import load_factors, requantize_and_store
from dnnkit.ops.quantized.gpu.filters import (
    KernelFilters,
    collected,
    dealt,
    filter_matrix,
    kernel_filters,
    load_corrections,
    load_weights,
    zero_point_weights,
)
from dnnkit.ops.quantized.gpu.layer import exact_program, integer_arguments
from dnnkit.ops.quantized.gpu.variant import Variant
from dnnkit.ops.quantized.problem import QuantizedProblem

_SHAPES = ((128, 128), (64, 128), (128, 64), (64, 64), (128, 32))  # pixels, filters
_LEAST_DEPTH = 32  # that tensor cores multiply in int8


@dataclass(frozen=True, slots=True)
class _Tile:
    pixels: int
    filters: int
    depth: int
    stages: int
    warps: int
    bundle: int  # of groups
    stored: bool  # whether the im2col matrix is built first


def variants(problem: QuantizedProblem, card: Card, *, stored: bool = False) -> list[Variant]:
    bundle = 1 if stored else _bundle(problem)
    widest = max(triton.next_power_of_2(bundle * problem.group_outputs), 32)
    if not (stored or _has_whole_vectors(problem, bundle)):
        widest = min(widest, 64)
    tiles = [_tile(problem, card, *shape, bundle, stored) for shape in _SHAPES if shape[1] <= widest]
    return [_variant(problem, card, tile) for tile in tiles]


def _bundle(problem: QuantizedProblem) -> int:
    """As many small groups as fit the least tile, preferring a number that keeps their inputs in whole vectors."""
    most = max(_LEAST_DEPTH // max(problem.group_inputs, problem.group_outputs), 1)
    choices = [bundle for bundle in range(1, most + 1) if problem.groups % bundle == 0]
    return max(choices, key=lambda bundle: (views.vector_length(problem.x, bundle * problem.group_inputs), bundle))


def _has_whole_vectors(problem: QuantizedProblem, bundle: int) -> bool:
    """Without them each element needs an address of its own, and a large tile runs out of registers."""
    return views.vector_length(problem.x, bundle * problem.group_inputs) == VECTOR_BYTES


def _tile(problem: QuantizedProblem, card: Card, pixels: int, filters: int, bundle: int, stored: bool) -> _Tile:
    run = problem.terms if stored else bundle * problem.group_inputs  # A step under one tap is cheaper to gather.
    depth = _LEAST_DEPTH
    if stored or _has_whole_vectors(problem, bundle):
        depth = next((n for n in (128, 64) if run % n == 0 or (problem.taps == 1 and run > 4 * n)), depth)
    stage_bytes = (pixels + filters) * depth
    stages = min(4 if stage_bytes <= 16 << 10 else 3, card.shared_bytes // stage_bytes - 1)
    return _Tile(pixels, filters, depth, max(stages, 2), 8 if pixels * filters >= 128 * 128 else 4, bundle, stored)


def _variant(problem: QuantizedProblem, card: Card, tile: _Tile) -> Variant:
    name, matrix = f"{tile.pixels}x{tile.filters}x{tile.depth}", filter_matrix(problem, tile.bundle, tile.depth)
    seconds, program = _seconds(problem, card, tile), functools.partial(_program, problem, card, tile)
    if tile.stored:
        return patches.storing(Variant(name, seconds, program, matrix), problem, card, matrix.length)
    return Variant(f"gather {name}", seconds, program, matrix)


def _count(problem: QuantizedProblem, tile: _Tile) -> int:
    blocks = problem.groups // tile.bundle * ceil_div(tile.bundle * problem.group_outputs, tile.filters)
    return ceil_div(problem.pixels, tile.pixels) * blocks


def _seconds(problem: QuantizedProblem, card: Card, tile: _Tile) -> float:
    vector = VECTOR_BYTES if tile.stored else views.vector_length(problem.x, tile.bundle * problem.group_inputs)
    fetch_ns = tile.depth * (tile.pixels * 0.3 / vector + tile.filters / cost.CACHE_BYTES_PER_NS)
    multiply_ns = 2 * tile.pixels * tile.filters * tile.depth / 7000
    steps = ceil_div(tile.bundle * problem.terms, tile.depth)
    step_ns = max(fetch_ns, multiply_ns) + 0.1 * min(fetch_ns, multiply_ns)
    store_ns = 300 + tile.pixels * tile.filters / 12
    return cost.seconds(
        card,
        programs=_count(problem, tile),
        resident=2 if tile.filters >= 64 else 4,
        busy_ns=steps * step_ns + store_ns,
        alone_ns=steps * max(1.2 * step_ns, 200) + store_ns,
        memory_bytes=problem.bytes_moved,
    )


def _program(problem: QuantizedProblem, card: Card, tile: _Tile, asymmetric: bool) -> Program:
    arguments = integer_arguments(problem, card, bundle=tile.bundle) | {
        "filters": kernel_filters(problem, card, filter_matrix(problem, tile.bundle, tile.depth), asymmetric),
        "stored": patches.STORED if tile.stored else None,
        "PIXELS": tile.pixels,
        "FILTERS": tile.filters,
        "DEPTH": tile.depth,
        "PADS": patches.may_pad(problem),
    }
    return exact_program(_integer_gather, arguments, count=_count(problem, tile), warps=tile.warps, stages=tile.stages)


@triton.jit
def _integer_gather(
    grid: Grid,
    layer: Layer,
    filters: KernelFilters,
    stored: tl.tensor,
    PIXELS: tl.constexpr,
    FILTERS: tl.constexpr,
    DEPTH: tl.constexpr,
    PADS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (layer.group_outputs + FILTERS - 1) // FILTERS
    # Neighbouring programs share their pixels, so the image is read from memory once.
    program = begin(grid)
    pixel = program // (BLOCKS * layer.groups) * PIXELS + tl.arange(0, PIXELS)[:, None]
    group, first = program // BLOCKS % layer.groups, program % BLOCKS * FILTERS
    lanes, live = tl.arange(0, FILTERS), pixel < layer.pixels
    channel = group * layer.group_outputs + first + lanes[None, :]
    own = group * layer.group_outputs + first + dealt(lanes)[:, None]
    image, position = split_pixel(pixel, layer.axes)

    sums = tl.zeros((PIXELS, FILTERS), tl.int32)
    for step in range(filters.length // DEPTH):
        column = as_index(step, grid) * DEPTH + tl.arange(0, DEPTH)[None, :]
        if stored is None:
            where = (image, position, group)
            inputs = patches.gather(layer, where, live, as_index(step, grid), DEPTH, PADS, filters.ptx)
        else:
            inputs = tl.load(patches.stored_row(layer, stored, pixel, group, filters.length) + column, live, other=0)
        sums = tl.dot(inputs, load_weights(layer, filters, own, column).trans(), sums, out_dtype=tl.int32)
        if filters.asymmetric:
            zero_points = zero_point_weights(layer, filters, own, column)
            sums = tl.dot(codes.complement(inputs, filters.ptx), zero_points.trans(), sums, out_dtype=tl.int32)

    sums = collected(sums) + load_corrections(layer, filters, channel)
    wanted = live & (first + lanes < layer.group_outputs)[None, :]
    factors = load_factors(layer.epilogue, channel)
    requantize_and_store(layer, sums, factors, (image, position, channel), wanted)
