"""Integer convolution by plain multiply-adds, for any problem. It alone gives the saturating 16-bit sums.

A lane is one output channel of one pixel, and walks its own group's terms in pairs. Each product takes one load
through the L1 cache, which bounds the speed.
"""

import functools

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import split_pixel, split_tap, under_tap
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.ops.conv.gpu.layer import Layer
from dnnkit.ops.quantized.gpu import patches
from dnnkit.ops.quantized.gpu.epilogue import X_ZERO_POINT, load_factors, load_w_zero_point, requantize_and_store
from dnnkit.ops.quantized.gpu.layer import exact_program, integer_arguments
from dnnkit.ops.quantized.gpu.variant import Variant
from dnnkit.ops.quantized.problem import SATURATING_RUN, QuantizedProblem

_LANES = 1024
_PAIRS_IN_A_RUN = tl.constexpr(SATURATING_RUN // 2)


def variants(problem: QuantizedProblem, card: Card, *, stored: bool = False) -> list[Variant]:
    """`stored` is for saturating sums."""
    channels = min(32, triton.next_power_of_2(problem.out_channels))
    count = ceil_div(problem.pixels, _LANES // channels) * ceil_div(problem.out_channels, channels)
    busy_ns = (problem.terms + 1) * _LANES * 0.12
    seconds = cost.seconds(
        card, programs=count, resident=6, busy_ns=busy_ns, alone_ns=2 * busy_ns, memory_bytes=problem.bytes_moved
    )
    length = round_up(problem.terms, 32)
    program = functools.partial(_program, problem, card, channels, count, length if stored else 0)
    variant = Variant(f"plain {_LANES // channels}x{channels}", seconds, program)
    return [patches.storing(variant, problem, card, length) if stored else variant]


def _program(
    problem: QuantizedProblem, card: Card, channels: int, count: int, length: int, asymmetric: bool
) -> Program:
    """It subtracts the zero points from the codes, so asymmetric weights change nothing."""
    arguments = integer_arguments(problem, card) | {
        "stored": patches.STORED if length else None,
        "LENGTH": length,
        "PIXELS": _LANES // channels,
        "CHANNELS": channels,
        "DENSE_BITS": (problem.w.outlier_bits or 8) if problem.accumulate == "int16" else 0,
    }
    return exact_program(_integer_plain, arguments, count=count, warps=4)


@triton.jit
def _integer_plain(
    grid: Grid,
    layer: Layer,
    stored: tl.tensor,
    LENGTH: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DENSE_BITS: tl.constexpr,
) -> None:
    """Products saturate if their weight fits DENSE_BITS, which is 0 for exact sums."""
    TERMS: tl.constexpr = layer.taps * layer.group_inputs
    BLOCKS: tl.constexpr = (layer.epilogue.outputs + CHANNELS - 1) // CHANNELS
    program = begin(grid)
    pixel = program // BLOCKS * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = program % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    image, position = split_pixel(pixel, layer.axes)
    group, exists = channel // layer.group_outputs, channel < layer.epilogue.outputs
    live = (pixel < layer.pixels) & exists
    x_zero_point = tl.load(layer.epilogue.integers + X_ZERO_POINT)
    w_zero_point = load_w_zero_point(layer.epilogue, channel)

    sums = tl.zeros((PIXELS, CHANNELS), tl.int32)  # all but the products that are in `running`
    running = tl.zeros((PIXELS, CHANNELS), tl.int32)
    for step in range((TERMS + 1) // 2):
        pair = tl.zeros((PIXELS, CHANNELS), tl.int32)
        for half in tl.static_range(2):
            term = 2 * as_index(step, grid) + half
            tap, within = split_tap(term // layer.group_inputs, layer.axes), term % layer.group_inputs
            wanted = live & (term < TERMS)
            if stored is None:
                x = _input(layer, (image, position, group * layer.group_inputs + within), tap, wanted, x_zero_point)
            else:
                x = views.load_singly(patches.stored_row(layer, stored, pixel, group, LENGTH) + term, wanted)
                x = tl.where(wanted, x.to(tl.int32) + 128, x_zero_point)  # Only uint8 comes here, and it was lowered.
            offsets = views.offsets_at(layer.w, channel, tap, within)
            w = tl.load(layer.w.start + offsets, mask=exists & (term < TERMS), other=0).to(tl.int32)
            sums += (x - x_zero_point) * (w - w_zero_point)
            if DENSE_BITS:
                pair += x * tl.where((w >= -(1 << DENSE_BITS - 1)) & (w < 1 << DENSE_BITS - 1), w, 0)
        if DENSE_BITS:
            running = _saturated(running + _saturated(pair))
            ends_run = as_index(step, grid) % _PAIRS_IN_A_RUN == _PAIRS_IN_A_RUN - 1
            sums += tl.where(ends_run, running, 0) - pair
            running = tl.where(ends_run, 0, running)
    requantize_and_store(layer, sums + running, load_factors(layer.epilogue, channel), (image, position, channel), live)


@triton.jit
def _input(layer: Layer, where: tl.tuple, tap: tl.tuple, wanted: tl.tensor, zero_point: tl.tensor) -> tl.tensor:
    image, position, channel = where
    cells, inside = under_tap(layer.x, layer.axes, image, position, tap, wanted)
    loaded = views.load_singly(layer.x.start + cells + channel * layer.x.channel_step, inside)
    return tl.where(inside, loaded.to(tl.int32), zero_point)


@triton.jit
def _saturated(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -32768), 32767)
