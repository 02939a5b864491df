"""Depthwise layers in 2-D and 3-D, by multiply-adds on registers.

A thread keeps its filter's weights, and adds each input row of its run to every output row whose window holds it. So a
load feeds up to a whole window of products: large windows are bound by the multiply-adds, and small ones by memory.
"""

import functools

import triton
import triton.language as tl

from dnnkit.backends.gpu import views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import finish, load_bias
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import split_tap
from dnnkit.ops.conv.gpu import runs as geometry
from dnnkit.ops.conv.gpu.layer import Layer, weight_offsets
from dnnkit.ops.conv.gpu.runs import Runs, Shape
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.problem import ConvProblem


def variants(problem: ConvProblem, card: Card) -> list[Variant]:
    found = []
    for shape in geometry.shapes(problem):
        seconds = functools.partial(geometry.seconds, problem, card, shape, at_once=geometry.run_count(problem, shape))
        rows = min(geometry.heights(problem), key=seconds)
        program = functools.partial(_program, problem, card, shape, rows)
        found.append(Variant.of(problem, str(shape), seconds(rows), program))
    return found


def _program(problem: ConvProblem, card: Card, shape: Shape, rows: int) -> Program:
    count = geometry.program_count(problem, shape, rows, geometry.run_count(problem, shape))
    arguments = geometry.arguments_of(problem, card, shape, rows)
    resident = geometry.resident(problem, shape)
    return Program(kernel=_depthwise_conv, arguments=arguments, count=count, warps=geometry.WARPS, resident=resident)


@triton.jit
def _depthwise_conv(grid: Grid, layer: Layer, runs: Runs) -> None:
    run, channel, _, first, end = geometry.begin_strip(grid, layer, runs)
    place = geometry.place_of(layer, runs, run, channel, run >= 0)
    bias = load_bias(layer.epilogue, channel, channel >= 0)
    weights: tl.tuple = ()
    for tap in tl.static_range(layer.taps):
        at = weight_offsets(layer, channel, 0, split_tap(tl.full((), tap, channel.dtype), layer.axes), 0)
        weights += (tl.load(layer.w.start + at).to(tl.float32),)

    zeros = (tl.zeros(channel.shape, tl.float32),) * runs.COLUMNS
    sums = (zeros,) * runs.OPEN_ROWS  # by their age
    ahead = geometry.input_rows(layer, runs, place, first, end)
    for step in range(first, end + runs.OPEN_ROWS - 1):
        inputs, ahead = geometry.widened(ahead), geometry.input_rows(layer, runs, place, step + 1, end)
        sums = geometry.aged(sums, zeros)
        if geometry.meets_the_image(layer, runs, step):
            sums = _multiplied(layer, runs, sums, inputs, weights)
        else:
            sums = _beside_padding(layer, runs, sums, weights)
        if step - (runs.OPEN_ROWS - 1) >= first:
            _store(layer, runs, place, step - (runs.OPEN_ROWS - 1), sums[runs.OPEN_ROWS - 1], bias)


@triton.jit
def _multiplied(layer: Layer, runs: Runs, sums: tl.tuple, inputs: tl.tuple, weights: tl.tuple) -> tl.tuple:
    HEIGHT: tl.constexpr = layer.axes[runs.HEIGHT].window
    STRIDE: tl.constexpr = layer.axes[runs.HEIGHT].stride
    WIDTH: tl.constexpr = layer.axes[runs.HEIGHT + 1].window
    ACROSS: tl.constexpr = layer.axes[runs.HEIGHT + 1].stride
    rows: tl.tuple = ()
    for age in tl.static_range(runs.OPEN_ROWS):
        cells: tl.tuple = ()
        for j in tl.static_range(runs.COLUMNS):
            total = sums[age][j]
            for index in tl.static_range(runs.PLANES * STRIDE):
                if age * STRIDE + index % STRIDE < HEIGHT:
                    for tap in tl.static_range(WIDTH):
                        weight = weights[(index // STRIDE * HEIGHT + age * STRIDE + index % STRIDE) * WIDTH + tap]
                        total += inputs[index][j * ACROSS + tap] * weight
            cells += (total,)
        rows += (cells,)
    return rows


@triton.jit
def _beside_padding(layer: Layer, runs: Runs, sums: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """Rows of zeros add nothing, unless a weight is not finite."""
    WIDTH: tl.constexpr = layer.axes[runs.HEIGHT + 1].window
    rows: tl.tuple = ()
    for age in tl.static_range(runs.OPEN_ROWS):
        nothing = tl.zeros_like(weights[0])
        for tap in tl.static_range(layer.taps):
            if tap // WIDTH % layer.axes[runs.HEIGHT].window // layer.axes[runs.HEIGHT].stride == age:
                nothing += 0.0 * weights[tap]
        cells: tl.tuple = ()
        for j in tl.static_range(runs.COLUMNS):
            cells += (sums[age][j] + nothing,)
        rows += (cells,)
    return rows


@triton.jit
def _store(layer: Layer, runs: Runs, place: tl.tuple, row: tl.tensor, sums: tl.tuple, bias: tl.tensor) -> None:
    where, columns = geometry.output_row(layer, runs, place, row)
    start = layer.out.start + views.offsets_at(layer.out, *where)
    for j in tl.static_range(runs.COLUMNS):
        addend = None
        if layer.residual is not None:
            at = views.offsets_at(layer.residual, *where) + j * layer.residual.steps[runs.HEIGHT + 1]
            addend = tl.load(layer.residual.start + at, mask=j < columns)
        result, pointers = finish(layer.epilogue, sums[j], bias, addend), start + j * layer.out.steps[runs.HEIGHT + 1]
        if layer.epilogue.blends:
            result += layer.epilogue.beta * tl.load(pointers, mask=j < columns).to(tl.float32)
        tl.store(pointers, result.to(start.dtype.element_ty), mask=j < columns)
