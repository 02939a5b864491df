"""The data gradient as a forward convolution: over dy, with the window flipped and its inputs and outputs exchanged."""

import math
from dataclasses import dataclass, replace
from typing import Self

from dnnkit.core.geometry import Axis
from dnnkit.core.integers import ceil_div
from dnnkit.ops.conv.cpu.phases import Phases
from dnnkit.ops.conv.gradient_problems import DataGradientProblem
from dnnkit.ops.conv.problem import ConvProblem


@dataclass(frozen=True, kw_only=True)
class MirroredProblem(ConvProblem):
    """Its axes are the coarse ones, with an output for each stride of cells. Its `w` is a view of the caller's."""

    phases: tuple[Phases, ...]  # for depth, rows and columns
    w_offset: int  # from the caller's first weight to the view's
    w_group_stride: int  # the view's first stride holds only within a group

    @classmethod
    def of(cls, problem: DataGradientProblem) -> Self:
        """For padding with zeros."""
        forward, w = problem.forward, problem.w
        first, depth = _live_taps(forward.axes[0]) if len(forward.axes) == 3 else (0, forward.axes[0])
        skipped = first * w.strides[2]
        strides = (*w.strides[:2], w.strides[2] * (depth.window > 1), *w.strides[3:])
        w = replace(w, shape=(*w.shape[:2], depth.window, *w.shape[3:]), strides=strides)
        axes, phases = zip(*map(_coarse, (depth, *forward.axes[1:])))
        group_stride = forward.group_outputs * w.strides[0] if forward.group_outputs > 1 else w.strides[0]
        output_stride = w.strides[1] if forward.group_inputs > 1 else group_stride
        flipped = replace(
            w,
            shape=(forward.in_channels, forward.group_outputs, *w.shape[2:]),
            strides=(output_stride, w.strides[0] * (forward.group_outputs > 1), *(-each for each in w.strides[2:])),
        )
        return cls(
            x=problem.dy,
            w=flipped,
            bias=problem.bias,
            residual=None,
            out=problem.out,
            axes=axes,
            groups=forward.groups,
            padding_mode="zeros",
            epilogue=problem.epilogue,
            phases=(Phases(1),) * (3 - len(phases)) + phases,
            w_offset=skipped + sum((taps - 1) * stride for taps, stride in zip(w.shape[2:], w.strides[2:])),
            w_group_stride=group_stride,
        )

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(axis.output for axis in self.axes)


def why_not_strided(problem: ConvProblem) -> str | None:
    """For an algorithm that has no phases."""
    if isinstance(problem, MirroredProblem) and any(phases.stride > 1 for phases in problem.phases):
        strides = tuple(phases.stride for phases in problem.phases[-len(problem.axes) :])
        return f"needs a stride of 1 in this direction, got {strides}"
    return None


def _live_taps(axis: Axis) -> tuple[int, Axis]:
    """The first tap that is kept, and the axis without those that meet only padding, as in a volume of few planes."""
    first = min(ceil_div(max(axis.before - (axis.output - 1) * axis.stride, 0), axis.dilation), axis.window - 1)
    last = max(min((axis.before + axis.size - 1) // axis.dilation, axis.window - 1), first)
    before, after = axis.before - first * axis.dilation, axis.after - (axis.window - 1 - last) * axis.dilation
    return first, replace(axis, window=last - first + 1, before=before, after=after)


def _coarse(axis: Axis) -> tuple[Axis, Phases]:
    before, shift = divmod(axis.extent - 1 - axis.before, axis.stride)
    # At stride 1 the coarse window is the window, and it is the one that has the dilation.
    coarse_dilation, dilation = (axis.dilation, 1) if axis.stride == 1 else (1, axis.dilation)
    phases = Phases(axis.window, axis.stride, dilation, shift)
    coarse = Axis(axis.output, phases.coarse_taps, 1, coarse_dilation, before)
    return replace(coarse, after=ceil_div(axis.size, axis.stride) - coarse.output), phases
