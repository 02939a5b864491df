"""The gradient of a network's input: a 2-D image of up to 4 channels, in a 16-bit type.

A phase by itself would read all of dy for each tap, to fill a few lanes. Here the lanes of a product are the channels,
the phases and the rows of the window together. A program walks down a strip of dy, multiplies each row once for each
shift along it, and adds the products to the rows of dx that are still open. Reading dy for each shift bounds the speed.
"""

import functools
from dataclasses import replace

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import finish_and_store, load_bias
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import kernel_axes
from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.gpu.layer import Layer, Phase, layer_arguments
from dnnkit.ops.conv.gpu.strips import Strips, best_rows, place, strip_count, strips_of
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.conv.gradient_problems import DataGradientProblem

_COLUMNS = 64
_CHANNELS = tl.constexpr(4)
_AGES = tl.constexpr(4)  # the most cells of dy that reach one of dx, along an axis


def variants(problem: DataGradientProblem, card: Card) -> list[Variant]:
    if not _accepts(problem):
        return []
    blocks = _in_blocks(problem)
    if _shared_bytes(blocks, stages=2) > card.shared_bytes:
        return []
    seconds = functools.partial(_seconds, blocks, card)
    rows = best_rows(blocks, seconds)
    program = functools.partial(_program, problem, blocks, card, rows)
    return [Variant.of(blocks, f"stem in blocks {_COLUMNS}x{_depth(blocks)}", seconds(rows), program)]


def _accepts(problem: DataGradientProblem) -> bool:
    forward = problem.forward
    return (
        len(forward.axes) == 2
        and problem.dy.dtype.size == 2
        and forward.groups == 1
        and forward.in_channels <= _CHANNELS.value
        and forward.out_channels <= 128
        and all(a.dilation == 1 and a.stride <= 2 and a.window <= _AGES.value * a.stride for a in forward.axes)
    )


def _in_blocks(problem: DataGradientProblem) -> Phase:
    """A convolution of dy, each of whose outputs stands for a block of dx: one cell of every phase."""
    axes = []
    for axis in problem.forward.axes:
        window, skipped = ceil_div(axis.window, axis.stride), axis.before // axis.stride
        outputs = ceil_div(axis.size + axis.before % axis.stride, axis.stride)
        axes.append(Axis(axis.output, window, before=window - 1 - skipped, after=outputs + skipped - axis.output))
    return Phase(
        x=problem.dy,
        w=problem.w,
        bias=problem.bias,
        residual=None,
        out=problem.out,
        axes=tuple(axes),
        groups=1,
        padding_mode="zeros",
        epilogue=problem.epilogue,
    )


def _depth(blocks: Phase) -> int:
    return max(triton.next_power_of_2(blocks.in_channels), 16)


def _shared_bytes(blocks: Phase, stages: int) -> int:
    return 2 * blocks.axes[1].window * _depth(blocks) * (64 + stages * _COLUMNS) + (8 << 10)


def _seconds(blocks: Phase, card: Card, rows: int) -> float:
    element_ns = 0.03 if views.vector_length(blocks.x) == 8 else 0.2
    step_ns = 200 + blocks.axes[1].window * _COLUMNS * _depth(blocks) * element_ns
    busy_ns = (rows + blocks.axes[0].window + 3) * step_ns
    return cost.seconds(
        card,
        programs=strip_count(blocks, _COLUMNS, rows),
        resident=2,
        busy_ns=busy_ns,
        alone_ns=1.5 * busy_ns,
        memory_bytes=blocks.x.nbytes + blocks.out.nbytes,
    )


def _program(problem: DataGradientProblem, blocks: Phase, card: Card, rows: int) -> Program:
    arguments = layer_arguments(blocks, card)
    grid, layer = arguments["grid"], arguments["layer"]
    within_blocks = [replace(axis, before=axis.before % axis.stride) for axis in problem.forward.axes]
    arguments |= {
        "layer": layer._replace(out=layer.out._replace(vectors=False, channels_inner=True)),
        "cells": kernel_axes(within_blocks, "zeros", grid),
        "strips": strips_of(blocks, grid, rows),
        "COLUMNS": _COLUMNS,
        "DEPTH": _depth(blocks),
    }
    stages = 3 if 2 * _shared_bytes(blocks, 3) <= card.shared_bytes else 2
    count = strip_count(blocks, _COLUMNS, rows)
    return Program(kernel=_stem_data, arguments=arguments, count=count, warps=4, stages=stages)


