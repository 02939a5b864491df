"""The flags for windows and padding, which convolution and pooling share."""

from collections.abc import Sequence
from dataclasses import replace

from dnnkit.core import checks
from dnnkit.core.geometry import Axis
from dnnkit.replay.miopen.command import Flags


def axes_of(flags: Flags, sizes: Sequence[int], *names: str) -> list[Axis]:
    """`names` are those of the flags for the window, the stride and any dilation, without their axes' letters."""

    def axis(size: int, letter: str) -> Axis:
        pad = flags.integer(f"pad_{letter}")
        return replace(Axis(size, *(flags.integer(f"{name}_{letter}", 1) for name in names)), before=pad, after=pad)

    return list(map(axis, sizes, "dhw"[-len(sizes) :]))


def padded(axes: Sequence[Axis], flags: Flags) -> list[Axis]:
    """By --pad_mode, unless they are dilated. A window that is larger than the padded input still gives one output."""
    mode = checks.one_of("--pad_mode", flags["pad_mode"], ("default", "same", "valid"))

    def fitted(axis: Axis) -> Axis:
        pad = axis.before
        if mode != "default" and all(each.dilation == 1 for each in axes):
            pad = 0 if mode == "valid" else max(axis.window - (axis.size % axis.stride or axis.stride), 0) // 2
        return replace(axis, before=pad, after=max(pad, axis.extent - axis.size - pad))

    return list(map(fitted, axes))
