"""The gradient of the weights by plain multiply-adds, for any problem.

A lane is one output channel of one pixel, and keeps a sum for each of a few weights of its filter. The lanes of a
channel are added up once, at the end. Each product takes one load through the L1 cache, which bounds the speed.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import blend_and_store
from dnnkit.backends.gpu.grid import Grid, begin, divisors_of
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.walk import place_of
from dnnkit.backends.gpu.window import split_tap, under_tap
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu.layer import Layer, layer_arguments
from dnnkit.ops.conv.gpu.plain import load_inputs
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.gpu.weight_gradient.splits import MOST_TERMS, counts_to_try, split
from dnnkit.ops.conv.problem import ConvProblem

_MOST_WEIGHTS = 9
_RESIDENT = 4


@dataclass(frozen=True, slots=True)
class _Tile:
    pixels: int
    channels: int
    weights: int


def variants(problem: ConvProblem, card: Card, settings: Settings, *, ones: bool = False) -> list[Variant]:
    """With `ones`, x is taken for 1 everywhere and is never read."""
    weights = even_share(problem.taps * problem.group_inputs, _MOST_WEIGHTS)
    lanes = (8192 if ones else 2048) // problem.dtype.size
    channels = min(triton.next_power_of_2(problem.out_channels), 64 if problem.out.is_unit_stride(1) else 4)
    tile = _Tile(lanes // channels, channels, weights)
    steps = ceil_div(problem.pixels, tile.pixels)
    variant = split(
        problem,
        card,
        settings,
        name=f"plain {tile.pixels}x{tile.channels}",
        counts=counts_to_try(
            steps, _tiles(problem, tile), _RESIDENT * card.multiprocessors, ceil_div(steps, MOST_TERMS)
        ),
        seconds=functools.partial(_seconds, problem, card, tile, ones),
        program=functools.partial(_program, card, tile, ones),
    )
    return [variant]


def _tiles(problem: ConvProblem, tile: _Tile) -> int:
    return ceil_div(problem.out_channels, tile.channels) * ceil_div(problem.taps * problem.group_inputs, tile.weights)


def _seconds(problem: ConvProblem, card: Card, tile: _Tile, ones: bool, splits: int) -> float:
    in_vectors = problem.group_inputs == problem.group_outputs == 1 and views.vector_length(problem.x) > 1
    product_ns = 0.018 + 0.008 * problem.dtype.size if in_vectors else 0.12
    step_ns = tile.pixels * tile.channels * (0.5 if ones else tile.weights + 1) * product_ns
    steps = ceil_div(problem.pixels, tile.pixels * splits)
    return cost.seconds(
        card,
        programs=_tiles(problem, tile) * splits,
        resident=_RESIDENT,
        busy_ns=steps * step_ns + 100 * tile.weights,
        alone_ns=steps * (step_ns + 700) + 300 * tile.weights,
        memory_bytes=problem.out.nbytes if ones else problem.bytes_moved,
    )


def _program(card: Card, tile: _Tile, ones: bool, problem: ConvProblem, splits: int) -> Program:
    arguments = layer_arguments(problem, card, reach=splits * problem.w.size)
    arguments |= {
        "sizes": divisors_of(problem.out.shape[2:], arguments["grid"]),
        "splits": arguments["grid"].integer(splits),
        "PIXELS": tile.pixels,
        "CHANNELS": tile.channels,
        "WEIGHTS": tile.weights,
        "ONES": ones,
    }
    return Program(kernel=_plain_weights, arguments=arguments, count=_tiles(problem, tile) * splits, warps=4)


@triton.jit
def _plain_weights(
    grid: Grid,
    layer: Layer,
    sizes: tl.tuple,
    splits: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    ONES: tl.constexpr,
) -> None:
    SUM: tl.constexpr = tl.float64 if layer.x.start.dtype.element_ty == tl.float64 else tl.float32
    OUTPUTS: tl.constexpr = layer.groups * layer.group_outputs
    FILTER: tl.constexpr = layer.taps * layer.group_inputs
    BLOCKS: tl.constexpr = (OUTPUTS + CHANNELS - 1) // CHANNELS
    PARTS: tl.constexpr = (FILTER + WEIGHTS - 1) // WEIGHTS
    program = begin(grid)
    first_weight, part = program % PARTS * WEIGHTS, program // (PARTS * BLOCKS)
    channel = program // PARTS % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    exists = (channel < OUTPUTS) & (part < splits)

    sums = (tl.zeros((PIXELS, CHANNELS), SUM),) * WEIGHTS
    for first in range(part * PIXELS, layer.pixels, splits * PIXELS):
        pixel = first + tl.arange(0, PIXELS)[:, None]
        image, position = place_of(pixel, sizes)
        live = (pixel < layer.pixels) & exists
        gradients = views.load(layer.out, views.offsets_at(layer.out, image, position, channel), live).to(SUM)
        added: tl.tuple = ()
        for index in tl.static_range(WEIGHTS):
            products = gradients
            if not ONES:
                weight = first_weight + index
                tap = split_tap(weight // layer.group_inputs, layer.axes)
                cells, inside = under_tap(layer.x, layer.axes, image, position, tap, live)
                products *= load_inputs(layer, cells, channel, weight % layer.group_inputs, inside).to(SUM)
            added += (sums[index] + products,)
        sums = added

    for index in tl.static_range(WEIGHTS):
        weight = first_weight + index
        where = (
            part * OUTPUTS + channel,
            split_tap(weight // layer.group_inputs, layer.axes),
            weight % layer.group_inputs,
        )
        blend_and_store(layer.epilogue, tl.sum(sums[index], 0)[None, :], layer.w, where, exists & (weight < FILTER))