@triton.jit
def _stem_data(
    grid: Grid, layer: Layer, cells: tl.tuple, strips: Strips, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    """`layer` is over blocks, and `cells` has the axes of dx."""
    SHIFTS: tl.constexpr = layer.axes[1].window
    BLOCK: tl.constexpr = cells[0].stride * cells[1].stride * _CHANNELS
    image, column, first, end = place(begin(grid), layer, strips, COLUMNS)
    depth = as_index(tl.arange(0, DEPTH), grid)

    row_tap, column_tap, channel = _split_lane(as_index(tl.arange(0, _AGES * BLOCK)[None, :], grid), cells)
    used = (row_tap < cells[0].window) & (channel < layer.group_outputs)
    weights: tl.tuple = ()
    for shift in tl.static_range(SHIFTS):
        tap = column_tap + shift * cells[1].stride
        at = views.offsets_at(layer.w, depth[:, None], (row_tap, tap), channel)
        exists = used & (tap < cells[1].window) & (depth[:, None] < layer.group_inputs)
        weights += (tl.load(layer.w.start + at, mask=exists, other=0.0),)
    in_last_shift = column_tap + (SHIFTS - 1) * cells[1].stride < cells[1].window

    down, across, channel = _split_lane(as_index(tl.arange(0, BLOCK)[None, :], grid), cells)
    dx_column = column * cells[1].stride + across - cells[1].before
    live = (image < layer.batch) & (channel < layer.group_outputs) & (dx_column >= 0) & (dx_column < cells[1].size)
    bias = load_bias(layer.epilogue, channel, channel < layer.group_outputs)

    zeros = tl.zeros((COLUMNS, BLOCK), tl.float32)
    sums = (zeros, zeros, zeros)  # of the next three rows of blocks
    for step in range(first - (layer.axes[0].window - 1), end):
        row = step + (layer.axes[0].window - 1) - layer.axes[0].before
        readable = (
            (image < layer.batch) & (row >= 0) & (row < layer.axes[0].size) & (depth < layer.group_inputs)[None, :]
        )
        products = tl.zeros((COLUMNS, _AGES * BLOCK), tl.float32)
        for shift in tl.static_range(SHIFTS - 1, -1, -1):
            cell = column + (SHIFTS - 1 - shift) - layer.axes[1].before
            offsets = views.offsets_at(layer.x, image, (row, cell), depth[None, :])
            gradients = views.load(layer.x, offsets, readable & (cell >= 0) & (cell < layer.axes[1].size))
            products = tl.dot(gradients, weights[shift], products)
            if shift == SHIFTS - 1 and cells[1].window % cells[1].stride:
                products = tl.where(in_last_shift, products, 0.0)  # A zero weight would not stop a NaN.
        ages = _by_age(tl.where(used, products, 0.0))
        complete = sums[0] + ages[0]
        sums = (sums[1] + ages[1], sums[2] + ages[2], ages[3])

        dx_row = step * cells[0].stride + down - cells[0].before
        wanted = live & (step >= first) & (dx_row >= 0) & (dx_row < cells[0].size)
        finish_and_store(layer.epilogue, complete, bias, None, layer.out, (image, (dx_row, dx_column), channel), wanted)


@triton.jit
def _split_lane(lane: tl.tensor, cells: tl.tuple) -> tl.tuple:
    """Its row, its column within a block, and its channel."""
    return lane // (cells[1].stride * _CHANNELS), lane // _CHANNELS % cells[1].stride, lane % _CHANNELS


@triton.jit
def _by_age(products: tl.tensor) -> tl.tuple:
    """The four quarters of each row."""
    even, odd = products.reshape(products.shape[0], 2, 2, products.shape[1] // 4).permute(0, 3, 1, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth
