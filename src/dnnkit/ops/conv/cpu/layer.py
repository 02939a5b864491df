"""A problem in two parts: what a kernel is specialised on, and the sizes and strides that reach it at run time."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from dnnkit.backends.cpu import floats, targets
from dnnkit.backends.cpu.copy import Pixels
from dnnkit.backends.cpu.epilogue import EpilogueForm, epilogue_arguments
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.backends.cpu.window import Window
from dnnkit.core.dtypes import DType
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu.mirrored import MirroredProblem
from dnnkit.ops.conv.cpu.phases import Phases
from dnnkit.ops.conv.problem import ConvProblem

ARRAYS = ("x", "w", "bias", "residual", "out")
DIMENSIONS = ("image", "depth", "row", "column")
AXES = DIMENSIONS[1:]


class Layout(NamedTuple):
    dtype: DType
    interleaved: bool  # whether a pixel's channels lie side by side
    column_stride: int | None  # known if it is that of a dense array, which lets copies take a faster path

    @classmethod
    def of(cls, spec: ArraySpec) -> Self:
        interleaved = spec.is_unit_stride(1)
        dense = spec.dtype.size * (spec.shape[1] if interleaved else 1)
        return cls(spec.dtype, interleaved, dense if spec.strides[-1] == dense or spec.shape[-1] == 1 else None)


class Tensor(NamedTuple):
    """An array of images, as a kernel sees it. Strides are in bytes."""

    start: Value
    dtype: DType
    strides: tuple[Index, ...]  # for each of DIMENSIONS
    channel_stride: Index

    def offset(self, pixel: Sequence[Index]) -> Index:
        return sum((index * stride for index, stride in zip(pixel, self.strides)), 0)

    def moved(self, pixel: Sequence[Index] = (), channel: Index = 0) -> "Tensor":
        return self._replace(start=self.start + (self.offset(pixel) + channel * self.channel_stride))

    def run(self, pixel: Sequence[Index], step: int = 1) -> Pixels:
        """The pixels from that one on, along its row."""
        return Pixels(self.moved(pixel).start, self.dtype, self.strides[-1] * step, self.channel_stride)


class Layer(NamedTuple):
    target: targets.Target
    groups: int
    group_inputs: int
    group_outputs: int
    windows: tuple[Window, ...]
    padding_mode: str | None  # None if no padding is read
    x: Layout
    out: Layout
    residual: Layout | None
    bias: Layout | None
    epilogue: EpilogueForm
    phases: tuple[Phases, ...]  # of stride 1, except in the data gradient of a strided layer
    mirrored: bool  # whether it is a data gradient
    input: str = "x"  # the array that the windows read

    @classmethod
    def of(cls, problem: ConvProblem) -> Self:
        # Any padding counts, read or not, so that the kernel does not depend on whether the image's size is odd.
        padded = any(axis.before > 0 or axis.after > 0 for axis in problem.axes)
        bias = Layout(problem.bias.dtype, problem.bias.is_unit_stride(0), None) if problem.bias else None
        plain = tuple(Phases(axis.window) for axis in problem.volume)
        return cls(
            targets.current(problem.dtype),
            problem.groups,
            problem.group_inputs,
            problem.group_outputs,
            tuple(Window(axis.window, axis.stride, axis.dilation) for axis in problem.volume),
            problem.padding_mode if padded else None,
            Layout.of(problem.x),
            Layout.of(problem.out),
            Layout.of(problem.residual) if problem.residual else None,
            bias,
            EpilogueForm.of(problem.epilogue),
            problem.phases if isinstance(problem, MirroredProblem) else plain,
            isinstance(problem, MirroredProblem),
        )

    @property
    def dtype(self) -> DType:
        return self.x.dtype

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def groups_in_a_vector(self) -> int:
        """As many as fit with their inputs and with their outputs, and at least one."""
        return min(max(self.lanes // max(self.group_inputs, self.group_outputs), 1), self.groups)

    @property
    def window(self) -> tuple[int, ...]:
        """That of the weights, where `windows` are the coarse ones."""
        return tuple(phases.taps for phases in self.phases)

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def phase_count(self) -> int:
        return math.prod(phases.stride for phases in self.phases)

    def over_outputs(self) -> "Layer":
        """A window of one cell over `out`, which then goes by the name of x. The weights' gradient reads dy so."""
        windows, phases = (Window(1, 1, 1),) * 3, (Phases(1),) * 3
        return self._replace(x=self.out, windows=windows, phases=phases, padding_mode="zeros", input="out")

    def tensor(self, b: KernelBuilder, name: str) -> Tensor:
        """x, out or residual."""
        layout: Layout = getattr(self, name)
        name = self.input if name == "x" else name
        outer = (b.argument(f"{name}.{dimension}") for dimension in DIMENSIONS[:-1])
        column = layout.column_stride or b.argument(f"{name}.column")
        channel = layout.dtype.size if layout.interleaved else b.argument(f"{name}.channel")
        return Tensor(b.array(ARRAYS.index(name)), layout.dtype, (*outer, column), channel)

    def load_bias(self, b: KernelBuilder, channel: Index, count: int) -> Value:
        if self.bias is None:
            return b.constant(floats.sum_type(b, self.dtype), 0)
        stride = self.bias.dtype.size if self.bias.interleaved else b.argument("bias.channel")
        stored = Pixels(b.array(ARRAYS.index("bias")), self.bias.dtype, 0, stride).read(b, 0, channel, count)
        return floats.widen(b, self.bias.dtype, b.resize(stored, self.lanes))

    def load_bias_of(self, b: KernelBuilder, channel: Index) -> Value:
        """That one channel's, in every lane."""
        return b.shuffle(self.load_bias(b, channel, 1), [0] * self.lanes)

    def cell(self, b: KernelBuilder, axis: int, output: Index) -> Value:
        """Where the first tap of that output falls: outside the image, if in the padding."""
        before = b.argument(f"before.{AXES[axis]}") if self.input == "x" else b.index(0)
        return output * self.windows[axis].stride - before

    def cells_read(self, b: KernelBuilder, axis: int) -> Value:
        """Those of the image, up to the last that a window covers."""
        return b.argument(f"{'read' if self.input == 'x' else 'outputs'}.{AXES[axis]}")

    def source(self, b: KernelBuilder, axis: int, cell: Value) -> tuple[Value, Value]:
        """The cell of the image that stands at `cell`, and whether there is one rather than a zero.

        A tile that overhangs the output never sees a cell beyond those that the output reads: it could hold a NaN.
        """
        if self.padding_mode in (None, "zeros"):
            return cell, cell.in_range(self.cells_read(b, axis))
        size, cell = b.argument(f"size.{AXES[axis]}"), b.at_most(cell, b.argument(f"last.{AXES[axis]}"))
        if self.padding_mode == "reflect":
            cell = b.select(cell < 0, -cell, b.select(cell < size, cell, 2 * size - 2 - cell))
        elif self.padding_mode == "circular":
            period = b.argument(f"period.{AXES[axis]}")
            cell += b.select(cell < 0, period, b.select(cell < size, 0, -period))
        else:
            cell = b.clamp(cell, 0, size - 1)
        return cell, cell.equals(cell)


