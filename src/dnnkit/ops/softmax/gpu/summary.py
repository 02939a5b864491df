"""What a softmax or its gradient must know of a row, and how an element's result follows from that.

A summary is a pair: the highest value, and the sum of exp(x - highest). For log-softmax the sum leaves out the highest
term, which is 1 and would swallow the small ones. Going backward, and for `fast`, only a plain sum counts.
One element has a summary too, so one function serves elements, tiles and the parts of a row.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import maths


class Method(NamedTuple):
    backward: Any
    log: Any
    shifts: Any  # whether the highest value is subtracted
    rough: Any  # see maths.py
    outside: Any  # the value of an element that does not count


@triton.jit
def term_of(values: tl.tuple, method: Method) -> tl.tensor:
    """What an element adds. `values` holds x, or dy and y."""
    return values[0] * values[1] if method.backward and not method.log else values[0]


@triton.jit
def of_terms(terms: tl.tensor, method: Method) -> tl.tuple:
    """The summary of each alone."""
    if method.shifts:
        total = tl.full(terms.shape, 0 if method.log else 1, terms.dtype)
    else:
        total = terms if method.backward else maths.exp(terms, method.rough)
    return terms, total


@triton.jit
def of_nothing(like: tl.tensor) -> tl.tuple:
    return tl.full(like.shape, float("-inf"), like.dtype), tl.zeros_like(like)


@triton.jit
def joined(summaries: tl.tuple, method: Method, AXIS: tl.constexpr = None) -> tl.tuple:
    """Of several tiles of summaries: lane by lane, and also along any AXIS."""
    highest = _highest(summaries[0][0], AXIS)
    for each in tl.static_range(1, len(summaries)):
        highest = tl.maximum(highest, _highest(summaries[each][0], AXIS))
    total, ties = -0.0, -1.0
    for each in tl.static_range(len(summaries)):
        value, share = summaries[each]
        if method.shifts:
            shifted = value - _shift(highest)
            if method.log:
                ties += _sum(tl.where(shifted == 0, 1.0, 0.0), AXIS)
                share = tl.where(shifted == 0, share, (1 + share) * maths.exp(shifted, method.rough))
            else:
                share *= maths.exp(shifted, method.rough)
        total += _sum(share, AXIS)
    if method.shifts and method.log:
        total += tl.maximum(ties, 0.0)
    return highest, total


@triton.jit
def factors_of(summary: tl.tuple, method: Method) -> tl.tuple:
    """What `result` takes for a row: a shift, and a number to multiply by or to subtract."""
    highest, total = summary
    if method.backward:
        factor = total
    elif method.log and method.shifts:
        factor = maths.log1p(total)
    else:
        total = tl.where(total == 0, 1.0, total)  # as it is for a row that is all masked
        factor = maths.log(total) if method.log else 1 / total
    return _shift(highest), factor


@triton.jit
def result(values: tl.tuple, factors: tl.tuple, method: Method) -> tl.tensor:
    shift, factor = factors
    if method.backward:
        dy, y = values
        found = dy - maths.exp(y, method.rough) * factor if method.log else y * (dy - factor)
    else:
        x = values[0] - shift if method.shifts else values[0]
        found = x - factor if method.log else maths.exp(x, method.rough) * factor
    return found


@triton.jit
def _shift(highest: tl.tensor) -> tl.tensor:
    return tl.where(highest == float("-inf"), 0.0, highest)


@triton.jit
def _highest(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(tile, AXIS, keep_dims=True) if AXIS is not None else tile


@triton.jit
def _sum(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(tile, AXIS, keep_dims=True) if AXIS is not None else tile
