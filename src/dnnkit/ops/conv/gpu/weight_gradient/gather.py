"""The gradient of the weights as an implicit GEMM through pointers, for any problem.

A program owns a tile of one group's filters and of the im2col matrix's columns, and sums over its share of the pixels.
Each step finds the addresses of new pixels, and that arithmetic bounds the speed as much as the loads do.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import blend_and_store
from dnnkit.backends.gpu.grid import Grid, begin, divisors_of
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.walk import place_of
from dnnkit.backends.gpu.window import split_pixel, under_tap
from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.gpu import planes
from dnnkit.ops.conv.gpu.gather import Unit, multiply, reduction_block, unit_for
from dnnkit.ops.conv.gpu.layer import Layer, layer_arguments
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.gpu.weight_gradient.splits import MOST_TERMS, counts_to_try, split
from dnnkit.ops.conv.problem import ConvProblem

# Filters and columns.
_WIDE_SHAPES = ((128, 128), (64, 256), (64, 128), (64, 64), (32, 128), (16, 64))
_NARROW_SHAPES = ((64, 64), (32, 64), (16, 32))  # for sums that take more registers, and for loads of single elements


@dataclass(frozen=True, slots=True)
class _Tile:
    filters: int
    columns: int
    depth: int  # pixels in one step
    unit: Unit

    @property
    def warps(self) -> int:
        return 8 if self.filters * self.columns >= 128 * 128 else 4

    @property
    def resident(self) -> int:
        return 2 if self.filters * self.columns >= 64 * 128 else 4


def variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    problem, unit = planes.merged(problem), unit_for(problem.dtype, card, settings)
    least_bytes = VECTOR_BYTES // 2 if planes.widest(problem) > 1 else VECTOR_BYTES
    is_wide = unit.depth > 16 and min(_vector_lengths(problem)) * problem.dtype.size >= least_bytes
    shapes = _WIDE_SHAPES if is_wide else _NARROW_SHAPES
    found = []
    for filters, columns in shapes:
        is_filled = filters < 2 * problem.group_outputs and columns < 2 * problem.taps * problem.group_inputs
        if is_filled or (filters, columns) == shapes[-1] or (columns == 64 and filters < 2 * problem.group_outputs):
            tile = _Tile(filters, columns, unit.depth if is_wide and columns < 256 else max(unit.depth // 2, 16), unit)
            steps, places = ceil_div(problem.pixels, tile.depth), tile.resident * card.multiprocessors
            variant = split(
                problem,
                card,
                settings,
                name=f"gather {filters}x{columns}x{tile.depth}{planes.suffix(problem)}",
                counts=counts_to_try(steps, _tiles(problem, tile), places, ceil_div(problem.pixels, MOST_TERMS)),
                seconds=functools.partial(_seconds, problem, card, tile),
                program=functools.partial(_program, card, tile),
            )
            found.append(variant)
    return found


def _vector_lengths(problem: ConvProblem) -> tuple[int, int]:
    def of(image: ArraySpec, channels: int) -> int:
        return max(views.vector_length(image, channels), planes.vector_length(problem, image))

    return of(problem.x, problem.group_inputs), of(problem.out, problem.group_outputs)


def _tiles(problem: ConvProblem, tile: _Tile) -> int:
    columns = ceil_div(problem.taps * problem.group_inputs, tile.columns)
    return problem.groups * ceil_div(problem.group_outputs, tile.filters) * columns


def _element_ns(problem: ConvProblem, image: ArraySpec, vector: int) -> float:
    if vector == 1 and not image.is_unit_stride(1):
        return 0.13
    return max(problem.dtype.size / cost.CACHE_BYTES_PER_NS, 0.2 / vector) * (1.45 if problem.taps > 1 else 1)


def _seconds(problem: ConvProblem, card: Card, tile: _Tile, splits: int) -> float:
    x_ns, dy_ns = map(functools.partial(_element_ns, problem), (problem.x, problem.out), _vector_lengths(problem))
    fetch_ns = tile.depth * (tile.columns * x_ns + tile.filters * dy_ns)
    multiply_ns = 2 * tile.filters * tile.columns * tile.depth / tile.unit.operations_per_ns
    step_ns = max(fetch_ns, multiply_ns) + 0.3 * min(fetch_ns, multiply_ns)
    if min(_vector_lengths(problem)) == 1 and not problem.x.is_unit_stride(1):  # The products hide no such loads.
        step_ns *= 1.25 if problem.axes[-1].stride == 1 else 1.5
    steps = ceil_div(problem.pixels, tile.depth * splits)
    return cost.seconds(
        card,
        programs=_tiles(problem, tile) * splits,
        resident=tile.resident,
        busy_ns=steps * step_ns + 300,
        alone_ns=steps * max(1.3 * step_ns, 400) + 1000,
        memory_bytes=problem.bytes_moved,
    )


def _program(card: Card, tile: _Tile, problem: ConvProblem, splits: int) -> Program:
    arguments = planes.promised(layer_arguments(problem, card, by_group=True, reach=splits * problem.w.size), problem)
    grid = arguments["grid"]
    arguments |= {
        "sizes": divisors_of(problem.out.shape[2:], arguments["grid"]),
        "IN_PLANES": planes.widest(problem) > 1,
        "splits": grid.integer(splits),
        "share": grid.integer(ceil_div(problem.pixels, tile.depth * splits)),
        "FILTERS": tile.filters,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "PRECISION": tile.unit.precision,
    }
    stage_bytes = (tile.filters + tile.columns) * tile.depth * problem.dtype.size
    stages = min(4 if stage_bytes <= 24 << 10 else 3, card.shared_bytes // stage_bytes)
    count = _tiles(problem, tile) * splits
    return Program(kernel=_gather_weights, arguments=arguments, count=count, warps=tile.warps, stages=stages)


@triton.jit
def _gather_weights(
    grid: Grid,
    layer: Layer,
    sizes: tl.tuple,
    splits: tl.tensor,
    share: tl.tensor,
    IN_PLANES: tl.constexpr,
    FILTERS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`share` is the steps of one split."""
    ROUNDED: tl.constexpr = tl.float64 if layer.x.start.dtype.element_ty == tl.float64 else tl.float32
    ACROSS: tl.constexpr = (layer.taps * layer.group_inputs + COLUMNS - 1) // COLUMNS
    DOWN: tl.constexpr = (layer.group_outputs + FILTERS - 1) // FILTERS
    # Neighbouring programs share their pixels, so the images are read from memory once.
    program = begin(grid)
    tap, depth, is_column = reduction_block(layer, program % ACROSS, COLUMNS)
    within = program // ACROSS % DOWN * FILTERS + tl.arange(0, FILTERS)
    group, part = program // (ACROSS * DOWN) % layer.groups, program // (ACROSS * DOWN * layer.groups)
    channel, is_filter = group * layer.group_outputs + within, within < layer.group_outputs

    sums = tl.zeros((FILTERS, COLUMNS), tl.float64 if PRECISION == "float64" else ROUNDED)
    for step in range(part * share, tl.minimum((part + 1) * share, tl.cdiv(layer.pixels, DEPTH))):
        pixel = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        if IN_PLANES:  # Triton follows runs of pixels only through a plain division.
            image, position = split_pixel(pixel, layer.axes)
        else:
            image, position = place_of(pixel, sizes)
        live = pixel < layer.pixels
        offsets = views.offsets_at(layer.out, image, position, channel[None, :])
        gradients = views.load(layer.out, offsets, live & is_filter[None, :])
        cells, inside = under_tap(layer.x, layer.axes, image, position, tap, live & is_column)
        inputs = views.load(layer.x, cells + (group * layer.group_inputs + depth) * layer.x.channel_step, inside)
        sums = multiply(gradients.trans(), inputs, sums, PRECISION)

    where = (part * (layer.groups * layer.group_outputs) + channel[:, None], tap, depth)
    blend_and_store(layer.epilogue, sums.to(ROUNDED), layer.w, where, is_filter[:, None] & is_column & (part < splits))
