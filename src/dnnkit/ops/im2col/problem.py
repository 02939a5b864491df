"""What im2col and col2im compute, without their data."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dnnkit.core import checks, operands
from dnnkit.core.command_lines import changed, geometry_flags, listed, one_or_each
from dnnkit.core.dtypes import DTYPES, INT8, INT32, UINT8, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import Axis, parse_axes
from dnnkit.core.parameters import element
from dnnkit.core.spec import MOST_ELEMENTS, ArraySpec, channels_last_order, check_size, check_type

TYPES = (*DTYPES.values(), INT8, UINT8)
ORDERS = ("gemm", "unfold")


class ImageStrides(NamedTuple):
    """In bytes. Missing outer axes have size 1."""

    image: int
    group: int
    channel: int
    depth: int
    height: int
    width: int


class ColumnStrides(NamedTuple):
    """In bytes. The two orders hold the same five indices, so to a kernel they differ only in these."""

    image: int
    group: int
    channel: int
    tap: int
    position: int


@dataclass(frozen=True)
class Patches:
    """The shapes of an image and of its columns."""

    image_shape: tuple[int, ...]  # N, C, *spatial or N, G, C/G, *spatial
    axes: tuple[Axis, ...]
    groups: int
    order: str

    @classmethod
    def parse(
        cls,
        name: str,
        shape: tuple[int, ...],
        window: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        order: Any,
    ) -> Self:
        """`name` is the argument that gave `shape`."""
        groups, order = checks.integer("groups", groups, 1), checks.one_of("order", order, ORDERS)
        windows = window if checks.is_sequence(window) else [window] * (len(shape) - 2)
        rank = len(windows)
        if not 1 <= rank <= 3 or len(shape) - rank not in (2, 3):
            raise InvalidArgument(
                f"{name} must have dimensions N, C and 1 to 3 spatial ones, or N, G, C/G and one for each value of"
                f" window; got shape {shape} and window {window!r}"
            )
        if min(shape[1:]) < 1:
            raise InvalidArgument(f"only the batch of {name} may be empty, got shape {shape}")
        if len(shape) - rank == 3:
            if groups not in (1, shape[1]):
                raise InvalidArgument(
                    f"groups={groups}, but with window {window!r}, {name} of shape {shape} has {shape[1]} groups"
                )
            groups = shape[1]
        elif shape[1] % groups:
            raise InvalidArgument(f"{name} has {shape[1]} channels, which groups={groups} does not divide")
        sizes = tuple(checks.integer("window", each, 1) for each in windows)
        patches = cls(shape, parse_axes(shape[-rank:], sizes, stride, padding, dilation), groups, order)
        check_size(name, shape)
        check_size("the matrix of columns", patches.columns_shape)
        return patches

    @property
    def has_group_dimension(self) -> bool:
        return len(self.image_shape) == len(self.axes) + 3

    @property
    def batch(self) -> int:
        return self.image_shape[0]

    @property
    def channels(self) -> int:
        return math.prod(self.image_shape[1 : -len(self.axes)])

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def taps(self) -> int:
        return math.prod(axis.window for axis in self.axes)

    @property
    def positions(self) -> int:
        """Of the window, in one image."""
        return math.prod(axis.output for axis in self.axes)

    @property
    def volume(self) -> tuple[Axis, ...]:
        """Depth, height and width; missing outer axes have size 1."""
        return (Axis(),) * (3 - len(self.axes)) + self.axes

    @property
    def columns_shape(self) -> tuple[int, int, int]:
        if self.order == "gemm":
            return self.groups, self.batch * self.positions, self.taps * self.group_channels
        return self.batch, self.channels * self.taps, self.positions

    @property
    def image_order(self) -> tuple[int, ...]:
        """The layout that suits the order of the columns, outermost dimension first."""
        rank = len(self.image_shape)
        if self.order == "unfold":
            return tuple(range(rank))
        return (1, 0, *range(3, rank), 2) if self.has_group_dimension else channels_last_order(rank)


@dataclass(frozen=True)
class PatchProblem:
    """What the two directions share."""

    patches: Patches
    image: ArraySpec
    columns: ArraySpec

    @property
    def dtype(self) -> DType:
        return self.columns.dtype

    @property
    def image_strides(self) -> ImageStrides:
        patches, strides, rank = self.patches, self.image.strides, len(self.patches.axes)
        group = strides[1] * (1 if patches.has_group_dimension else patches.group_channels)
        return ImageStrides(strides[0], group, strides[-rank - 1], *(0,) * (3 - rank), *strides[-rank:])

    @property
    def column_strides(self) -> ColumnStrides:
        patches, (outer, middle, inner) = self.patches, self.columns.strides
        if patches.order == "gemm":
            return ColumnStrides(middle * patches.positions, outer, inner, inner * patches.group_channels, middle)
        channel = middle * patches.taps
        return ColumnStrides(outer, channel * patches.group_channels, channel, middle, inner)

    def _flags(self) -> list[str]:
        """Those that differ from their defaults."""
        patches, axes = self.patches, self.patches.axes
        shape = patches.batch, patches.channels, *(axis.size for axis in axes)
        strides, interleaved = self.image_strides, self.image.is_unit_stride(-len(axes) - 1)
        group_first = patches.has_group_dimension and strides.group > strides.width
        layout = "contiguous" if not interleaved else "group_first" if group_first else "channels_last"
        flags = [
            *geometry_flags(axes),
            ("groups", patches.groups, 1),
            ("order", patches.order, "gemm"),
            ("dtype", self.dtype.name, "float32"),
            ("layout", layout, "channels_last"),
            ("device", str(self.image.device), "cpu"),
        ]
        return [f"--input {listed(shape)} --window {one_or_each([axis.window for axis in axes])}", *changed(flags)]


class Im2colProblem(PatchProblem):
    operations = 0
    out_order = (0, 1, 2)

    @classmethod
    def parse(
        cls,
        *,
        x: ArraySpec | None,
        window: Any,
        out: ArraySpec | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        order: Any = "gemm",
    ) -> Self:
        """Check the arguments of `dk.im2col`, but for pad_value."""
        x = operands.operand("x", x, TYPES)
        patches = Patches.parse("x", x.shape, window, stride, padding, dilation, groups, order)
        out = out or ArraySpec.dense(patches.columns_shape, cls.out_order, x.dtype, x.device)
        if out.dtype != x.dtype:
            raise InvalidArgument(f"out has type {out.dtype}, but x has type {x.dtype}")
        _check_columns("out", out, patches)
        return cls(patches, x, out)

    @property
    def out(self) -> ArraySpec:
        return self.columns

    @property
    def bytes_moved(self) -> int:
        patches = self.patches
        cells_read = math.prod(min(axis.size, axis.output * axis.window) for axis in patches.axes)
        return patches.batch * patches.channels * cells_read * self.dtype.size + self.columns.nbytes

    def parameters(self, *, pad_value: Any = 0) -> np.ndarray:
        """pad_value, as an array of the image's type without dimensions."""
        return element("pad_value", pad_value, self.dtype)

    def command_line(self) -> str:
        return " ".join(["im2col", *self._flags()])


