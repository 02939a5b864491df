"""Implicit GEMM through pointers, for any problem.

A program multiplies a tile of pixels by a tile of one group's filters. Its rows of the im2col matrix are gathered
from the image a block at a time, with padding as masked loads. Wide layers are bound by the tensor cores and by the
address arithmetic between their steps; narrow ones by the gather, which reads each input once for every tap.
A deep layer with few tiles splits its steps among several programs.
"""

import functools
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import finish_and_store, load_bias
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import split_pixel, split_tap, under_tap
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu import partial_sums, planes
from dnnkit.ops.conv.gpu.layer import Layer, arrays_of, layer_arguments, weight_offsets
from dnnkit.ops.conv.gpu.variant import Recipe, Variant
from dnnkit.ops.conv.gradient_problems import plain_epilogue
from dnnkit.ops.conv.problem import ConvProblem


@dataclass(frozen=True, slots=True)
class Unit:
    """What does the multiplying."""

    precision: str
    operations_per_ns: float  # that this kernel gets from it
    depth: int  # of the reduction in one step, at most
    shapes: tuple[tuple[int, int], ...]  # of the tiles that suit it: pixels, filters


_LEAST_SHARE = 4  # the steps of a split, which fill its pipeline once
_WIDE_SHAPES = ((128, 128), (128, 64), (64, 64), (128, 32), (128, 16))
_SIXTEEN_BIT = Unit("ieee", 4200, 64, _WIDE_SHAPES)
_TF32 = Unit("tf32", 2100, 32, _WIDE_SHAPES)
_FLOAT64 = Unit("float64", 400, 16, ((64, 64), (128, 32), (32, 32), (128, 16)))
_FLOAT32 = Unit("ieee", 160, 16, ((128, 64), (32, 32), (128, 16)))


@dataclass(frozen=True, slots=True)
class _Tile:
    pixels: int
    filters: int
    depth: int
    stages: int
    unit: Unit


def variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    problem = planes.merged(problem)
    return [
        Variant.of(
            problem,
            _name(problem, tile),
            _seconds(problem, card, tile),
            functools.partial(_program, problem, card, tile),
        )
        for tile in _tiles(problem, card, settings)
    ]


