"""Where each step of each sequence lies in a table.

Sequences have *positions*, the longest first, so those that are still running at a time are the first few. Each time
has one row for each of them, and padding has none. Steps are counted in the order in which they are done, which is
against time in the reverse direction. A table holds one block of steps, and its rows are always in order of time.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from dnnkit.backends.gpu.arguments import Pointer
from dnnkit.backends.gpu.steps import Array
from dnnkit.core.dtypes import INT32
from dnnkit.ops.rnn.gpu.slots import END, FIRST, LONGEST, ORDER, Call, Slots


class Timeline(NamedTuple):
    order: Any  # the sequence at each position, its length, and each time's first row; None if all lengths are equal
    batch: Any
    longest: Any
    first: Any
    end: Any


class Strided(NamedTuple):
    """A caller's sequence or states, of dimensions time or direction, batch, feature."""

    start: Any
    outer_step: Any
    batch_step: Any
    feature_step: Any
    restarts: Any  # whether it holds only the block's steps


def timeline_of(call: Call, slots: Slots) -> Timeline:
    order = Pointer(ORDER, INT32, aligned=True) if call.problem.ragged else None
    return Timeline(order, slots.integer(call.problem.batch), *map(slots.given, (LONGEST, FIRST, END)))


def strided(slots: Slots, array: Array | None, restarts: bool = False) -> Strided | None:
    return None if array is None else Strided._make([slots.pointer(array), *slots.steps(array), restarts])


def first_rows(lengths: np.ndarray) -> np.ndarray:
    """For each time up to the longest length."""
    running = len(lengths) - np.cumsum(np.bincount(lengths, minlength=1))[:-1]
    return np.concatenate([[0], np.cumsum(running)])


def order_of(lengths: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Rows may wrap around, since kernels only subtract them."""
    sequences = np.argsort(-lengths, kind="stable")
    return np.concatenate([sequences, lengths[sequences], rows]).astype(np.int32)


@triton.jit
def sequence_at(timeline: Timeline, position: tl.tensor) -> tl.tuple:
    """Its index in the caller's batch, and its length, which is 0 past the batch."""
    exists = position < timeline.batch
    if timeline.order is None:
        sequence, length = position, tl.where(exists, timeline.longest, 0)
    else:
        sequence = tl.load(timeline.order + position, mask=exists, other=0).to(position.dtype)
        length = tl.load(timeline.order + timeline.batch + position, mask=exists, other=0).to(position.dtype)
    return sequence, length


@triton.jit
def time_at(timeline: Timeline, reverse: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.where(reverse, timeline.longest - 1 - step, step)


@triton.jit
def row_at(timeline: Timeline, reverse: tl.tensor, time: tl.tensor, position: tl.tensor) -> tl.tensor:
    earliest = tl.where(reverse, timeline.longest - timeline.end, timeline.first)
    if timeline.order is None:
        first = (time - earliest) * timeline.batch
    else:
        rows = timeline.order + 2 * timeline.batch
        first = tl.load(rows + tl.minimum(tl.maximum(time, 0), timeline.longest)) - tl.load(rows + earliest)
    return first + position


@triton.jit
def element(array: Strided, timeline: Timeline, outer: tl.tensor, sequence: tl.tensor, feature: tl.tensor) -> tl.tensor:
    if array.restarts:
        outer -= timeline.first
    return array.start + (outer * array.outer_step + sequence * array.batch_step + feature * array.feature_step)