class Col2imProblem(PatchProblem):
    @classmethod
    def parse(
        cls,
        *,
        columns: ArraySpec | None,
        x_shape: Any,
        window: Any,
        out: ArraySpec | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        order: Any = "gemm",
    ) -> Self:
        """Check the arguments of `dk.col2im`."""
        columns = operands.operand("columns", columns, TYPES)
        shape = checks.shape("x_shape", x_shape, MOST_ELEMENTS)
        patches = Patches.parse("x_shape", shape, window, stride, padding, dilation, groups, order)
        _check_columns("columns", columns, patches)
        dtype = columns.dtype
        if dtype.is_integer and patches.taps * 255 > INT32.limits[1]:
            raise InvalidArgument(f"a sum could pass int32: window {window!r} has {patches.taps} taps")
        out = out or ArraySpec.dense(shape, patches.image_order, dtype, columns.device)
        check_type("out", out, (dtype, INT32) if dtype.is_integer else (dtype,))
        if out.shape != shape:
            raise InvalidArgument(f"out must have shape {shape}, got {out.shape}")
        return cls(patches, out, columns)

    @property
    def out(self) -> ArraySpec:
        return self.image

    @property
    def out_order(self) -> tuple[int, ...]:
        return self.patches.image_order

    @property
    def operations(self) -> int:
        return self.columns.size

    @property
    def bytes_moved(self) -> int:
        return self.columns.nbytes + self.image.nbytes

    def command_line(self) -> str:
        return " ".join(["col2im", *self._flags()])


def _check_columns(name: str, spec: ArraySpec, patches: Patches) -> None:
    if spec.shape != patches.columns_shape:
        raise InvalidArgument(
            f"{name} must have shape {patches.columns_shape} for order={patches.order!r} and an image of shape"
            f" {patches.image_shape}, got {spec.shape}"
        )