def split_variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    found, problem = [], planes.merged(problem)
    x, w, bias, residual, out = arrays_of(problem)
    for tile in _tiles(problem, card, settings):
        steps = _steps(problem, tile)
        wish = min(card.multiprocessors // max(_count(problem, tile), 1), steps // _LEAST_SHARE)
        if wish < 2 or steps < 4 * _LEAST_SHARE:
            continue
        splits, recipe = ceil_div(steps, ceil_div(steps, wish)), Recipe(problem, settings)
        sums = recipe.scratch((splits * problem.batch, *problem.out.shape[1:]), problem.dtype.accumulator)
        first = replace(sums.spec, shape=problem.out.shape)
        part = replace(problem, bias=None, residual=None, out=first, epilogue=plain_epilogue(problem.dtype))
        program = functools.partial(_program, part, card, tile, splits)
        recipe.add(Variant.of(part, "part", _seconds(part, card, tile, splits), program), x, w, None, None, sums)
        ends = {"bias": problem.bias, "residual": problem.residual}
        adding = partial_sums.adding(first, splits, problem.out, problem.epilogue, card, widest=128, **ends)
        recipe.add(adding, sums, out, bias, residual)
        found.append(recipe.variant(f"split {_name(problem, tile)}"))
    return found


def _name(problem: ConvProblem, tile: _Tile) -> str:
    return f"gather {tile.pixels}x{tile.filters}x{tile.depth}{planes.suffix(problem)}"


def _tiles(problem: ConvProblem, card: Card, settings: Settings) -> list[_Tile]:
    unit, widest = unit_for(problem.dtype, card, settings), max(triton.next_power_of_2(problem.group_outputs), 16)
    if not _has_whole_vectors(problem):
        widest = min(widest, 64)
    return [_tile(problem, card, unit, pixels, filters) for pixels, filters in unit.shapes if filters <= widest]


def _steps(problem: ConvProblem, tile: _Tile) -> int:
    return ceil_div(problem.taps * problem.group_inputs, tile.depth)


def unit_for(dtype: DType, card: Card, settings: Settings) -> Unit:
    if dtype.size == 2:
        return _SIXTEEN_BIT
    if dtype.size == 4 and settings.tf32:
        return _TF32
    # Products of float32 are exact in float64, and its tensor cores outrun Triton's float32 multiply-adds.
    return _FLOAT64 if dtype.size == 8 or card.has_float64_tensor_cores else _FLOAT32


def _tile(problem: ConvProblem, card: Card, unit: Unit, pixels: int, filters: int) -> _Tile:
    depth = unit.depth
    if filters < 64 or not _has_whole_vectors(problem):
        depth //= 2
    depth = max(min(depth, triton.next_power_of_2(problem.taps * problem.group_inputs)), 16)
    stage_bytes = (pixels + filters) * depth * problem.dtype.size
    stages = min(4 if stage_bytes <= 16 << 10 else 3, card.shared_bytes // stage_bytes)
    return _Tile(pixels, filters, depth, stages, unit)


def _vector_lengths(problem: ConvProblem) -> tuple[int, int]:
    of_x = max(views.vector_length(problem.x, problem.group_inputs), planes.vector_length(problem, problem.x))
    return of_x, views.vector_length(problem.w)


def _has_whole_vectors(problem: ConvProblem) -> bool:
    """Without them each element needs an address of its own, and a large tile runs out of registers."""
    of_x, of_w = (length * problem.dtype.size for length in _vector_lengths(problem))
    return of_w == VECTOR_BYTES and (of_x == VECTOR_BYTES or planes.vector_length(problem, problem.x) > 1)


def _count(problem: ConvProblem, tile: _Tile) -> int:
    return ceil_div(problem.pixels, tile.pixels) * problem.groups * ceil_div(problem.group_outputs, tile.filters)


def _seconds(problem: ConvProblem, card: Card, tile: _Tile, splits: int = 1) -> float:
    size, (x_vector, w_vector) = problem.dtype.size, _vector_lengths(problem)
    cache_ns = size / cost.CACHE_BYTES_PER_NS
    input_ns = max(cache_ns, (0.07 if problem.group_inputs % tile.depth == 0 else 0.2) / x_vector)
    is_scattered = min(problem.w.steps[:2]) > 1 and problem.group_inputs >= tile.depth  # Each lane reads a sector.
    weight_ns = max(cache_ns, 0.9 if is_scattered else 0.2 / w_vector)
    fetch_ns = tile.depth * (tile.pixels * input_ns + tile.filters * weight_ns)
    multiply_ns = 2 * tile.pixels * tile.filters * tile.depth / tile.unit.operations_per_ns
    steps = ceil_div(_steps(problem, tile), splits)
    step_ns = max(fetch_ns, multiply_ns) + 0.1 * min(fetch_ns, multiply_ns)
    if x_vector == 1 and size > 2:  # The products hide no such loads.
        step_ns *= 1.15
    store_ns = 300 + tile.pixels * tile.filters * size / 30
    if problem.out.dtype.size not in problem.out.strides:  # A phase of a planar gradient stores parts of sectors.
        store_ns += 0.4 * tile.pixels * tile.filters
    least_ns = 380 if tile.unit is _FLOAT64 else 200  # of a step that nothing overlaps
    return cost.seconds(
        card,
        programs=_count(problem, tile) * splits,
        resident=2 if tile.filters >= 64 else 4,
        busy_ns=steps * step_ns + store_ns,
        alone_ns=steps * max(step_ns * (1.0 if tile.stages > 3 else 1.2), least_ns) + store_ns,
        memory_bytes=problem.bytes_moved,
    )


def _program(problem: ConvProblem, card: Card, tile: _Tile, splits: int = 1) -> Program:
    """Split s writes image n where `out` would have image s * N + n."""
    arguments = planes.promised(layer_arguments(problem, card, by_group=True, reach=splits * problem.out.size), problem)
    arguments |= {"splits": arguments["grid"].integer(splits) if splits > 1 else 1, "PRECISION": tile.unit.precision}
    return Program(
        kernel=_gather_conv,
        arguments=arguments | {"PIXELS": tile.pixels, "FILTERS": tile.filters, "DEPTH": tile.depth},
        count=_count(problem, tile) * splits,
        warps=8 if tile.pixels * tile.filters >= 128 * 128 else 4,
        stages=tile.stages,
    )


@triton.jit
def _gather_conv(
    grid: Grid,
    layer: Layer,
    splits: tl.tensor,
    PIXELS: tl.constexpr,
    FILTERS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (layer.taps * layer.group_inputs + DEPTH - 1) // DEPTH
    ROUNDED: tl.constexpr = tl.float64 if layer.x.start.dtype.element_ty == tl.float64 else tl.float32
    SUM: tl.constexpr = tl.float64 if PRECISION == "float64" else ROUNDED
    BLOCKS: tl.constexpr = (layer.group_outputs + FILTERS - 1) // FILTERS
    # Neighbouring programs share their pixels, so the image is read from memory once.
    number = begin(grid)
    program, part, share = number // splits, number % splits, (STEPS + splits - 1) // splits
    pixel = program // (BLOCKS * layer.groups) * PIXELS + tl.arange(0, PIXELS)[:, None]
    group = program // BLOCKS % layer.groups
    within = program % BLOCKS * FILTERS + tl.arange(0, FILTERS)
    channel, exists = group * layer.group_outputs + within, within < layer.group_outputs
    image, position = split_pixel(pixel, layer.axes)
    live = pixel < layer.pixels

    bias = load_bias(layer.epilogue, channel[None, :], exists[None, :])
    sums = tl.zeros((PIXELS, FILTERS), SUM)
    for step in range(part * share, tl.minimum((part + 1) * share, STEPS)):
        tap, depth, in_reduction = reduction_block(layer, as_index(step, grid), DEPTH)
        cells, inside = under_tap(layer.x, layer.axes, image, position, tap, live & in_reduction)
        inputs = views.load(layer.x, cells + (group * layer.group_inputs + depth) * layer.x.channel_step, inside)
        offsets = weight_offsets(layer, group, within[:, None], tap, depth)
        weights = views.load(layer.w, offsets, exists[:, None] & in_reduction)
        sums = multiply(inputs, weights.trans(), sums, PRECISION)

    where = (part * layer.batch + image, position, channel[None, :])
    finish_and_store(layer.epilogue, sums.to(ROUNDED), bias, layer.residual, layer.out, where, live & exists[None, :])


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "float64":
        left, right = left.to(tl.float64), right.to(tl.float64)
    return tl.dot(left, right, sums, "tf32" if PRECISION == "tf32" else "ieee", out_dtype=sums.dtype)


@triton.jit
def reduction_block(layer: Layer, step: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """The tap and the input channel of each column of a block, and whether the column exists."""
    lanes = tl.arange(0, DEPTH)[None, :]
    if layer.group_inputs % DEPTH == 0:
        # The whole block lies under one tap, which is then a scalar.
        tap = step // (layer.group_inputs // DEPTH)
        depth = step % (layer.group_inputs // DEPTH) * DEPTH + lanes
        exists = tl.full((1, DEPTH), True, tl.int1)
    else:
        column = step * DEPTH + lanes
        tap, depth = column // layer.group_inputs, column % layer.group_inputs
        exists = column < layer.taps * layer.group_inputs
    return split_tap(tap, layer.axes), depth, exists
