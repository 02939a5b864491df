"""The arguments that the kernels share, and where a channel lies in each array."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.arguments import VECTOR_BYTES, Pointer, Scalar
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import divisors_of, grid_for
from dnnkit.backends.gpu.views import View
from dnnkit.backends.gpu.window import kernel_axes
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.im2col.problem import Im2colProblem, PatchProblem


class Layer(NamedTuple):
    """The columns are a View with two spatial axes, the tap and the position. Channels are counted within a group."""

    image: View
    columns: View
    axes: Any
    divisors: Any  # for each axis, the extent of the pixels that the kernel walks
    image_group_step: Any
    columns_group_step: Any
    pixels: Any  # through the whole batch: positions of the window for im2col, cells of the image for col2im
    groups: Any
    channels: Any
    taps: Any


def layer_arguments(problem: PatchProblem, card: Card) -> dict[str, Any]:
    patches, expands = problem.patches, isinstance(problem, Im2colProblem)
    extents = [axis.output if expands else axis.size for axis in patches.axes]
    pixels, channels = patches.batch * math.prod(extents), patches.group_channels
    spans = [(spec.span[1] - spec.span[0]) // spec.dtype.size for spec in (problem.image, problem.columns)]
    reaches = [axis.size + abs(axis.before) + abs(axis.after) + axis.stride + axis.extent for axis in patches.axes]
    squares = [axis.stride * axis.dilation for axis in patches.axes] + [axis.stride**2 for axis in patches.axes]
    counts = [pixels, patches.channels * patches.taps, *spans]
    grid = grid_for(card, [*counts, *reaches, *squares])

    def view(slot: int, spec: ArraySpec, strides: tuple[int, ...], interleaved: bool) -> tuple[View, Scalar]:
        outer, group, channel, *steps = (stride // spec.dtype.size for stride in strides)
        multiple = 1
        if interleaved and spec.aligned:
            multiple = math.gcd(VECTOR_BYTES // spec.dtype.size, channels, outer, group, *steps)
        return View(
            start=Pointer(slot, spec.dtype, spec.aligned),
            outer_step=grid.integer(outer, multiple),
            channel_step=1 if interleaved else grid.integer(channel),
            steps=tuple(grid.integer(step, multiple) for step in steps),
            vectors=multiple > 1,
            channels_inner=interleaved or not 0 < steps[-1] < (channel if channels > 1 else group),
        ), grid.integer(group, multiple)

    rank, strides = len(extents), problem.image_strides
    interleaved = channels > 1 and problem.image.is_unit_stride(-rank - 1)
    image, image_group = view(int(not expands), problem.image, (*strides[:3], *strides[-rank:]), interleaved)
    rows = patches.order == "gemm" and problem.columns.is_unit_stride(2)
    columns, columns_group = view(int(expands), problem.columns, problem.column_strides, rows)
    axes, divisors = kernel_axes(patches.axes, "zeros", grid), divisors_of(extents, grid)
    sizes = grid.integer(pixels), patches.groups, channels, patches.taps
    return {"grid": grid, "layer": Layer(image, columns, axes, divisors, image_group, columns_group, *sizes)}


@triton.jit
def channel_offsets(layer: Layer, channel: tl.tensor) -> tl.tuple:
    """In the image and in the columns, of channels that are numbered through all groups."""
    if layer.groups == 1:
        in_image = channel * layer.image.channel_step
        in_columns = channel * layer.columns.channel_step
    else:
        group, within = channel // layer.channels, channel % layer.channels
        in_image = group * layer.image_group_step + within * layer.image.channel_step
        in_columns = group * layer.columns_group_step + within * layer.columns.channel_step
    return in_image, in_columns
