"""What kernels are compiled for, and the sizes and strides that reach them at run time."""

import math
from typing import NamedTuple, Self

from dnnkit.backends.cpu import targets
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.copy import Pixels
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.backends.cpu.window import Window
from dnnkit.core.dtypes import DType
from dnnkit.ops.im2col.problem import ColumnStrides, ImageStrides, PatchProblem

IMAGE, COLUMNS, PAD_VALUE = range(3)  # a kernel's arrays


class Layer(NamedTuple):
    target: targets.Target
    dtype: DType
    image_dtype: DType
    groups: int
    channels: int  # of a group
    windows: tuple[Window, ...]  # depth, height and width
    image: str  # "interleaved" if a group's channels lie side by side, "planar" if a row's cells do, or "strided"
    adjacent_pixels: bool  # whether an interleaved pixel's channels continue those of the one before
    columns: str  # "patches" if a patch is contiguous, "planes" if a tap's positions are, or "strided"
    adjacent_patches: bool  # whether a contiguous patch follows that of the position before
    groups_inner: bool  # whether, in the columns, groups lie closer than positions

    @classmethod
    def of(cls, problem: PatchProblem) -> Self:
        patches, strides, size = problem.patches, problem.image_strides, problem.image.dtype.size
        groups, channels, steps = patches.groups, patches.group_channels, problem.column_strides
        contiguous = "patches" if patches.order == "gemm" else "planes"
        columns = contiguous if problem.columns.is_unit_stride(2) else "strided"
        channel_stride = strides.channel or (strides.group if channels == 1 else 0)
        # Whether, in the image, a group's channels continue those of the one before.
        adjacent_groups = groups == 1 or strides.group == channels * channel_stride
        if columns == "planes" and adjacent_groups:
            groups, channels = 1, groups * channels
        planar = problem.image.is_unit_stride(-1)
        interleaved = channel_stride == size or (channels == 1 and planar and (groups == 1 or not adjacent_groups))
        if columns == "planes" and planar and (channels == 1 or not interleaved):
            interleaved = False
        return cls(
            target=targets.current(problem.dtype.accumulator),
            dtype=problem.dtype,
            image_dtype=problem.image.dtype,
            groups=groups,
            channels=channels,
            windows=tuple(Window(axis.window, axis.stride, axis.dilation) for axis in patches.volume),
            image="interleaved" if interleaved else "planar" if planar else "strided",
            adjacent_pixels=interleaved and strides.width == channels * size,
            columns=columns,
            adjacent_patches=columns == "patches"
            and (patches.positions == 1 or steps.position == patches.taps * channels * problem.dtype.size),
            groups_inner=0 < abs(steps.group) < abs(steps.position) and groups > 1,
        )

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    def tap(self, depth: Index, height: Index, width: Index) -> Index:
        return (depth * self.windows[1].taps + height) * self.windows[2].taps + width


def layer_arguments(problem: PatchProblem) -> dict[str, int]:
    image = problem.image_strides
    if problem.patches.group_channels == 1:  # so that groups of one may stand for channels
        image = image._replace(channel=image.group)
    arguments = {f"image.{name}": stride for name, stride in image._asdict().items()}
    arguments |= {f"columns.{name}": stride for name, stride in problem.column_strides._asdict().items()}
    for index, axis in enumerate(problem.patches.volume):
        arguments |= {f"size.{index}": axis.size, f"output.{index}": axis.output, f"before.{index}": axis.before}
    return arguments | dict(zip(("columns.start", "columns.end"), problem.columns.span))


class Arrays:
    """The image and the columns inside a kernel. Strides that the layer fixes are constants."""

    def __init__(self, b: KernelBuilder, layer: Layer) -> None:
        self.layer, self._image, self._columns = layer, b.array(IMAGE), b.array(COLUMNS)
        self.sizes, self.outputs, self.befores = (
            [b.argument(f"{name}.{axis}") for axis in range(3)] for name in ("size", "output", "before")
        )
        self.image: dict[str, Index] = {name: b.argument(f"image.{name}") for name in ImageStrides._fields}
        if layer.image != "strided":
            self.image["channel" if layer.image == "interleaved" else "width"] = layer.image_dtype.size
        if layer.adjacent_pixels:
            self.image["width"] = layer.channels * layer.image_dtype.size
        self.columns: dict[str, Index] = {name: b.argument(f"columns.{name}") for name in ColumnStrides._fields}
        if layer.columns == "patches":
            self.columns |= {"channel": layer.dtype.size, "tap": layer.channels * layer.dtype.size}
            if layer.adjacent_patches:
                self.columns["position"] = layer.taps * layer.channels * layer.dtype.size
        elif layer.columns == "planes":
            self.columns["position"] = layer.dtype.size

    def cells(self, *index: Index) -> Pixels:
        """The row of the image from this image, group, channel, depth, height and width on."""
        start = self._image + sum(i * stride for i, stride in zip(index, self.image.values(), strict=True))
        return Pixels(start, self.layer.image_dtype, self.image["width"], self.image["channel"])

    def entries(self, image: Index, group: Index, channel: Index, tap: Index, *position: Index) -> Pixels:
        """The columns' entries of that tap, from this depth, height and width of the output on."""
        depth, height, width = position
        index = image, group, channel, tap, (depth * self.outputs[1] + height) * self.outputs[2] + width
        start = self._columns + sum(i * stride for i, stride in zip(index, self.columns.values()))
        return Pixels(start, self.layer.dtype, self.columns["position"], self.columns["channel"])


def floor_divide(b: Builder, value: Value, divisor: int) -> tuple[Value, Value]:
    """The quotient and the remainder of a value that cropping may have made negative."""
    if divisor == 1:
        return value, b.index(0)
    quotient = (value + (divisor << 31)) // divisor - (1 << 31)
    return quotient, value - quotient * divisor
