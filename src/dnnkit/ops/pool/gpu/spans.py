"""Where windows lie, inside a kernel: the counterpart of ops/pool/windows.py."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, divided, divisors_of, grid_for
from dnnkit.backends.gpu.views import reaches
from dnnkit.ops.pool.problem import PoolProblem
from dnnkit.ops.pool.windows import Windows


class KernelWindows(NamedTuple):
    size: Any  # these four are Divisors
    output: Any
    stride: Any
    dilation: Any
    window: Any
    before: Any
    end: Any
    counted_from: Any  # the cells that an average divides by
    counted_to: Any
    uneven: Any
    dilated: Any


def grid_of(problem: PoolProblem, card: Card) -> Grid:
    coordinates = [
        (each.size + 1) * (each.output + 1)
        if each.uneven
        else abs(each.axis.before)
        + abs(each.axis.after)
        + each.size
        + each.axis.extent
        + each.axis.dilation
        + 16 * each.axis.stride
        for each in problem.axes
    ]
    return grid_for(card, [*reaches(problem.image, problem.pooled, problem.indices), *coordinates])


def counted(windows: Windows, count_padding: bool) -> tuple[int, int]:
    return (-windows.axis.before, windows.size + windows.axis.after) if count_padding else (0, windows.end)


def has_one_divisor(windows: Windows, count_padding: bool) -> bool:
    """Whether every tap of every window counts."""
    axis, (low, high) = windows.axis, counted(windows, count_padding)
    return (
        not windows.uneven
        and low <= -axis.before
        and (windows.output - 1) * axis.stride - axis.before + axis.extent <= high
    )


def kernel_windows(windows: Windows, count_padding: bool, grid: Grid) -> KernelWindows:
    axis = windows.axis
    divisors = divisors_of((axis.size, windows.output, axis.stride, axis.dilation), grid)
    numbers = map(grid.integer, (axis.window, axis.before, windows.end, *counted(windows, count_padding)))
    return KernelWindows._make((*divisors, *numbers, windows.uneven, axis.dilation > 1))


@triton.jit
def span(windows: KernelWindows, number: tl.tensor) -> tl.tuple:
    """That window's first cell that counts, and the number of those."""
    if windows.uneven:
        first = divided(number * windows.size.value, windows.output)[0]
        count = divided((number + 1) * windows.size.value - 1, windows.output)[0] + 1 - first
    else:
        skipped = _taps_below(windows, number, 0)
        first = number * windows.stride.value - windows.before + skipped * windows.dilation.value
        count = _taps_below(windows, number, windows.end) - skipped
    return first, count


@triton.jit
def weight(windows: KernelWindows, number: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """This axis's factor in that window's average."""
    if windows.uneven:
        count = span(windows, number)[1]
    else:
        count = _taps_below(windows, number, windows.counted_to) - _taps_below(windows, number, windows.counted_from)
    return 1 / tl.maximum(count, 1).to(TYPE)


@triton.jit
def holders(windows: KernelWindows, cell: tl.tensor) -> tl.tuple:
    """The first of the windows that span `cell`, and the number of those. A dilated one may still step over it."""
    if windows.uneven:
        first = divided(cell * windows.output.value, windows.size)[0]
        last = divided((cell + 1) * windows.output.value - 1, windows.size)[0]
    else:
        padded, reach = cell + windows.before, (windows.window - 1) * windows.dilation.value
        first = divided(tl.maximum(padded - reach, 0) + windows.stride.value - 1, windows.stride)[0]
        last = tl.minimum(divided(tl.maximum(padded, 0), windows.stride)[0], windows.output.value - 1)
        last = tl.where((padded >= 0) & (cell < windows.end), last, -1)
    return first, last + 1 - first


@triton.jit
def is_tap(windows: KernelWindows, number: tl.tensor, cell: tl.tensor) -> tl.tensor:
    """For a window that spans `cell`."""
    return divided(cell + windows.before - number * windows.stride.value, windows.dilation)[1] == 0


@triton.jit
def _taps_below(windows: KernelWindows, number: tl.tensor, cell: tl.tensor) -> tl.tensor:
    taps = tl.maximum(cell + windows.before - number * windows.stride.value, 0)
    if windows.dilated:
        taps = divided(taps + windows.dilation.value - 1, windows.dilation)[0]
    return tl.minimum(taps, windows.window)
