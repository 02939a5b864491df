"""The gradient of a depthwise layer's weights in 2-D and 3-D, by multiply-adds on registers.

A thread keeps a sum for each weight of its filter, and multiplies each input row of its run by every row of dy whose
window holds it. It takes run after run, and its sums are a split of their own, so no two threads meet. Large windows
are bound by the multiply-adds, and small ones by memory.
"""

import functools

import triton
import triton.language as tl

from dnnkit.backends.gpu import views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import split_tap
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu import runs as geometry
from dnnkit.ops.conv.gpu.layer import Layer
from dnnkit.ops.conv.gpu.runs import Runs, Shape
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.gpu.weight_gradient.splits import MOST_TERMS, split
from dnnkit.ops.conv.problem import ConvProblem

Shares = dict[int, tuple[int, int]]  # by the number of splits: the rows of a strip, and the runs that have threads


def variants(problem: ConvProblem, card: Card, settings: Settings) -> list[Variant]:
    found = []
    for shape in geometry.shapes(problem):
        shares = _shares(problem, card, shape)
        variant = split(
            problem,
            card,
            settings,
            name=str(shape),
            counts=shares,
            seconds=functools.partial(_seconds, problem, card, shape, shares),
            program=functools.partial(_program, card, shape, shares),
            stores_anywhere=False,
            filters_inner=True,
        )
        found.append(variant)
    return found


def _shares(problem: ConvProblem, card: Card, shape: Shape) -> Shares:
    """Those whose threads fill the card once, or in part."""
    count, places = geometry.run_count(problem, shape), geometry.resident(problem, shape) * card.multiprocessors
    found = {}
    for rows in geometry.heights(problem):
        strips, least = geometry.strip_count(problem, rows), ceil_div(count * rows * shape.columns, MOST_TERMS)
        filling = places // strips * geometry.THREADS.value * shape.channels // problem.groups
        for quarters in (1, 2, 3, 4):
            at_once = min(max(filling * quarters // 4, least), count)
            at_once = even_share(count, at_once)
            found[strips * at_once] = rows, at_once
    return found


def _seconds(problem: ConvProblem, card: Card, shape: Shape, shares: Shares, splits: int) -> float:
    return 1.3 * geometry.seconds(problem, card, shape, *shares[splits])  # The rows of dy move as they age.


def _program(card: Card, shape: Shape, shares: Shares, problem: ConvProblem, splits: int) -> Program:
    rows, at_once = shares[splits]
    arguments = geometry.arguments_of(problem, card, shape, rows, reach=splits * problem.w.size)
    arguments["layer"] = arguments["layer"]._replace(w=arguments["layer"].w._replace(outer_step=1))
    arguments["at_once"] = arguments["grid"].integer(at_once)
    count = geometry.program_count(problem, shape, rows, at_once)
    resident = geometry.resident(problem, shape)
    return Program(kernel=_depthwise_weights, arguments=arguments, count=count, warps=geometry.WARPS, resident=resident)


@triton.jit
def _depthwise_weights(grid: Grid, layer: Layer, runs: Runs, at_once: tl.tensor) -> None:
    share, channel, strip, first, end = geometry.begin_strip(grid, layer, runs)
    zeros = (tl.zeros(channel.shape, tl.float32),) * runs.COLUMNS
    sums = (zeros[0],) * layer.taps
    for run in range(0, runs.count, at_once):
        place = geometry.place_of(layer, runs, run + share, channel, share < at_once)
        gradients = (zeros,) * runs.OPEN_ROWS  # by their age
        ahead = geometry.input_rows(layer, runs, place, first, end)
        newest = _gradient_row(layer, runs, place, first, end)
        for step in range(first, end + runs.OPEN_ROWS - 1):
            inputs, gradients = geometry.widened(ahead), geometry.aged(gradients, geometry.widened((newest,))[0])
            ahead = geometry.input_rows(layer, runs, place, step + 1, end)
            newest = _gradient_row(layer, runs, place, step + 1, end)
            if geometry.meets_the_image(layer, runs, step):
                sums = _multiplied(layer, runs, sums, inputs, gradients)

    output = (strip * at_once + share) * layer.groups + channel
    for tap in tl.static_range(layer.taps):
        at = views.offsets_at(layer.w, output, split_tap(tl.full((), tap, channel.dtype), layer.axes), 0)
        tl.store(layer.w.start + at, sums[tap], mask=share < at_once)


@triton.jit
def _gradient_row(layer: Layer, runs: Runs, place: tl.tuple, row: tl.tensor, end: tl.tensor) -> tl.tuple:
    where, columns = geometry.output_row(layer, runs, place, row)
    start, columns = layer.out.start + views.offsets_at(layer.out, *where), tl.where(row < end, columns, 0)
    cells: tl.tuple = ()
    for j in tl.static_range(runs.COLUMNS):
        cells += (tl.load(start + j * layer.out.steps[runs.HEIGHT + 1], mask=j < columns, other=0.0),)
    return cells


@triton.jit
def _multiplied(layer: Layer, runs: Runs, sums: tl.tuple, inputs: tl.tuple, gradients: tl.tuple) -> tl.tuple:
    HEIGHT: tl.constexpr = layer.axes[runs.HEIGHT].window
    STRIDE: tl.constexpr = layer.axes[runs.HEIGHT].stride
    WIDTH: tl.constexpr = layer.axes[runs.HEIGHT + 1].window
    ACROSS: tl.constexpr = layer.axes[runs.HEIGHT + 1].stride
    added: tl.tuple = ()
    for plane in tl.static_range(runs.PLANES):
        for row in tl.static_range(HEIGHT):
            for tap in tl.static_range(WIDTH):
                total = sums[(plane * HEIGHT + row) * WIDTH + tap]
                for j in tl.static_range(runs.COLUMNS):
                    total += inputs[plane * STRIDE + row % STRIDE][j * ACROSS + tap] * gradients[row // STRIDE][j]
                added += (total,)
    return added
