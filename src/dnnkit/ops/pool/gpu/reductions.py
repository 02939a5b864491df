"""How cells combine into a window's result.

A state is a tuple of tiles: a sum, a maximum, or a maximum and its index. Index -1 means that there is no cell yet.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import maths
from dnnkit.ops.pool.problem import PoolProblem


class Method(NamedTuple):
    averages: Any
    indexed: Any  # whether the state has an index
    propagate_nan: Any
    outside: Any  # the value of a cell that does not count
    lowest: Any  # the result of a window without cells, or None if every one has some


def method_of(problem: PoolProblem) -> Method:
    if problem.mode == "avg":
        return Method(True, False, True, 0.0, None)
    dtype = problem.image.dtype
    # A window can miss the image only by lying beside it, or by straddling it between two taps.
    may_be_empty = any(
        each.axis.before >= each.axis.extent
        or (each.output - 1) * each.axis.stride - each.axis.before >= each.end
        or each.axis.dilation > each.end
        for each in problem.axes
        if not each.uneven
    )
    indexed, outside = may_be_empty or bool(problem.indices), dtype.lowest if dtype.is_integer else -math.inf
    return Method(False, indexed, problem.propagate_nan, outside, dtype.lowest if may_be_empty else None)


@triton.jit
def of_cell(value: tl.tensor, index: tl.tensor, method: Method) -> tl.tuple:
    if not method.propagate_nan:
        value = tl.where(value == value, value, method.outside)
    if method.indexed:
        state: tl.tuple = value, tl.broadcast_to(index, value.shape)
    else:
        state = (value,)
    return state


@triton.jit
def combined(earlier: tl.tuple, later: tl.tuple, method: Method) -> tl.tuple:
    if method.averages:
        state: tl.tuple = (earlier[0] + later[0],)
    elif method.indexed:
        wins = (later[0] > earlier[0]) | (later[0] != later[0]) | (earlier[1] < 0)
        state = tl.where(wins, later[0], earlier[0]), tl.where(wins, later[1], earlier[1])
    else:
        state = (maths.at_least(earlier[0], later[0]),)
    return state


@triton.jit
def reduced(state: tl.tuple, method: Method, AXIS: tl.constexpr) -> tl.tuple:
    """Along that axis of the tiles, whose lanes may hold the cells in any order."""
    value = state[0]
    if method.averages:
        found: tl.tuple = (tl.sum(value, AXIS, keep_dims=True),)
    else:
        is_nan = value != value
        highest = tl.max(tl.where(is_nan, method.outside, value), AXIS, keep_dims=True)
        last_nan = tl.max(tl.where(is_nan, state[1] if method.indexed else 0, -1), AXIS, keep_dims=True)
        if method.indexed:
            NONE: tl.constexpr = state[1].dtype.get_int_max_value()
            first = tl.min(tl.where((value == highest) & (state[1] >= 0), state[1], NONE), AXIS, keep_dims=True)
            index = tl.where(last_nan >= 0, last_nan, tl.where(first == NONE, -1, first))
        if value.dtype.is_floating():
            highest = tl.where(last_nan >= 0, float("nan"), highest)
        if method.indexed:  # noqa: SIM108
            found = highest, index
        else:
            found = (highest,)
    return found


@triton.jit
def maximum_of(state: tl.tuple, method: Method) -> tl.tensor:
    value = state[0]
    if method.lowest is not None:
        value = tl.where(state[1] < 0, tl.full((), method.lowest, value.dtype), value)
    return value


@triton.jit
def narrowed(indices: tl.tensor, like: tl.tensor) -> tl.tensor:
    """In the type of the kernel's own indices. One that does not fit becomes -1, which is no cell's."""
    if indices.dtype == tl.int64 and like.dtype == tl.int32:
        indices = tl.where(indices >> 32 == 0, indices.to(tl.int32), -1)
    return indices
