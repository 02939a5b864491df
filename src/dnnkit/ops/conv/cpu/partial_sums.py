"""A sum over all pixels is cut into splits that depend on the problem alone. This adds up their partial sums, in order.

It also blends, rounds and lays out the result. The partial sums are in a cache, which bounds the speed.
"""

import math
from typing import NamedTuple

from dnnkit.backends.cpu import floats, targets
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Launch, Work, threads_for
from dnnkit.backends.cpu.runs import Run, spans
from dnnkit.core.dtypes import DType
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.integers import ceil_div
from dnnkit.core.loops import Loop, merged
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.cpu.boxes import unravel

_PIECE = 2048  # elements in a task


class _Total(NamedTuple):
    """Takes the arrays (partial sums, out)."""

    target: targets.Target
    dtype: DType
    outer_loops: int
    dense: bool  # whether the innermost loop's elements lie side by side in out
    reads_out: bool

    def generate(self) -> Module:
        b, wide = KernelBuilder(Module(self.target)), self.dtype.accumulator
        type, loops = floats.sum_type(b, wide), range(self.outer_loops)
        with b.tasks() as task:
            *places, piece = unravel(task, [*(b.argument(f"size.{loop}") for loop in loops), b.argument("pieces")])
            stride = self.dtype.size if self.dense else b.argument("stride")
            sums, out = (
                sum((place * b.argument(f"{name}.{loop}") for loop, place in enumerate(places)), b.array(index))
                for index, name in enumerate(("sums", "out"))
            )
            sums, run = sums + piece * (_PIECE * wide.size), Run(out + piece * _PIECE * stride, self.dtype, stride)
            for span in spans(b, b.at_most(b.argument("length") - piece * _PIECE, _PIECE), type.lanes):
                total = b.variable(b.constant(type, 0))
                with b.loop(b.argument("splits")) as split:
                    partial = Run(sums + split * b.argument("split_bytes"), wide, wide.size)
                    total.set(total.get() + partial.load(b, span))
                result = total.get() * b.real("alpha", type)
                if self.reads_out:
                    result = b.fma(run.load(b, span), b.real("beta", type), result)
                run.store(b, span, result)
        return b.module


def cycles(sums: ArraySpec, splits: int) -> float:
    return (splits + 1) * sums.nbytes / 16


def total(
    sums: ArraySpec, splits: int, split_bytes: int, out: ArraySpec, epilogue: Epilogue, settings: Settings
) -> Launch:
    """`sums` is one split's, which has no gaps. The Launch needs no scratch."""
    loops = merged(Loop(out.shape[d], (sums.strides[d], out.strides[d])) for d in sums.order)
    *outer, inner = loops or [Loop(1, (0, out.dtype.size))]
    arguments: dict[str, float] = {"splits": splits, "split_bytes": split_bytes, "length": inner.size}
    arguments |= {"pieces": ceil_div(inner.size, _PIECE), "stride": inner.strides[1]}
    arguments |= {"alpha": epilogue.alpha, "beta": epilogue.beta}
    for index, loop in enumerate(outer):
        arguments |= {f"size.{index}": loop.size, f"sums.{index}": loop.strides[0], f"out.{index}": loop.strides[1]}
    dense = inner.strides[1] == out.dtype.size
    kernel = _Total(targets.current(sums.dtype), out.dtype, len(outer), dense, epilogue.beta != 0)
    tasks = math.prod(loop.size for loop in outer) * ceil_div(inner.size, _PIECE)
    return Launch(Work(kernel, tasks, arguments, {}), 2, threads_for(cycles(sums, splits)), settings)
