"""Direct convolution by plain multiply-adds, for any problem.

A lane is one output channel of one pixel, and walks its own group's inputs under the window. So depthwise layers
fill every lane, and groups never mix. Each product takes one load through the L1 cache, which bounds the speed.
"""

import functools

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import finish_and_store, load_bias
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import split_pixel, split_tap, under_tap
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.gpu.layer import Layer, layer_arguments, weight_offsets
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.problem import ConvProblem


def variants(problem: ConvProblem, card: Card) -> list[Variant]:
    is_depthwise = problem.group_inputs == problem.group_outputs == 1
    if not problem.x.is_unit_stride(1):
        lanes, channels, product_ns = 2048, 4, 0.07
    elif is_depthwise and views.vector_length(problem.x) > 1:
        lanes, channels, product_ns = 2048, 32, 0.03 + 0.006 * problem.dtype.size
    else:
        lanes, channels, product_ns = 1024, 32, 0.12
    channels = min(channels, triton.next_power_of_2(problem.out_channels))
    pixels = lanes // channels
    count = ceil_div(problem.pixels, pixels) * ceil_div(problem.out_channels, channels)

    steps = problem.taps * problem.group_inputs
    busy_ns = (steps + 1) * lanes * product_ns
    seconds = cost.seconds(
        card, programs=count, resident=6, busy_ns=busy_ns, alone_ns=2 * busy_ns, memory_bytes=problem.bytes_moved
    )
    program = functools.partial(_program, problem, card, pixels, channels, count)
    return [Variant.of(problem, f"plain {pixels}x{channels}", seconds, program)]


def _program(problem: ConvProblem, card: Card, pixels: int, channels: int, count: int) -> Program:
    window = problem.axes[-1].window
    constants = {"PIXELS": pixels, "CHANNELS": channels, "UNROLL": window if window <= 7 else 4}
    return Program(kernel=_plain_conv, arguments=layer_arguments(problem, card) | constants, count=count, warps=4)


@triton.jit
def _plain_conv(grid: Grid, layer: Layer, PIXELS: tl.constexpr, CHANNELS: tl.constexpr, UNROLL: tl.constexpr) -> None:
    OUTPUTS: tl.constexpr = layer.groups * layer.group_outputs
    BLOCKS: tl.constexpr = (OUTPUTS + CHANNELS - 1) // CHANNELS
    program = begin(grid)
    pixel = program // BLOCKS * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = program % BLOCKS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    image, position = split_pixel(pixel, layer.axes)
    live = (pixel < layer.pixels) & (channel < OUTPUTS)

    bias = load_bias(layer.epilogue, channel, channel < OUTPUTS)
    sums = plain_sums(grid, layer, image, position, channel, live, UNROLL)
    finish_and_store(layer.epilogue, sums, bias, layer.residual, layer.out, (image, position, channel), live)


@triton.jit
def plain_sums(
    grid: Grid,
    layer: Layer,
    image: tl.tensor,
    position: tl.tuple,
    channel: tl.tensor,
    live: tl.tensor,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """The sums of a tile, given its pixels as a column and its output channels as a row."""
    SUM: tl.constexpr = tl.float64 if layer.x.start.dtype.element_ty == tl.float64 else tl.float32
    group, output = channel // layer.group_outputs, channel % layer.group_outputs
    exists = channel < layer.groups * layer.group_outputs
    sums = tl.zeros(live.shape, SUM)
    for step in tl.range(layer.taps * layer.group_inputs, loop_unroll_factor=UNROLL):
        tap = split_tap(as_index(step, grid) // layer.group_inputs, layer.axes)
        within = as_index(step, grid) % layer.group_inputs
        cells, inside = under_tap(layer.x, layer.axes, image, position, tap, live)
        inputs = load_inputs(layer, cells, channel, within, inside)
        weights = tl.load(layer.w.start + weight_offsets(layer, group, output, tap, within), mask=exists, other=0.0)
        sums += inputs.to(SUM) * weights.to(SUM)
    return sums


@triton.jit
def load_inputs(layer: Layer, cells: tl.tensor, channel: tl.tensor, within: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """For each output channel, the input of its group that is numbered `within`."""
    offsets = cells + (channel // layer.group_outputs * layer.group_inputs + within) * layer.x.channel_step
    if layer.group_inputs * layer.group_outputs > 1 and layer.x.channels_inner:
        inputs = views.load_singly(layer.x.start + offsets, mask)
    else:
        inputs = views.load(layer.x, offsets, mask)
    return inputs
