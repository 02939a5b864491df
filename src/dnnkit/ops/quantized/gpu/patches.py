"""The im2col matrix as int8, with the zero point in its padding: a block of it, and a kernel that stores it whole.

It has a row for each output pixel and group. Storing it is bound by memory, since each input is written once a tap.
"""

import functools
from dataclasses import replace

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, as_index, begin
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.window import split_pixel, under_tap
from dnnkit.core.dtypes import INT8
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.gpu.gather import reduction_block
from dnnkit.ops.conv.gpu.layer import Layer
from dnnkit.ops.quantized.gpu import codes
from dnnkit.ops.quantized.gpu.epilogue import load_padded
from dnnkit.ops.quantized.gpu.layer import PATCHES, integer_arguments
from dnnkit.ops.quantized.gpu.variant import Variant
from dnnkit.ops.quantized.problem import QuantizedProblem

STORED = Pointer(PATCHES, INT8, True)

_BLOCK_BYTES = 4096


def may_pad(problem: QuantizedProblem) -> bool:
    """Whatever the size of the image."""
    return any(axis.window > 1 or axis.reads_padding for axis in problem.axes)


def storing(variant: Variant, problem: QuantizedProblem, card: Card, length: int) -> Variant:
    """`variant` after a launch that stores the matrix for it, in rows of `length`, which is a multiple of 32."""
    size = problem.pixels * problem.groups * length
    memory_ns = (problem.x.nbytes + 2 * size) / cost.MEMORY_BYTES_PER_NS  # The matrix is written, and read again.
    gather_ns = 0.3 * size / views.vector_length(problem.x, problem.group_inputs)
    return replace(
        variant,
        name=f"stored {variant.name}",
        seconds=variant.seconds + (2 * cost.LAUNCH_NS + max(memory_ns, gather_ns) / card.multiprocessors) * 1e-9,
        patches=functools.partial(_program, problem, card, length),
        patch_bytes=size,
    )


def _program(problem: QuantizedProblem, card: Card, length: int) -> Program:
    depth = min(length & -length, 128)
    pixels = _BLOCK_BYTES // depth
    constants = {"LENGTH": length, "PIXELS": pixels, "DEPTH": depth, "PADS": may_pad(problem)}
    arguments = integer_arguments(problem, card, bundle=1) | constants | {"stored": STORED, "PTX": card.runs_ptx}
    count = ceil_div(problem.pixels, pixels) * problem.groups
    return Program(kernel=_store_patches, arguments=arguments, count=count, warps=4, stages=3)


@triton.jit
def _store_patches(
    grid: Grid,
    layer: Layer,
    stored: tl.tensor,
    LENGTH: tl.constexpr,
    PIXELS: tl.constexpr,
    DEPTH: tl.constexpr,
    PADS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    program = begin(grid)
    pixel, group = program // layer.groups * PIXELS + tl.arange(0, PIXELS)[:, None], program % layer.groups
    image, position = split_pixel(pixel, layer.axes)
    live = pixel < layer.pixels
    rows = stored_row(layer, stored, pixel, group, LENGTH) + tl.arange(0, DEPTH)[None, :]
    for step in range(LENGTH // DEPTH):
        block = gather(layer, (image, position, group), live, as_index(step, grid), DEPTH, PADS, PTX)
        tl.store(rows + step * DEPTH, block, mask=live)


@triton.jit
def stored_row(layer: Layer, stored: tl.tensor, pixel: tl.tensor, group: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """The matrix may pass 2**31 bytes when no array of the call does."""
    return stored + (pixel.to(tl.int64) * layer.groups + group) * LENGTH


@triton.jit
def gather(
    layer: Layer,
    where: tl.tuple,
    live: tl.tensor,
    step: tl.tensor,
    DEPTH: tl.constexpr,
    PADS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The block of that step for the rows at `where`: image, position and group. Past their ends it holds anything."""
    image, position, group = where
    tap, depth, exists = reduction_block(layer, step, DEPTH)
    cells, inside = under_tap(layer.x, layer.axes, image, position, tap, tl.full(live.shape, True, tl.int1))
    offsets = cells + (group * layer.group_inputs + depth) * layer.x.channel_step
    return codes.as_int8(load_padded(layer, offsets, inside if PADS else None, live & exists), PTX)