def volume_strides(spec: ArraySpec) -> tuple[int, ...]:
    """Those of depth, row and column."""
    return (0,) * (5 - len(spec.shape)) + spec.strides[2:]


def output_sizes(problem: ConvProblem) -> tuple[int, ...]:
    return problem.batch, *(axis.output for axis in problem.volume)


def output_cells(problem: ConvProblem) -> tuple[int, ...]:
    """Depth, rows and columns. Unlike `output_sizes`, they count every phase."""
    return (1, 1, *problem.out.shape[2:])[-3:]


def layer_arguments(problem: ConvProblem) -> dict[str, float]:
    arguments = epilogue_arguments(problem.epilogue)
    for name in ("x", "w", "residual", "out"):
        if spec := getattr(problem, name):
            strides = (*spec.strides[:2], *volume_strides(spec))
            arguments |= {f"{name}.{each}": stride for each, stride in zip(("image", "channel", *AXES), strides)}
    for name, axis in zip(AXES, problem.volume):
        arguments |= {f"size.{name}": axis.size, f"before.{name}": axis.before, f"period.{name}": axis.period}
        last = (axis.output - 1) * axis.stride + axis.extent - 1 - axis.before
        arguments |= {f"last.{name}": last, f"read.{name}": min(max(last + 1, 0), axis.size)}
    arguments |= {f"outputs.{name}": size for name, size in zip(DIMENSIONS, output_sizes(problem))}
    arguments |= {f"cells.{name}": size for name, size in zip(AXES, output_cells(problem))}
    if isinstance(problem, MirroredProblem):
        arguments |= {"w.offset": problem.w_offset, "w.group": problem.w_group_stride}
    else:
        arguments |= {"w.offset": 0, "w.group": problem.group_outputs * problem.w.strides[0]}
    if problem.bias:
        arguments["bias.channel"] = problem.bias.strides[0]
    return arguments
