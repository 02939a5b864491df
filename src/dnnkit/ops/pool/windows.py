"""Where the windows of a pooling lie along one axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import Axis, parse_axes, per_axis
from dnnkit.core.integers import ceil_div


@dataclass(frozen=True, slots=True)
class Windows:
    """Tap t of window p is cell p * stride + t * dilation - before, and counts if it is from 0 to below `end`.

    Uneven windows, which are adaptive pooling's, instead run from floor(p * size / output) to below
    ceil((p + 1) * size / output). Their `axis.window` is the most cells that one has, and they have no padding.
    """

    axis: Axis
    output: int
    uneven: bool = False

    @property
    def size(self) -> int:
        return self.axis.size

    @property
    def end(self) -> int:
        """Negative padding crops the cells from here on, which ceil_mode would otherwise reach."""
        return self.axis.size + min(self.axis.after, 0)

    @property
    def may_be_empty(self) -> bool:
        """Whether some window might have no cell."""
        axis, last_start = self.axis, (self.output - 1) * self.axis.stride - self.axis.before
        return not self.uneven and (axis.before >= axis.extent or last_start >= self.end or axis.dilation > self.end)

    @property
    def most_covering(self) -> int:
        """No cell is in more windows."""
        about = ceil_div(self.output, self.size) + 1 if self.uneven else ceil_div(self.axis.extent, self.axis.stride)
        return min(about, self.output)

    def cells(self) -> np.ndarray:
        """As [window, tap], with -1 for the taps that do not count. Taps that count for no window may be left out."""
        first, count = self.spans()
        taps = np.arange(max(count.max(), 1))
        return np.where(taps < count[:, None], first[:, None] + taps * self.axis.dilation, -1)

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Each window's first cell that counts, and the number of those."""
        p, axis = np.arange(self.output), self.axis
        if self.uneven:
            first = p * self.size // self.output
            return first, -(-(p + 1) * self.size // self.output) - first
        start = p * axis.stride - axis.before
        skipped = self._taps_below(0)
        return start + skipped * axis.dilation, self._taps_below(self.end) - skipped

    def divisors(self, *, count_padding: bool) -> np.ndarray:
        """Each window's taps. Those beyond the padding never count."""
        return self._taps_below(self.size + self.axis.after) if count_padding and not self.uneven else self.spans()[1]

    def _taps_below(self, cell: int) -> np.ndarray:
        start = np.arange(self.output) * self.axis.stride - self.axis.before
        return np.clip(-((start - cell) // self.axis.dilation), 0, self.axis.window)


POINT = Windows(Axis(), 1)


def sliding(
    image: tuple[int, ...], window: Any, stride: Any, padding: Any, dilation: Any, *, ceil_mode: bool
) -> tuple[Windows, ...]:
    sizes = tuple(per_axis("window", window, len(image)))
    axes = parse_axes(image, sizes, sizes if stride is None else stride, padding, dilation)
    return tuple(Windows(axis, _rounded_up(axis) if ceil_mode else axis.output) for axis in axes)


def _rounded_up(axis: Axis) -> int:
    """No window starts in the padding after the image."""
    fitting = ceil_div(axis.before + axis.size + axis.after - axis.extent, axis.stride) + 1
    return min(fitting, ceil_div(axis.before + axis.size + min(axis.after, 0), axis.stride))


def adaptive(image: tuple[int, ...], output_size: Any) -> tuple[Windows, ...]:
    """Windows that are in fact even are given as sliding ones."""
    if checks.is_sequence(output_size) and len(output_size) == len(image):
        output_size = [size if each is None else each for size, each in zip(image, output_size)]
    found = []
    for size, output in zip(image, per_axis("output_size", output_size, len(image))):
        if size * output >= 2**62:
            raise InvalidArgument(f"output_size {output} is too large for an axis of {size} cells")
        longest = (size + output - np.gcd(size, output).item() - 1) // output + 1
        stride = size // output if size % output == 0 else 1
        found.append(Windows(Axis(size, longest, stride), output, uneven=size % output != 0))
    return tuple(found)
