"""The gradient of a bias: each channel of dy, summed in float64. Memory bounds the speed.

A task is one split of the pixels for a block of channels. The lanes run along the channels or along the pixels,
whichever lie side by side.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dnnkit.backends.cpu import floats, targets
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import CLOCK, Launch, Work, threads_for
from dnnkit.backends.cpu.memory import borrow, give_back
from dnnkit.backends.cpu.runs import Run, spans
from dnnkit.backends.cpu.values import F64, Value
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.loops import Loop, merged
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate, Kernel
from dnnkit.ops.conv.cpu import partial_sums
from dnnkit.ops.conv.cpu.boxes import unravel
from dnnkit.ops.conv.gradient_problems import BiasGradientProblem

_MOST_CHANNELS = 1024  # in a block, whose sums are on the stack
_PIXELS_AT_ONCE = 8  # which are added in float32 before they join those sums
_MOST_SPLITS = 32


class _Sums(NamedTuple):
    """Takes the arrays (dy, partial sums). The pixels are rows of the innermost loop, cut into pieces."""

    target: targets.Target
    dtype: DType
    outer_loops: int
    along: str | None  # "channels" or "pixels", whichever lie side by side

    def generate(self) -> Module:
        b, wide = KernelBuilder(Module(self.target)), self.dtype.accumulator
        with b.tasks() as task:
            split, first = task // b.argument("blocks"), task % b.argument("blocks") * b.argument("block")
            channels = b.at_most(b.argument("channels") - first, b.argument("block"))
            result = Run(b.array(1) + (split * b.argument("channels") + first) * wide.size, wide, wide.size)
            add = self._along_channels if self.along == "channels" else self._along_pixels
            add(b, split, b.array(0) + first * b.argument("channel_stride"), channels, result)
        return b.module

    def _pieces(self, b: KernelBuilder, split: Value, dy: Value) -> Iterator[tuple[Value, Value]]:
        """The start and the length of each one in the split."""
        first, end = (number * b.argument("pieces") // b.argument("splits") for number in (split, split + 1))
        sizes = [b.argument(f"size.{loop}") for loop in range(self.outer_loops)]
        with b.loop(end - first) as index:
            *places, piece = unravel(first + index, [*sizes, b.argument("row_pieces")])
            done = piece * b.argument("piece")
            offset = sum((p * b.argument(f"stride.{loop}") for loop, p in enumerate(places)), done * b.argument("step"))
            yield dy + offset, b.at_most(b.argument("row") - done, b.argument("piece"))

    def _along_channels(self, b: KernelBuilder, split: Value, dy: Value, channels: Value, result: Run) -> None:
        type, sums, step = floats.sum_type(b, self.dtype).of(F64), b.stack(8 * _MOST_CHANNELS), b.argument("step")
        with b.loop(channels, type.lanes) as first:
            b.store(b.constant(type, 0), sums + 8 * first)
        for start, length in self._pieces(b, split, dy):
            whole = length & -_PIXELS_AT_ONCE
            for skipped, count, at_once in ((0, whole, _PIXELS_AT_ONCE), (whole, length - whole, 1)):
                with b.loop(count, at_once) as pixel:
                    rows = [
                        Run(start + (pixel + skipped + i) * step, self.dtype, self.dtype.size) for i in range(at_once)
                    ]
                    for span in spans(b, channels, type.lanes):
                        first, *rest = (row.load(b, span) for row in rows)
                        slot = sums + 8 * span.first
                        b.store(b.load(type, slot) + b.convert(sum(rest, first), type), slot)
        for span in spans(b, channels, type.lanes):
            result.store(b, span, b.load(type, sums + 8 * span.first))

    def _along_pixels(self, b: KernelBuilder, split: Value, dy: Value, channels: Value, result: Run) -> None:
        type = floats.sum_type(b, self.dtype).of(F64)
        with b.loop(channels) as channel:
            total = b.variable(b.constant(type, 0))
            for start, length in self._pieces(b, split, dy + channel * b.argument("channel_stride")):
                run = Run(start, self.dtype, self.dtype.size if self.along else b.argument("step"))
                for span in spans(b, length, type.lanes):
                    total.set(total.get() + b.convert(run.load(b, span), type))
            first, *rest = (b.lane(total.get(), lane) for lane in range(type.lanes))
            b.store(b.convert(sum(rest, first), floats.stored_type(result.dtype)), result.at(channel))


def candidates(problem: BiasGradientProblem, settings: Settings) -> list[Candidate]:
    dy, out = problem.dy, problem.out
    channels, sums = dy.shape[1], ArraySpec.dense(out.shape, (0,), dy.dtype.accumulator)
    *outer, row = merged(Loop(dy.shape[d], (dy.strides[d],)) for d in dy.order if d != 1) or [Loop(1, (0,))]
    interleaved = dy.is_unit_stride(1) and (channels > 1 or row.strides[0] != dy.dtype.size)
    along = "channels" if interleaved else "pixels" if row.strides[0] == dy.dtype.size else None
    block = even_share(max(channels, 1), _MOST_CHANNELS if interleaved else 16)

    piece = max(8 << 10 if not interleaved else (32 << 10) // block, 64)
    pieces = math.prod(loop.size for loop in outer) * ceil_div(row.size, piece)
    room = math.inf if settings.workspace_limit is None else settings.workspace_limit
    splits = int(max(min(ceil_div(_MOST_SPLITS * block, max(channels, 1)), pieces, room // max(sums.nbytes, 1)), 1))
    arguments = {"channels": channels, "block": block, "blocks": ceil_div(channels, block), "splits": splits}
    arguments |= {"pieces": pieces, "piece": piece, "row": row.size, "row_pieces": ceil_div(row.size, piece)}
    arguments |= {"channel_stride": dy.strides[1], "step": row.strides[0]}
    for index, loop in enumerate(outer):
        arguments |= {f"size.{index}": loop.size, f"stride.{index}": loop.strides[0]}

    def build() -> Kernel:
        kernel = _Sums(targets.current(sums.dtype), dy.dtype, len(outer), along)
        work = Work(kernel, splits * arguments["blocks"], arguments, {})
        launch = Launch(work, 2, threads_for(dy.nbytes / 16), settings)
        total = partial_sums.total(sums, splits, sums.nbytes, out, problem.epilogue, settings)

        def run(arrays: Sequence[Any], at: list[int]) -> None:
            partial = borrow(splits * sums.nbytes)
            launch.run(0, at[0], partial.address)
            total.run(0, partial.address, at[1])
            give_back(partial)

        return Kernel(run, splits * sums.nbytes)

    return [Candidate(f"along {along or 'strided pixels'}", dy.nbytes / 16 / CLOCK, splits * sums.nbytes, build)]
