"""A copy on a GPU: one pass whose speed is that of memory, in square tiles if the layouts differ."""

import functools

import triton
import triton.language as tl

from dnnkit.backends.gpu import elementwise
from dnnkit.backends.gpu.blend import widened
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.core.dtypes import BOOLEAN
from dnnkit.ops import gpu_candidates
from dnnkit.ops.copy.problem import CopyProblem


def _programs(problem: CopyProblem, card: Card, tiling: elementwise.Tiling) -> list[Program]:
    """A store converts to the type of `out`, so each function only makes that conversion the right one."""
    x, out = problem.arrays
    numbers: tuple[int, ...] = ()
    if not problem.converts:
        function = unchanged
    elif out.dtype == BOOLEAN:
        function = _nonzero
    elif out.dtype.is_integer and not x.dtype.is_integer:
        function, numbers = _saturated, (8 * out.dtype.size - (out.dtype.limits[0] < 0), out.dtype.limits[0] < 0)
    else:
        function = _before_16_bits if out.dtype.size == 2 else unchanged
    return [elementwise.program(card, tiling, function, numbers or None, (x,), out)]


variants = functools.partial(gpu_candidates.tilings, _programs)
why_not, candidates = gpu_candidates.why_not, functools.partial(gpu_candidates.candidates, variants)


@triton.jit
def unchanged(tiles: tl.tuple, numbers: None) -> tl.tensor:
    return tiles[0]


@triton.jit
def _nonzero(tiles: tl.tuple, numbers: None) -> tl.tensor:
    x = tiles[0]
    return tl.where((x if x.dtype.is_int() else widened(x)) == 0, 0, 1)


@triton.jit
def _saturated(tiles: tl.tuple, numbers: tl.tuple) -> tl.tensor:
    """`numbers` are the result's bits without any sign, and whether it has one."""
    BITS: tl.constexpr = numbers[0]
    WHOLE: tl.constexpr = tl.int64 if BITS > 31 else tl.int32
    x = widened(tiles[0])
    too_high, lowest = x >= 2.0**BITS, -(2.0**BITS) if numbers[1] else 0.0
    fitting = tl.where(x > lowest, tl.where(too_high, 0.0, x), tl.where(x == x, lowest, 0.0))
    return tl.where(too_high, tl.full((), 2**BITS - 1, WHOLE), fitting.to(WHOLE))


@triton.jit
def _before_16_bits(tiles: tl.tuple, numbers: None) -> tl.tensor:
    """A float32 whose last bit says whether anything was cut off, so that rounding it again equals rounding once."""
    x = tiles[0]
    single = x.to(tl.float32)
    if x.dtype.primitive_bitwidth >= 32 and x.dtype != tl.float32:
        exact, back = x.to(tl.float64), single.to(tl.float64)
        bits = single.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(exact)).to(tl.int32)
        single = (bits | (back != exact).to(tl.int32)).to(tl.float32, bitcast=True)
    return single
