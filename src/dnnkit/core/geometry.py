"""How a window slides over an image: shared by every primitive that has one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.integers import ceil_div

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


@dataclass(frozen=True, slots=True)
class Axis:
    """One spatial axis. Tap t of output p reads cell p * stride + t * dilation - before."""

    size: int = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # negative padding crops
    after: int = 0

    @property
    def extent(self) -> int:
        """The cells from the first tap to the last."""
        return (self.window - 1) * self.dilation + 1

    @property
    def output(self) -> int:
        return (self.size + self.before + self.after - self.extent) // self.stride + 1

    @property
    def reads_padding(self) -> bool:
        return self.before > 0 or (self.output - 1) * self.stride + self.extent - self.before > self.size

    @property
    def pads_evenly(self) -> bool:
        """Whether `before` on both sides would give the same windows."""
        return self.before >= 0 and replace(self, after=self.before).output == self.output

    @property
    def period(self) -> int:
        """The cells left after cropping, which is what circular padding repeats."""
        return self.size + min(self.before, 0) + min(self.after, 0)

    def outputs_inside(self, tap: int) -> range:
        """Those for which that tap reads a cell of the image."""
        edges = (ceil_div(cell + self.before - tap * self.dilation, self.stride) for cell in (0, self.size))
        return range(*(min(max(edge, 0), self.output) for edge in edges))

    def source(self, cells: np.ndarray, mode: str) -> np.ndarray:
        """The cell of the image that stands at each of `cells`, or -1 for a zero."""
        below, above = {
            "zeros": (-1, -1),
            "reflect": (-cells, 2 * (self.size - 1) - cells),
            "replicate": (0, self.size - 1),
            "circular": (cells + self.period, cells - self.period),
        }[mode]
        return np.where(cells < 0, below, np.where(cells >= self.size, above, cells))


def parse_axes(
    image: tuple[int, ...], window: tuple[int, ...], stride: Any, padding: Any, dilation: Any, mode: str = "zeros"
) -> tuple[Axis, ...]:
    """Check the geometry as callers spell it, and give one Axis for each spatial dimension."""
    axes = _axes(image, window, stride, padding, dilation)
    for index, axis in enumerate(axes):
        where = f"on spatial axis {index} of size {axis.size}"
        if axis.period < 1:
            raise InvalidArgument(f"padding {(axis.before, axis.after)} crops every cell {where}")
        if axis.output < 1:
            raise InvalidArgument(
                f"the window of {axis.window} (dilation {axis.dilation}) spans {axis.extent} cells,"
                f" which do not fit {where} with padding {(axis.before, axis.after)}"
            )
        most = {"reflect": axis.size - 1, "circular": axis.period}.get(mode)
        if most is not None and max(axis.before, axis.after) > most:
            raise InvalidArgument(
                f"padding_mode={mode!r} allows padding of at most {most} {where}, got {(axis.before, axis.after)}"
            )
    return axes


def unfitted_axes(window: tuple[int, ...], stride: Any, padding: Any, dilation: Any) -> tuple[Axis, ...]:
    """The geometry where the image's size is yet to be found. So their sizes, and "same" padding, mean nothing."""
    return _axes((1,) * len(window), window, stride, padding, dilation)


def is_same(padding: Any) -> bool:
    return isinstance(padding, str) and padding == "same"


def _axes(
    image: tuple[int, ...], window: tuple[int, ...], stride: Any, padding: Any, dilation: Any
) -> tuple[Axis, ...]:
    strides, dilations = per_axis("stride", stride, len(image)), per_axis("dilation", dilation, len(image))
    unpadded = [Axis(*values) for values in zip(image, window, strides, dilations)]
    return tuple(
        Axis(axis.size, axis.window, axis.stride, axis.dilation, *pair)
        for axis, pair in zip(unpadded, _padding_pairs(padding, unpadded))
    )


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> list[int]:
    values = value if checks.is_sequence(value) else [value] * rank
    if len(values) != rank:
        raise InvalidArgument(f"{name} must be an integer or one for each of {rank} spatial axes, got {value!r}")
    return [checks.integer(name, each, least) for each in values]


def _padding_pairs(padding: Any, axes: list[Axis]) -> list[tuple[int, int]]:
    if isinstance(padding, str):
        if checks.one_of("a named padding", padding, ("valid", "same")) == "valid":
            return [(0, 0)] * len(axes)
        totals = [max((ceil_div(a.size, a.stride) - 1) * a.stride + a.extent - a.size, 0) for a in axes]
        return [(total // 2, total - total // 2) for total in totals]
    entries = padding if checks.is_sequence(padding) else [padding] * len(axes)
    pairs = [entry if checks.is_sequence(entry) else (entry, entry) for entry in entries]
    if len(pairs) != len(axes) or any(len(pair) != 2 for pair in pairs):
        raise InvalidArgument(
            f"padding must be 'valid', 'same', an integer, or for each of {len(axes)} spatial axes an integer"
            f" or a nested pair (before, after); got {padding!r}"
        )
    least = -checks.LARGEST_OPTION
    return [(checks.integer("padding", b, least), checks.integer("padding", a, least)) for b, a in pairs]
